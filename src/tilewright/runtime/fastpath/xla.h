/* Launches from XLA's foreign function interface, on XLA's own threads and without the interpreter lock.
 *
 * Within a compiled computation only the buffers' addresses change. So the handler in runtime/xla/handler.py serves
 * the first call at each site, and then files here what the parameters were and which of them were addresses. */

/* ---- As much of XLA's C interface as a launch reads; runtime/xla/ffi.py has the same */

#define XLA_HEADER size_t size; void *extension
enum { XLA_EXECUTE = 3, XLA_STRING = 4 };

typedef struct { XLA_HEADER; int dtype; char *data; int64_t rank, *extents; } XlaBuffer;
typedef struct { XLA_HEADER; int64_t count; int *types; XlaBuffer **items; } XlaBuffers;
typedef struct { const char *text; size_t length; } XlaString;
typedef struct { XLA_HEADER; int64_t count; int *types; XlaString **names, **values; } XlaAttributes;
typedef struct { XLA_HEADER; void *context, *stream; } XlaStreamRequest;
typedef struct { XLA_HEADER; struct { XLA_HEADER; int major, minor; } version;
                 void *internal, *create_error, *read_error, *destroy_error, *register_handler;
                 void *(*get_stream)(XlaStreamRequest *); } XlaApi;
typedef struct { XLA_HEADER; const XlaApi *api; void *context; int stage;
                 XlaBuffers inputs, outputs; XlaAttributes attributes; } XlaFrame;

/* ---- Sites, as `_site` in runtime/xla/handler.py packs them */

/* `words` are the slots and then the lists' table. One that `is_slot` is the address of the buffer with that number. */
typedef struct {
    int64_t grid[3], dependent, slot_count, table_size, list_count, lists[MAX_LISTS];
    Number words[];
} Site;

/* A set-associative cache. A way that is in use is never replaced, which keeps its code loaded. */
enum { SETS = 512, WAYS = 8 };
typedef struct { PyObject *key, *value; int users; } Way;

static Way ways[SETS][WAYS];
static unsigned char next_victim[SETS];
static PyThread_type_lock ways_lock;
static void *(*python_handler)(XlaFrame *);

/* Fills in the key, which tells apart all that specialise.py does, and the buffers' addresses. */
static bool read_frame(Reading *r, const XlaFrame *frame, uint64_t addresses[MAX_ARRAYS]) {
    if (frame->extension || frame->stage != XLA_EXECUTE) return false;
    if (frame->attributes.count != 1 || frame->attributes.types[0] != XLA_STRING) return false;
    int64_t inputs = frame->inputs.count, count = inputs + frame->outputs.count;
    unsigned long long context;
    if (count > MAX_ARRAYS || !cuCtxGetId || cuCtxGetId(NULL, &context)) return false;

    const XlaString *recipe = frame->attributes.values[0];
    const char *end_of_name = memchr(recipe->text, '\n', recipe->length);
    r->key_size = 0;
    if (!note(r, recipe->text, end_of_name ? (size_t)(end_of_name - recipe->text) : recipe->length)) return false;
    if (!note_word(r, 'c', context) || !note_word(r, 'n', inputs)) return false;
    for (int64_t i = 0; i < count; i++) {
        const XlaBuffer *buffer = i < inputs ? frame->inputs.items[i] : frame->outputs.items[i - inputs];
        addresses[i] = (uintptr_t)buffer->data;
        int64_t twin = 0; /* XLA's buffers are either the same or apart */
        while (addresses[twin] != addresses[i]) twin++;
        int32_t facts[] = {buffer->dtype, buffer->rank, twin, divides(VECTOR_BYTES, addresses[i])};
        if (!note(r, facts, sizeof facts) || !note(r, buffer->extents, 8 * buffer->rank)) return false;
    }
    return true;
}

