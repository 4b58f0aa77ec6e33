/* The whole of a warm launch: reads the arguments, finds the entry for their key and calls the driver.
 *
 * It only repeats launches that __init__.py has taught it. Anything else, errors included, is a miss
 * that the Python path then handles. The interpreter lock guards all state but that of xla.h. */

#include "portable.h"

#include "arguments.h"

enum { INTERFACE = 8 }; /* as in loader.py */

/* ---- The driver's types and the functions that a launch needs */

typedef struct { int id; _Alignas(8) unsigned value[16]; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; void *stream; Attribute *attributes; unsigned count; } Config;
typedef struct { _Alignas(128) char bytes[128]; } TensorMap;

enum { COOPERATIVE = 2, CLUSTER_DIMENSION = 4, PROGRAMMATIC_STREAM_SERIALIZATION = 6 };

static int (*cuCtxGetId)(void *context, unsigned long long *id);
static int (*cuCtxPushCurrent)(void *context);
static int (*cuCtxPopCurrent)(void **context);
static int (*cuLaunchKernelEx)(const Config *, void *function, void **parameters, void **extra);
static int (*cuTensorMapEncodeTiled)(TensorMap *, int type, unsigned rank, void *address, const uint64_t *extents,
                                     const uint64_t *strides, const unsigned *box, const unsigned *steps,
                                     int interleave, int swizzle, int promotion, int fill);
static int (*cuStreamIsCapturing)(void *stream, int *status);
static int (*cuMemAllocFromPoolAsync)(uint64_t *address, size_t size, void *pool, void *stream);
static int (*cuMemcpyHtoDAsync)(uint64_t address, const void *host, size_t size, void *stream);
static int (*cuMemFreeAsync)(uint64_t address, void *stream);

/* In the order of `_DRIVER_FUNCTIONS` in __init__.py. */
static void *const driver_functions[] = {
    &cuCtxGetId, &cuCtxPushCurrent, &cuCtxPopCurrent, &cuLaunchKernelEx, &cuTensorMapEncodeTiled,
    &cuStreamIsCapturing, &cuMemAllocFromPoolAsync, &cuMemcpyHtoDAsync, &cuMemFreeAsync};

/* ---- Entries, as `_entry` in __init__.py packs them */

enum { MAP_RANK = 5, MAX_MAPS = 24, CACHED_MAPS = 256 };

typedef struct { int64_t is_slot, value; } Number;
typedef struct { Number number; int64_t column, columns, first; } Source; /* with `columns`, the slot is a list's */
typedef struct {
    int64_t type, item, swizzle, promotion, rank, box[MAP_RANK];
    Source base, extents[MAP_RANK], strides[MAP_RANK - 1], base_extents[MAP_RANK];
} MapPlan;
typedef struct {
    int64_t other_context, context_id; /* the first is 0 if the code is in the thread's current context */
    int64_t is_captured;               /* the address of its module's flag; see backends/cuda/modules.py */
    int64_t function, threads, shared, cluster, resident, parts, cooperative, may_start_early, pool, map_count;
    MapPlan maps[];
} Entry;

/* ---- Tensor maps, by the rules of backends/cuda/tensor_maps.py */

typedef struct {
    uint64_t address, extents[MAP_RANK], strides[MAP_RANK - 1];
    unsigned box[MAP_RANK], rank, type, swizzle;
} MapKey;

static struct { TensorMap map; MapKey key; } cached_maps[CACHED_MAPS];

static inline int64_t evaluate(Number number, const uint64_t *slots) {
    return number.is_slot ? (int64_t)slots[number.value] : number.value;
}

/* Gives -1, which no map can have, if a list is empty or its arrays differ in the column. */
static int64_t read_source(Source source, const Reading *r) {
    int64_t number = evaluate(source.number, r->slots);
    if (!source.columns) return number;
    const uint64_t *column = r->table + number / 8 + source.column;
    int32_t length = (int32_t)r->slots[source.number.value + 1];
    for (int32_t row = 1; row < length && !source.first; row++)
        if (column[row * source.columns] != column[0]) return -1;
    return length ? (int64_t)column[0] : -1;
}

