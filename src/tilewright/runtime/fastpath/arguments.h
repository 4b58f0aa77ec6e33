/* Reads a launch's arguments into slots, and into a key that tells apart all that specialise.py does.
 *
 * Every function here returns false for anything unusual, with or without an exception set. */

enum { MAX_RANK = 8, MAX_ARRAYS = 256, MAX_LISTS = 16, MAX_SLOTS = 1024, MAX_KEY = 8192, MAX_DEPTH = 16 };
enum { VECTOR_BYTES = 16, SECTOR_BYTES = 32, ROUND_COUNT = 16 };

enum { UNSIGNED_CODE = 1 }; /* DLPack's; signed integers have 0 */

/* DLPack's DLTensor, and the table in which a library offers C functions for its own tensors. */
typedef struct {
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *extents, *strides;
    uint64_t byte_offset;
} Tensor;

typedef struct {
    uint32_t major, minor;
    void *previous, *allocate, *export_owned, *import_owned;
    int (*view)(PyObject *, Tensor *);
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} Exchange;

/* A plan is a parameter's declaration as a tuple; see `Plan` in __init__.py. */
enum { PLAN_CONSTANT, PLAN_STATIC_EXTENTS, PLAN_STATIC_STRIDES, PLAN_ITEMS, PLAN_EACH, PLAN_RECORDS,
       PLAN_WIDE_FLOATS, PLAN_WIDE_INTEGERS };

static const Exchange *exchange;
static PyObject *tensor_types[2], *describe, *is_neg, *storage_offset, *dtype_name;

/* As in backends/cuda/driver.py. */
#define LEGACY_STREAM ((void *)1)
static inline void *explicit_stream(void *stream) { return stream ? stream : LEGACY_STREAM; }

typedef struct {
    int key_size, slot_count, array_count, list_count, table_size;
    bool holds_gil;     /* as every caller but XLA does */
    bool needs_stream;  /* none was given, so it is the current one of the first tensor's library */
    void *stream;
    PyObject *owners;   /* a list of what keeps arrays alive, made on demand */
    PyObject *afterwards; /* a list of functions to call once the kernel is queued, made on demand */
    PyObject *compared; /* if not NULL, a list that gets the objects whose addresses are in the key */
    struct { uint64_t start, stop; } ranges[MAX_ARRAYS];
    uint64_t slots[MAX_SLOTS + 3];
    int lists[MAX_LISTS];      /* the slots that hold an offset into `table`, and must become addresses */
    uint64_t table[MAX_SLOTS]; /* the slots of the arrays in lists */
    char key[MAX_KEY];
} Reading;

static inline bool note(Reading *r, const void *bytes, size_t size) {
    if (r->key_size + size > MAX_KEY) return false;
    memcpy(r->key + r->key_size, bytes, size);
    r->key_size += size;
    return true;
}

static inline bool note_tag(Reading *r, char tag) { return note(r, &tag, 1); }
static inline bool note_word(Reading *r, char tag, uint64_t word) { return note_tag(r, tag) && note(r, &word, 8); }

static bool note_identity(Reading *r, PyObject *object) {
    return note_word(r, 'o', (uintptr_t)object) && !(r->compared && PyList_Append(r->compared, object));
}

static bool append(PyObject **list, PyObject *object) {
    return (*list || (*list = PyList_New(0))) && !PyList_Append(*list, object);
}

static bool keep(Reading *r, PyObject *object) { return append(&r->owners, object); }

static inline bool pass(Reading *r, uint64_t slot) {
    if (r->slot_count == MAX_SLOTS) return false;
    r->slots[r->slot_count++] = slot;
    return true;
}

static inline bool read_int64(PyObject *object, int64_t *number) {
    int overflow;
    if (!PyLong_CheckExact(object)) return false;
    *number = PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow;
}

/* ---- Arrays */

static inline bool divides(int64_t power_of_two, int64_t value) { return !(value & (power_of_two - 1)); }

static char integer_class(int64_t value) { return value == 1 ? 2 : value >= 0 && divides(ROUND_COUNT, value); }

static char extent_class(int64_t extent, int64_t item) {
    return divides(ROUND_COUNT, extent) ? 2 : divides(VECTOR_BYTES, extent * item);
}

static char stride_class(int64_t stride, int64_t item) {
    if (stride == 1) return 3;
    return stride < 0 ? 0 : divides(SECTOR_BYTES, stride * item) ? 2 : divides(VECTOR_BYTES, stride * item);
}