static unsigned set_of(const Reading *r) {
    uint64_t hash = 0xCBF29CE484222325; /* FNV-1a */
    for (int i = 0; i < r->key_size; i++) hash = (hash ^ (unsigned char)r->key[i]) * 0x100000001B3;
    return (hash >> 32) % SETS;
}

/* The caller holds `ways_lock`. */
static Way *find_way(unsigned set, const Reading *r) {
    for (Way *way = ways[set]; way < ways[set] + WAYS; way++)
        if (way->key && PyBytes_GET_SIZE(way->key) == r->key_size &&
            !memcmp(PyBytes_AS_STRING(way->key), r->key, r->key_size))
            return way;
    return NULL;
}

static bool repeat_site(PyObject *value, Reading *r, const uint64_t *addresses) {
    const Site *site = (Site *)PyBytes_AS_STRING(PyTuple_GET_ITEM(value, 2));
    if (site->slot_count > MAX_SLOTS || site->table_size > MAX_SLOTS) return false;
    r->slot_count = site->slot_count, r->table_size = site->table_size, r->list_count = site->list_count;
    for (int i = 0; i < r->slot_count; i++) r->slots[i] = evaluate(site->words[i], addresses);
    for (int i = 0; i < r->table_size; i++) r->table[i] = evaluate(site->words[r->slot_count + i], addresses);
    for (int i = 0; i < r->list_count; i++) r->lists[i] = site->lists[i];
    r->holds_gil = false;
    return start_in_context(PyTuple_GET_ITEM(value, 0), r, site->grid, site->dependent);
}

/* Gives NULL, or an error of XLA's. */
static void *handle_xla_call(XlaFrame *frame) {
    Reading r;
    uint64_t addresses[MAX_ARRAYS];
    if (!read_frame(&r, frame, addresses)) return python_handler(frame);
    XlaStreamRequest request = {sizeof request, NULL, frame->context, NULL};
    void *error = frame->api->get_stream(&request);
    if (error) return error;
    r.stream = explicit_stream(request.stream);

    unsigned set = set_of(&r);
    PyThread_acquire_lock(ways_lock, WAIT_LOCK);
    Way *way = find_way(set, &r);
    if (way) way->users++;
    PyThread_release_lock(ways_lock);
    if (!way) return python_handler(frame);

    bool started = repeat_site(way->value, &r, addresses);
    PyThread_acquire_lock(ways_lock, WAIT_LOCK);
    way->users--;
    PyThread_release_lock(ways_lock);
    return started ? NULL : python_handler(frame);
}

static PyObject *remember_site(PyObject *module, PyObject *args) {
    unsigned long long frame;
    PyObject *value, *key;
    if (!PyArg_ParseTuple(args, "KO!", &frame, &PyTuple_Type, &value)) return NULL;
    Reading r;
    uint64_t addresses[MAX_ARRAYS];
    if (!ways_lock || !read_frame(&r, (XlaFrame *)(uintptr_t)frame, addresses)) Py_RETURN_NONE;
    if (!(key = PyBytes_FromStringAndSize(r.key, r.key_size))) return NULL;

    Way spare = {key, Py_NewRef(value), 0}; /* what is left over at the end: this, or what it has replaced */
    unsigned set = set_of(&r);
    PyThread_acquire_lock(ways_lock, WAIT_LOCK);
    Way *way = find_way(set, &r);
    if (!way) way = &ways[set][next_victim[set]++ % WAYS];
    if (!way->users) {
        Way replaced = *way;
        *way = spare, spare = replaced;
    }
    PyThread_release_lock(ways_lock);
    Py_XDECREF(spare.key);
    Py_XDECREF(spare.value);
    Py_RETURN_NONE;
}

static PyObject *xla_handler(PyObject *module, PyObject *fallback) {
    if (!(python_handler = (void *(*)(XlaFrame *))PyLong_AsVoidPtr(fallback))) return NULL;
    if (!ways_lock && !(ways_lock = PyThread_allocate_lock())) return PyErr_NoMemory();
    return PyLong_FromVoidPtr((void *)handle_xla_call);
}