static bool encode(const MapPlan *plan, const Reading *r, TensorMap *map) {
    for (int axis = 0; axis < MAP_RANK; axis++)
        if (read_source(plan->base_extents[axis], r) <= 0) return false;
    MapKey key = {.address = read_source(plan->base, r), .rank = plan->rank, .type = plan->type,
                  .swizzle = plan->swizzle};
    uint64_t hash = key.address;
    for (int axis = 0; axis < plan->rank; axis++) {
        int64_t extent = read_source(plan->extents[axis], r);
        if (extent <= 0 || extent >> 31) return false;
        key.extents[axis] = extent, key.box[axis] = plan->box[axis];
        hash = (hash ^ extent ^ (uint64_t)plan->box[axis] << 48) * 0x9E3779B97F4A7C15;
        if (!axis) continue;
        int64_t stride = extent == 1 ? 16 : read_source(plan->strides[axis - 1], r) * plan->item;
        if (stride < 0 || stride >> 40 || !divides(16, stride)) return false;
        key.strides[axis - 1] = stride;
    }
    int place = (hash >> 56) % CACHED_MAPS;
    if (r->holds_gil && !memcmp(&cached_maps[place].key, &key, sizeof key)) {
        *map = cached_maps[place].map;
        return true;
    }
    static const unsigned steps[MAP_RANK] = {1, 1, 1, 1, 1};
    if (cuTensorMapEncodeTiled(map, key.type, key.rank, (void *)key.address, key.extents, key.strides, key.box,
                               steps, 0, key.swizzle, plan->promotion, 0))
        return false;
    if (r->holds_gil) cached_maps[place].map = *map, cached_maps[place].key = key;
    return true;
}

/* ---- The launch */

static PyObject *stream_handle, *backend_override, *table_name, *captures_name, *cuda_stream_name;

static bool note_setting(void *r, const void *variable, size_t bytes) { return note(r, variable, bytes); }

/* Settings may change between launches, so they are part of the key. */
static bool read_settings(Reading *r) {
    if (!visit_settings(note_setting, r)) return false;
    PyObject *backend;
    if (PyContextVar_Get(backend_override, Py_None, &backend)) return false;
    bool noted = read_constant(r, backend);
    Py_DECREF(backend);
    return noted;
}

static bool read_stream(Reading *r, PyObject *stream) {
    r->stream = NULL;
    if ((r->needs_stream = stream == Py_None)) return true;
    PyObject *handle = PyLong_CheckExact(stream) ? Py_NewRef(stream) : PyObject_GetAttr(stream, cuda_stream_name);
    if (!handle) {
        PyErr_Clear();
        if (!(handle = PyObject_CallOneArg(stream_handle, stream))) return false;
    }
    int64_t number = 0;
    bool read = read_int64(handle, &number) && number >= 0;
    Py_DECREF(handle);
    r->stream = explicit_stream((void *)number);
    return read;
}

/* The caller releases `r->owners` and `r->afterwards` in any case. */
static bool read_launch(Reading *r, PyObject *plan, PyObject *stream, PyObject *arguments, PyObject *compared) {
    r->key_size = r->slot_count = r->array_count = r->list_count = r->table_size = 0;
    r->owners = r->afterwards = NULL, r->compared = compared, r->holds_gil = true;
    unsigned long long context;
    if (!(PyTuple_Check(arguments) || PyList_Check(arguments))) return false;
    if (cuCtxGetId(NULL, &context)) context = -1; /* the thread has none */
    if (!note_word(r, 'c', context) || !read_settings(r) || !read_stream(r, stream)) return false;
    PyObject *tuple = PySequence_Tuple(arguments);
    bool read = tuple && read_items(r, plan, tuple, 0) && !r->needs_stream;
    Py_XDECREF(tuple);
    return read;
}

static bool read_grid(PyObject *sizes, int64_t grid[3]) {
    if (!(PyTuple_Check(sizes) || PyList_Check(sizes)) || PySequence_Fast_GET_SIZE(sizes) > 3) return false;
    grid[0] = grid[1] = grid[2] = 1;
    for (Py_ssize_t axis = 0; axis < PySequence_Fast_GET_SIZE(sizes); axis++)
        if (!read_int64(PySequence_Fast_GET_ITEM(sizes, axis), &grid[axis]) || grid[axis] <= 0 || grid[axis] >> 31)
            return false;
    return true;
}

enum { ITEM, CELL, CODE, MEMBER, ATTRIBUTE, INDEX, CONTENTS }; /* `Access`, in frontend/places.py */