/* Bit n of `axes` stands for axis n, and bit MAX_RANK + n for axis -1 - n. */
static inline bool is_static(long axes, int axis, int rank) {
    return (axes >> axis | axes >> (MAX_RANK + rank - 1 - axis)) & 1;
}

static bool overlaps_itself(const Tensor *t) {
    for (int axis = 0; axis < t->rank; axis++) {
        if (t->extents[axis] < 2) continue;
        int64_t step = llabs(t->strides[axis]), covered = 1;
        for (int other = 0; other < t->rank; other++) {
            int64_t below = llabs(t->strides[other]);
            if (below < step || (below == step && other < axis)) covered += below * (t->extents[other] - 1);
        }
        if (step < covered) return true;
    }
    return false;
}

/* `kind` is any number that stands for the array's element type, its device and its access rights. */
static bool read_array(Reading *r, PyObject *plan, const Tensor *t, uint64_t kind) {
    int64_t item = t->bits / 8, lowest = 0, highest = 0;
    uint64_t address = (uintptr_t)t->data + t->byte_offset;
    if (t->rank > MAX_RANK || r->array_count == MAX_ARRAYS || !item || !divides(item, address)) return false;
    if (!note_word(r, 'a', kind) || !note_tag(r, t->rank) || !pass(r, address)) return false;

    long static_extents = PyLong_AsLong(PyTuple_GET_ITEM(plan, PLAN_STATIC_EXTENTS));
    long static_strides = PyLong_AsLong(PyTuple_GET_ITEM(plan, PLAN_STATIC_STRIDES));
    bool empty = false, huge = false, broadcast = false;
    for (int axis = 0; axis < t->rank; axis++) {
        int64_t extent = t->extents[axis], stride = t->strides[axis], reach;
        if (extent >> 56 || llabs(stride) >> 56) return false;
        if (product_overflows(extent - 1, stride, &reach) || llabs(reach) >> 56) return false;
        *(reach < 0 ? &lowest : &highest) += reach;
        empty |= !extent;
        broadcast |= !stride && extent > 1;
        huge |= extent >> 31 || llabs(stride) >> 31;
        bool noted = is_static(static_extents, axis, t->rank) ? note_word(r, 'e', extent)
                                                              : note_tag(r, extent_class(extent, item));
        noted &= is_static(static_strides, axis, t->rank) ? note_word(r, 's', stride)
                                                          : note_tag(r, stride_class(stride, item));
        if (!noted || !pass(r, extent)) return false;
    }
    for (int axis = 0; axis < t->rank; axis++)
        if (!pass(r, t->strides[axis])) return false;
    huge |= !empty && (highest - lowest + 1) >> 31;

    uint64_t start = empty ? 0 : address + lowest * item, stop = empty ? 0 : address + (highest + 1) * item;
    for (int other = 0; other < r->array_count; other++)
        if (start < r->ranges[other].stop && r->ranges[other].start < stop && !note_word(r, '&', other))
            return false;
    r->ranges[r->array_count].start = start;
    r->ranges[r->array_count++].stop = stop;
    int overlap = empty ? 0 : broadcast ? 2 : overlaps_itself(t);
    return note_tag(r, divides(VECTOR_BYTES, address) | huge << 1 | overlap << 2);
}

static inline bool is_tensor(PyObject *value) {
    return (PyObject *)Py_TYPE(value) == tensor_types[0] || (PyObject *)Py_TYPE(value) == tensor_types[1];
}

/* See negation.py. Without a mask, PyTorch has to be asked. */
static struct { Py_ssize_t pointer_offset, keys_offset; unsigned long long mask; } negation;

static bool may_be_negated(PyObject *value) {
    if (negation.mask) {
        const char *implementation = *(char **)((char *)value + negation.pointer_offset);
        return *(uint64_t *)(implementation + negation.keys_offset) & negation.mask;
    }
    PyObject *answer = PyObject_CallOneArg(is_neg, value);
    Py_XDECREF(answer);
    return answer != Py_False;
}

/* A tensor whose storage was freed has its offset for an address. No storage is a terabyte long, so nearly every
 * real address shows itself to be one, without a call into PyTorch. */
static bool has_memory(PyObject *value, const Tensor *t) {
    uint64_t address = (uintptr_t)t->data + t->byte_offset;
    if (address >> 40) return true;
    for (int axis = 0; axis < t->rank; axis++)
        if (!t->extents[axis]) return !address; /* it needs none, and Python passes a null address for it */
    PyObject *found = PyObject_CallOneArg(storage_offset, value);
    int64_t offset;
    bool has = found && read_int64(found, &offset) && address && address != (uint64_t)offset * (t->bits / 8);
    Py_XDECREF(found);
    return has;
}