/* Whether a dict, a list or a set holds the very objects of a tuple. */
static bool same_contents(PyObject *holder, PyObject *contents) {
    Py_ssize_t count = PyTuple_GET_SIZE(contents);
    if (PyDict_Check(holder)) {
        bool same = 2 * PyDict_GET_SIZE(holder) == count;
        PyObject *key, *value;
        for (Py_ssize_t at = 0, i = 0; same && PyDict_Next(holder, &at, &key, &value); i += 2)
            same = key == PyTuple_GET_ITEM(contents, i) && value == PyTuple_GET_ITEM(contents, i + 1);
        return same;
    }
    PyObject *items = PySequence_Fast(holder, "");
    bool same = items && PySequence_Fast_GET_SIZE(items) == count;
    for (Py_ssize_t i = 0; same && i < count; i++)
        same = PySequence_Fast_GET_ITEM(items, i) == PyTuple_GET_ITEM(contents, i);
    Py_XDECREF(items);
    return same;
}

/* `Capture.is_current`. Only addresses are compared, so no reference is kept. An empty place counts as `...`. */
static bool is_current(PyObject *capture) {
    PyObject *holder = PyTuple_GET_ITEM(capture, 0), *key = PyTuple_GET_ITEM(capture, 1);
    PyObject *value = PyTuple_GET_ITEM(capture, 2), *now = NULL;
    switch (PyLong_AsLong(PyTuple_GET_ITEM(capture, 3))) {
    case ITEM: now = PyDict_GetItemWithError(holder, key); break;
    case CELL: now = PyCell_GET(holder); break;
    case CODE: now = PyFunction_GET_CODE(holder); break;
    case MEMBER: now = _PyType_Lookup((PyTypeObject *)holder, key); break;
    case ATTRIBUTE:
    case INDEX:
        now = PyLong_CheckExact(key) ? PyObject_GetItem(holder, key) : PyObject_GetAttr(holder, key);
        if (!now) PyErr_Clear();
        Py_XDECREF(now);
        break;
    case CONTENTS: return same_contents(holder, value);
    }
    return now ? now == value : value == Py_Ellipsis && !PyErr_Occurred();
}

static bool all_current(PyObject *captures) {
    bool hold = PyTuple_Check(captures);
    for (Py_ssize_t i = 0; hold && i < PyTuple_GET_SIZE(captures); i++)
        hold = is_current(PyTuple_GET_ITEM(captures, i));
    return hold;
}

/* Whether all that the kernel's translations read from outside is as it was. */
static bool captures_hold(PyObject *kernel) {
    PyObject *captures = PyObject_GetAttr(kernel, captures_name);
    bool hold = captures && all_current(captures);
    Py_XDECREF(captures);
    return hold;
}

/* Launches, with the lists' table in device memory as `memory.table` has it. A graph's tables are left to that. */
static bool queue(const Config *config, const Entry *entry, void **parameters, Reading *r) {
    void *function = (void *)entry->function, *pool = (void *)entry->pool;
    int capturing = 0;
    if (r->stream != LEGACY_STREAM && cuStreamIsCapturing(r->stream, &capturing)) return false;
    if (capturing) *(bool *)entry->is_captured = true;
    if (!r->list_count) return !cuLaunchKernelEx(config, function, parameters, NULL);
    uint64_t address;
    if (capturing || cuMemAllocFromPoolAsync(&address, 8 * r->table_size, pool, r->stream)) return false;
    for (int i = 0; i < r->list_count; i++) r->slots[r->lists[i]] += address;
    bool queued = !cuMemcpyHtoDAsync(address, r->table, 8 * r->table_size, r->stream) &&
                  !cuLaunchKernelEx(config, function, parameters, NULL);
    cuMemFreeAsync(address, r->stream);
    return queued;
}

static inline int64_t cdiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* The first of `entries` whose tensor maps can all be encoded, or NULL. */
static const Entry *choose(PyObject *entries, const Reading *r, TensorMap maps[MAX_MAPS]) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(entries); i++) {
        const Entry *entry = (Entry *)PyBytes_AS_STRING(PyTuple_GET_ITEM(entries, i));
        if (entry->map_count > MAX_MAPS) return NULL;
        int done = 0;
        while (done < entry->map_count && encode(&entry->maps[done], r, &maps[done])) done++;
        if (done == entry->map_count) return entry;
    }
    return NULL;
}

/* What `Launcher.launch` does. */
static bool start(const Entry *entry, Reading *r, TensorMap *maps, const int64_t grid[3], bool dependent) {
    Attribute attributes[3];
    Config config = {{grid[0], grid[1], grid[2]}, {entry->threads, 1, 1}, entry->shared, r->stream, attributes, 0};
    int64_t blocks;
    if (product_overflows(grid[0] * grid[1], grid[2], &blocks) || blocks >> 31) return false;
    if (entry->cooperative && blocks > entry->resident) return false;
    if (entry->parts) { /* it is persistent */
        if ((blocks *= entry->parts) >> 31) return false;
        int64_t clusters = cdiv(blocks, entry->cluster), waves = cdiv(clusters, entry->resident / entry->cluster);
        config.grid[0] = cdiv(clusters, waves) * entry->cluster, config.grid[1] = config.grid[2] = 1;
        for (int axis = 0; axis < 3; axis++) r->slots[r->slot_count++] = grid[axis];
    } else if (grid[1] > 65535 || grid[2] > 65535) {
        return false;
    }
    if (entry->cluster > 1) attributes[config.count++] = (Attribute){CLUSTER_DIMENSION, {entry->cluster, 1, 1}};
    if (entry->cooperative) attributes[config.count++] = (Attribute){COOPERATIVE, {1}};
    if (dependent && entry->may_start_early)
        attributes[config.count++] = (Attribute){PROGRAMMATIC_STREAM_SERIALIZATION, {1}};

    void *parameters[MAX_SLOTS + 3 + MAX_MAPS];
    for (int i = 0; i < r->slot_count; i++) parameters[i] = &r->slots[i];
    for (int i = 0; i < entry->map_count; i++) parameters[r->slot_count + i] = &maps[i];

    if (!r->holds_gil) return queue(&config, entry, parameters, r);
    bool queued;
    Py_BEGIN_ALLOW_THREADS /* the driver blocks while its queue is full */
    queued = queue(&config, entry, parameters, r);
    Py_END_ALLOW_THREADS
    return queued;
}

/* Starts one of `entries`, which share a context, and leaves the thread in the context that it had. */
static bool start_in_context(PyObject *entries, Reading *r, const int64_t grid[3], bool dependent) {
    const Entry *first = (Entry *)PyBytes_AS_STRING(PyTuple_GET_ITEM(entries, 0));
    void *other = (void *)first->other_context;
    unsigned long long id;
    if (other && (cuCtxGetId(other, &id) || (int64_t)id != first->context_id || cuCtxPushCurrent(other))) return false;
    TensorMap maps[MAX_MAPS];
    const Entry *entry = choose(entries, r, maps);
    bool started = entry && start(entry, r, maps, grid, dependent);
    if (other) cuCtxPopCurrent(&other);
    return started;
}

/* Calls each function of a list, which may be NULL. */
static bool call_all(PyObject *functions) {
    for (Py_ssize_t i = 0; functions && i < PyList_GET_SIZE(functions); i++) {
        PyObject *result = PyObject_CallNoArgs(PyList_GET_ITEM(functions, i));
        if (!result) return false;
        Py_DECREF(result);
    }
    return true;
}

/* Among a few entries, comparing the keys is quicker than hashing one. */
static PyObject *look_up(PyObject *entries, const Reading *r) {
    PyObject *key, *found;
    if (PyDict_GET_SIZE(entries) <= 4) {
        for (Py_ssize_t place = 0; PyDict_Next(entries, &place, &key, &found);)
            if (PyBytes_GET_SIZE(key) == r->key_size && !memcmp(PyBytes_AS_STRING(key), r->key, r->key_size))
                return found;
        return NULL;
    }
    found = (key = PyBytes_FromStringAndSize(r->key, r->key_size)) ? PyDict_GetItemWithError(entries, key) : NULL;
    Py_XDECREF(key);
    return found;
}

/* Gives `result`, having dropped any exception but an interrupt. */
static PyObject *quietly(PyObject *result) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear();
    return Py_NewRef(result);
}

static PyObject *launch(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 5) return PyErr_Format(PyExc_TypeError, "launch takes 5 arguments");
    PyObject *table = PyObject_GetAttr(args[2], table_name);
    int64_t grid[3];
    bool started = false, failed = false;
    if (table && PyTuple_Check(table) && PyBool_Check(args[4]) && read_grid(args[1], grid) && captures_hold(args[2])) {
        Reading r;
        if (read_launch(&r, PyTuple_GET_ITEM(table, 0), args[0], args[3], NULL)) {
            /* The reference keeps the code loaded, should another thread evict it while the driver has the call. */
            PyObject *found = Py_XNewRef(look_up(PyTuple_GET_ITEM(table, 1), &r));
            started = found && start_in_context(PyTuple_GET_ITEM(found, 0), &r, grid, args[4] == Py_True);
            failed = started && !call_all(r.afterwards);
            Py_XDECREF(found);
        }
        Py_XDECREF(r.owners);
        Py_XDECREF(r.afterwards);
    }
    Py_XDECREF(table);
    return failed ? NULL : quietly(started ? Py_True : Py_False);
}