/* PyTorch describes its integers of one to seven bits as it does those of eight. */
static bool note_narrow_dtype(Reading *r, PyObject *value, const Tensor *t) {
    if (t->bits != 8 || t->code > UNSIGNED_CODE) return true;
    PyObject *dtype = PyObject_GetAttr(value, dtype_name);
    bool noted = dtype && note_word(r, 'd', (uintptr_t)dtype); /* dtypes last for ever */
    Py_XDECREF(dtype);
    return noted;
}

static bool read_torch_tensor(Reading *r, PyObject *plan, PyObject *value) {
    Tensor t;
    if (exchange->view(value, &t) || t.lanes != 1 || (t.rank && !t.strides)) return false;
    if (may_be_negated(value) || !has_memory(value, &t) || !note_narrow_dtype(r, value, &t)) return false;
    if (r->needs_stream && exchange->current_stream(t.device_type, t.device_id, &r->stream)) return false;
    r->stream = explicit_stream(r->stream), r->needs_stream = false;
    uint64_t device = (uint64_t)t.device_type << 32 | (uint16_t)t.device_id << 16;
    return read_array(r, plan, &t, 1ull << 63 | device | t.code << 8 | t.bits);
}

/* Any other array, through `describe(value, stream)`, which gives
 * (owner, a function to call after the launch or None, kind, bits, address, *extents, *strides). */
static bool read_described_array(Reading *r, PyObject *plan, PyObject *value) {
    if (r->needs_stream) return false;
    PyObject *found = PyObject_CallFunction(describe, "OK", value, (unsigned long long)(uintptr_t)r->stream);
    if (!found) return false;
    int64_t numbers[3 + 2 * MAX_RANK];
    Py_ssize_t count = PyTuple_Check(found) ? PyTuple_GET_SIZE(found) - 2 : 0;
    bool read = count >= 3 && count <= 3 + 2 * MAX_RANK && keep(r, found);
    for (Py_ssize_t i = 0; read && i < count; i++) read = read_int64(PyTuple_GET_ITEM(found, i + 2), &numbers[i]);
    if (read && PyTuple_GET_ITEM(found, 1) != Py_None) read = append(&r->afterwards, PyTuple_GET_ITEM(found, 1));
    Py_DECREF(found);
    if (!read) return false;
    int rank = (count - 3) / 2;
    Tensor t = {.bits = numbers[1], .byte_offset = numbers[2], .rank = rank, .extents = numbers + 3,
                .strides = numbers + 3 + rank};
    return read_array(r, plan, &t, numbers[0]);
}

/* ---- Everything else */

static bool read_constant(Reading *r, PyObject *value) {
    int64_t number;
    if (read_int64(value, &number)) return note_word(r, 'I', number);
    if (PyFloat_CheckExact(value)) {
        double real = PyFloat_AS_DOUBLE(value);
        return note_tag(r, 'F') && note(r, &real, sizeof real);
    }
    Py_INCREF(value);
    if (PyUnicode_CheckExact(value)) PyUnicode_InternInPlace(&value);
    bool noted = note_identity(r, value);
    Py_DECREF(value);
    return noted;
}

static bool read_value(Reading *r, PyObject *plan, PyObject *value, int depth);

static bool read_items(Reading *r, PyObject *plan, PyObject *tuple, int depth) {
    PyObject *items = PyTuple_GET_ITEM(plan, PLAN_ITEMS), *each = PyTuple_GET_ITEM(plan, PLAN_EACH);
    if (depth == MAX_DEPTH || !note_tag(r, '(')) return false;
    if (!PyTuple_CheckExact(tuple) && !note_identity(r, (PyObject *)Py_TYPE(tuple))) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); i++) {
        PyObject *own = i < PyTuple_GET_SIZE(items) ? PyTuple_GET_ITEM(items, i) : each == Py_None ? plan : each;
        if (!read_value(r, own, PyTuple_GET_ITEM(tuple, i), depth + 1)) return false;
    }
    return note_tag(r, ')');
}