static PyObject *examine(PyObject *module, PyObject *args) {
    PyObject *plan, *stream, *arguments, *compared, *result;
    if (!PyArg_ParseTuple(args, "O!OO", &PyTuple_Type, &plan, &stream, &arguments) || !(compared = PyList_New(0)))
        return NULL;
    Reading r;
    if (read_launch(&r, plan, stream, arguments, compared))
        result = Py_BuildValue("y#y#y#NO", r.key, (Py_ssize_t)r.key_size, r.slots, 8 * (Py_ssize_t)r.slot_count,
                               r.table, 8 * (Py_ssize_t)r.table_size, PyLong_FromVoidPtr(r.stream), compared);
    else
        result = quietly(Py_None);
    Py_XDECREF(r.owners);
    Py_XDECREF(r.afterwards);
    Py_DECREF(compared);
    return result;
}

static PyObject *are_current(PyObject *module, PyObject *captures) {
    return quietly(all_current(captures) ? Py_True : Py_False);
}

static PyObject *connect_driver(PyObject *module, PyObject *args) {
    const char *addresses;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#OOO", &addresses, &size, &stream_handle, &describe, &backend_override))
        return NULL;
    if (size != sizeof driver_functions) return PyErr_Format(PyExc_ValueError, "wrong number of driver functions");
    for (Py_ssize_t i = 0; i < size / 8; i++) memcpy(driver_functions[i], addresses + 8 * i, 8);
    Py_INCREF(args); /* for ever, and with it the objects above */
    Py_RETURN_NONE;
}

static PyObject *accept_tensors(PyObject *module, PyObject *args) {
    PyObject *capsule, *tensor, *parameter;
    negation.mask = 0;
    if (!PyArg_ParseTuple(args, "OOO|nnK", &capsule, &tensor, &parameter, &negation.pointer_offset,
                          &negation.keys_offset, &negation.mask) ||
        !(is_neg = PyObject_GetAttrString(tensor, "is_neg")) ||
        !(storage_offset = PyObject_GetAttrString(tensor, "storage_offset")))
        return NULL;
    bool valid = PyCapsule_IsValid(capsule, "dlpack_exchange_api");
    const Exchange *offered = valid ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    bool usable = offered && offered->major == 1 && offered->view && offered->current_stream;
    exchange = offered;
    tensor_types[0] = usable ? tensor : NULL, tensor_types[1] = usable ? parameter : NULL;
    Py_INCREF(args);
    return PyBool_FromLong(usable);
}

#include "xla.h"

static PyMethodDef methods[] = {
    {"xla_handler", xla_handler, METH_O,
     "xla_handler(address): the address of a handler for XLA's FFI, which leaves its misses to the one given."},
    {"remember_site", remember_site, METH_VARARGS,
     "remember_site(address_of_call_frame, (entries, launchers, site)): has the handler repeat calls like this one."},
    {"launch", (PyCFunction)(void *)launch, METH_FASTCALL,
     "launch(stream, grid, kernel, arguments, dependent): whether the kernel was started."},
    {"examine", examine, METH_VARARGS,
     "examine(plan, stream, arguments): (key, slots, table, stream, objects that the key holds by address), or None."},
    {"are_current", are_current, METH_O, "are_current(captures): whether each place still holds what it did."},
    {"connect", connect_driver, METH_VARARGS,
     "connect(addresses_of_driver_functions, stream_handle, describe, backend_override)"},
    {"accept_tensors", accept_tensors, METH_VARARGS,
     "accept_tensors(exchange_table, Tensor, Parameter, *negation_bit): whether tensors can be read directly."},
    {NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", "Warm launches in C.", -1, methods};
    if (!prepare_stable_abi() ||
        !(table_name = PyUnicode_InternFromString("_fastpath")) ||
        !(captures_name = PyUnicode_InternFromString("_captures")) ||
        !(dtype_name = PyUnicode_InternFromString("dtype")) ||
        !(cuda_stream_name = PyUnicode_InternFromString("cuda_stream")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntMacro(module, INTERFACE)) Py_CLEAR(module);
    return module;
}