static bool read_list(Reading *r, PyObject *plan, PyObject *list) {
    PyObject *arrays = PyList_AsTuple(list); /* which Python code cannot change meanwhile */
    int first = r->slot_count;
    Py_ssize_t length = arrays ? PyTuple_GET_SIZE(arrays) : 0;
    bool read = length && r->list_count < MAX_LISTS && keep(r, arrays) && note_tag(r, '[');
    for (Py_ssize_t i = 0; read && i < length; i++) {
        PyObject *array = PyTuple_GET_ITEM(arrays, i);
        read = is_tensor(array) ? read_torch_tensor(r, plan, array) : read_described_array(r, plan, array);
    }
    Py_XDECREF(arrays);
    int size = r->slot_count - first, start = r->table_size;
    if (!read || start + size > MAX_SLOTS) return false;
    memcpy(r->table + start, r->slots + first, 8 * size);
    r->table_size += size;
    r->lists[r->list_count++] = r->slot_count = first;
    return note_tag(r, ']') && pass(r, 8 * start) && pass(r, length);
}

/* `fields` has a (name, plan) for each field of a frozen dataclass or a named tuple. */
static bool read_record(Reading *r, PyObject *fields, PyObject *record, int depth) {
    bool read = depth < MAX_DEPTH && note_identity(r, (PyObject *)Py_TYPE(record));
    for (Py_ssize_t i = 0; read && i < PyTuple_GET_SIZE(fields); i++) {
        PyObject *field = PyTuple_GET_ITEM(fields, i), *value = PyObject_GetAttr(record, PyTuple_GET_ITEM(field, 0));
        read = value && read_value(r, PyTuple_GET_ITEM(field, 1), value, depth + 1);
        Py_XDECREF(value);
    }
    return read;
}

/* A function as a constant goes by what it is made of, as in callables.py, since a lambda is new at each launch. */
static bool read_function(Reading *r, PyObject *plan, PyObject *function, int depth) {
    PyObject *defaults = PyFunction_GET_DEFAULTS(function), *cells = PyFunction_GET_CLOSURE(function);
    if (PyFunction_GET_KW_DEFAULTS(function)) return note_identity(r, function);
    bool read = depth < MAX_DEPTH && note_tag(r, '{') && note_identity(r, PyFunction_GET_CODE(function)) &&
                note_identity(r, PyFunction_GET_GLOBALS(function)) &&
                (!defaults || read_value(r, plan, defaults, depth + 1));
    for (Py_ssize_t i = 0; read && cells && i < PyTuple_GET_SIZE(cells); i++) {
        PyObject *contents = Py_XNewRef(PyCell_GET(PyTuple_GET_ITEM(cells, i)));
        read = contents && read_value(r, plan, contents, depth + 1);
        Py_XDECREF(contents);
    }
    return read && note_tag(r, '}');
}

static bool read_double(Reading *r, double real) {
    union { double real; uint64_t bits; } wide = {real};
    return note_tag(r, 'w') && pass(r, wide.bits);
}

static inline bool declares(PyObject *plan, int flag) { return PyTuple_GET_ITEM(plan, flag) == Py_True; }

static bool read_value(Reading *r, PyObject *plan, PyObject *value, int depth) {
    bool constant = declares(plan, PLAN_CONSTANT);
    int64_t number;
    if (!constant && is_tensor(value)) return read_torch_tensor(r, plan, value);
    if (constant && PyLong_CheckExact(value)) return read_constant(r, value);
    if (PyTuple_CheckExact(value)) return read_items(r, plan, value, depth);
    PyObject *fields = PyDict_GetItemWithError(PyTuple_GET_ITEM(plan, PLAN_RECORDS), (PyObject *)Py_TYPE(value));
    if (fields) return read_record(r, fields, value, depth);
    if (PyTuple_Check(value)) return read_items(r, plan, value, depth);
    if (constant && PyFunction_Check(value)) return read_function(r, plan, value, depth);
    if (constant || value == Py_None) return read_constant(r, value);
    if (declares(plan, PLAN_WIDE_INTEGERS) && read_int64(value, &number)) return read_double(r, number);
    if (declares(plan, PLAN_WIDE_FLOATS) && PyFloat_Check(value)) return read_double(r, PyFloat_AS_DOUBLE(value));
    if (read_int64(value, &number))
        return note_tag(r, 'i') && note_tag(r, integer_class(number) | (number == (int32_t)number) << 2) &&
               pass(r, number);
    if (PyBool_Check(value)) return note_tag(r, 'b') && pass(r, value == Py_True);
    if (PyFloat_Check(value)) {
        union { float real; uint32_t bits; } single = {(float)PyFloat_AS_DOUBLE(value)};
        return note_tag(r, 'f') && pass(r, single.bits);
    }
    return PyList_Check(value) ? read_list(r, plan, value) : read_described_array(r, plan, value);
}
