/* A stand-in for libcuda.so.1: two H100s whose memory is the host's, and which run nothing.
 *
 * It refuses what the driver's documentation says that the driver refuses, and shows each loaded
 * image and each launch to hooks that the tests set. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500,
       NOT_READY = 600, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900 };

typedef struct { uint64_t id; int device; } Context;
typedef struct { uint64_t context; int image, shared_limit, is_unloaded; } Function;
typedef struct { int id; _Alignas(8) unsigned value[16]; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; void *stream; Attribute *attributes; unsigned count; } Config;

int (*mock_on_load)(const void *image);
void (*mock_on_launch)(const Config *config, int image, int device, void **parameters);
int mock_version = 13000, mock_blocks_per_sm = 1, mock_launch_status, mock_live_allocations;
void (*mock_on_wait)(void *waiter, void *awaited);
void (*mock_on_unload)(int image);
int mock_has_pools = 1, mock_is_busy, mock_pointer_device;
_Atomic int64_t mock_launches, mock_encodes;
void *mock_capturing;
Context mock_contexts[2] = {{1, 0}, {2, 1}};

static _Thread_local Context *current, *pushed_over;
static _Thread_local int capture_mode;

#define NEEDS_CONTEXT if (!current) return INVALID_CONTEXT
#define NOT_IN_CAPTURE if (mock_capturing && capture_mode != 2) return CAPTURE_UNSUPPORTED

static int succeed(void) { return OK; }
static int make_handle(void **handle) { *handle = (void *)0x5000; return OK; }

int cuDriverGetVersion(int *version) { *version = mock_version; return OK; }
int cuGetErrorString(int status, const char **text) { *text = "mock failure"; return OK; }
int cuDeviceGetCount(int *count) { *count = 2; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return ordinal < 2 ? OK : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Mock H100", size); return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 75 ? 9 : attribute == 16 ? 132 : attribute == 115 ? mock_has_pools : 0;
    return OK;
}

int cuDevicePrimaryCtxRetain(Context **context, int device) { *context = &mock_contexts[device]; return OK; }
int cuCtxGetCurrent(Context **context) { *context = current; return OK; }
int cuCtxSetCurrent(Context *context) { current = context; return OK; }
int cuCtxPushCurrent(Context *context) { pushed_over = current, current = context; return OK; }
int cuCtxPopCurrent(Context **context) { *context = current, current = pushed_over; return OK; }
int cuCtxGetDevice(int *device) { NEEDS_CONTEXT; *device = current->device; return OK; }
int cuCtxGetId(Context *context, uint64_t *id) {
    if (!context && !(context = current)) return INVALID_CONTEXT;
    *id = context->id;
    return OK;
}

int cuPointerGetAttribute(int *value, int attribute, uint64_t address) {
    *value = mock_pointer_device;
    return attribute == 9 && address ? OK : INVALID_VALUE;
}

int cuStreamIsCapturing(void *stream, int *status) { *status = stream && stream == mock_capturing; return OK; }
int cuStreamSynchronize(void *stream) { return stream && stream == mock_capturing ? CAPTURE_UNSUPPORTED : OK; }
int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = capture_mode;
    capture_mode = *mode, *mode = before;
    return OK;
}

/* An event is the stream on which it was last recorded. */
int cuEventCreate(void ***event) { NEEDS_CONTEXT; *event = calloc(1, sizeof **event); return OK; }
int cuEventRecord(void **event, void *stream) { *event = stream; return OK; }
int cuEventQuery(void **event) { return mock_is_busy ? NOT_READY : OK; }
int cuEventDestroy(void **event) { free(event); return OK; }
int cuStreamWaitEvent(void *stream, void **event) {
    if (mock_on_wait) mock_on_wait(stream, *event);
    return OK;
}

int cuMemPoolCreate(void **pool) { return mock_has_pools ? make_handle(pool) : NOT_SUPPORTED; }
int cuMemAlloc(void **address, size_t size) {
    NEEDS_CONTEXT; NOT_IN_CAPTURE;
    *address = malloc(size), mock_live_allocations++;
    return OK;
}
int cuMemAllocFromPoolAsync(void **address, size_t size, void *pool, void *stream) {
    return pool ? cuMemAlloc(address, size) : INVALID_VALUE;
}
int cuMemFreeAsync(void *address, void *stream) { free(address), mock_live_allocations--; return OK; }
int cuMemFree(void *address) { NEEDS_CONTEXT; return cuMemFreeAsync(address, NULL); }
static int fill(void *to, unsigned char byte, size_t size, void *stream) { NEEDS_CONTEXT; memset(to, byte, size); return OK; }
static int copy(void *to, const void *from, size_t size, void *stream) { NEEDS_CONTEXT; memcpy(to, from, size); return OK; }

int cuModuleLoadData(Function **module, const void *image) {
    NEEDS_CONTEXT; NOT_IN_CAPTURE;
    *module = malloc(sizeof **module);
    **module = (Function){current->id, mock_on_load ? mock_on_load(image) : 0, 48 << 10};
    return OK;
}
int cuModuleUnload(Function *module) {
    NEEDS_CONTEXT; NOT_IN_CAPTURE;
    if (module->context != current->id || module->is_unloaded++) return INVALID_HANDLE;
    if (mock_on_unload) mock_on_unload(module->image);
    return OK;
}
int cuModuleGetFunction(Function **function, Function *module, const char *name) { *function = module; return OK; }
int cuFuncSetAttribute(Function *function, int attribute, int value) {
    if (attribute == 8) function->shared_limit = value;
    return attribute == 8 && value > 227 << 10 ? INVALID_VALUE : OK;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, Function *function, int threads, size_t shared) {
    *count = (int)shared > function->shared_limit ? 0 : mock_blocks_per_sm;
    return OK;
}

static unsigned cluster_of(const Config *config) {
    for (unsigned i = 0; i < config->count; i++)
        if (config->attributes[i].id == 4) return config->attributes[i].value[0];
    return 1;
}
int cuOccupancyMaxActiveClusters(int *count, Function *function, const Config *config) {
    unsigned cluster = cluster_of(config);
    *count = mock_blocks_per_sm * (cluster == 2 ? 132 : 120) / cluster;
    return cluster > 1 ? OK : INVALID_VALUE;
}

int cuLaunchKernelEx(const Config *config, Function *function, void **parameters, void **extra) {
    NEEDS_CONTEXT;
    const unsigned *grid = config->grid;
    if (function->context != current->id || function->is_unloaded) return INVALID_HANDLE;
    if (!grid[0] || !grid[1] || !grid[2] || grid[0] >> 31 || grid[1] > 65535 || grid[2] > 65535 ||
        grid[0] % cluster_of(config) || (int)config->shared > function->shared_limit || extra)
        return INVALID_VALUE;
    if (mock_launch_status) return mock_launch_status;
    mock_launches++;
    if (mock_on_launch) mock_on_launch(config, function->image, current->device, parameters);
    return OK;
}

/* The "descriptor" is the arguments, so that tests can read them back. */
int cuTensorMapEncodeTiled(uint64_t *map, int type, unsigned rank, uint64_t address, const uint64_t *extents,
                           const uint64_t *strides, const unsigned *box, const unsigned *steps, int interleave,
                           int swizzle, int promotion, int fill) {
    unsigned row = box[0] * (unsigned[]){1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4}[type];
    if (!rank || rank > 5 || address % 16 || !strides || row % 16 || (swizzle && row > 16u << swizzle))
        return INVALID_VALUE;
    memset(map, 0, 128);
    map[0] = address;
    memcpy(map + 1, (uint8_t[]){type, rank, interleave, swizzle, promotion, fill}, 6);
    for (unsigned i = 0; i < rank; i++) {
        if (!extents[i] || extents[i] > 1ull << 32 || !box[i] || box[i] > 256 || steps[i] != 1) return INVALID_VALUE;
        if (i && (strides[i - 1] % 16 || strides[i - 1] >> 40)) return INVALID_VALUE;
        map[2 + i] = extents[i], map[7 + i] = i ? strides[i - 1] : 0;
        ((uint16_t *)(map + 12))[i] = box[i];
    }
    mock_encodes++;
    return OK;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
#define REAL(symbol) {#symbol, symbol}
    static const struct { const char *name; void *function; } table[] = {
        REAL(cuDriverGetVersion), REAL(cuGetErrorString), REAL(cuDeviceGetCount), REAL(cuDeviceGet),
        REAL(cuDeviceGetName), REAL(cuDeviceGetAttribute), REAL(cuDevicePrimaryCtxRetain), REAL(cuCtxGetCurrent),
        REAL(cuCtxSetCurrent), REAL(cuCtxGetDevice), REAL(cuCtxGetId), REAL(cuPointerGetAttribute),
        REAL(cuStreamIsCapturing), REAL(cuStreamSynchronize), REAL(cuThreadExchangeStreamCaptureMode),
        REAL(cuMemAlloc), REAL(cuMemAllocFromPoolAsync), REAL(cuMemFreeAsync), REAL(cuModuleLoadData),
        REAL(cuModuleGetFunction), REAL(cuFuncSetAttribute), REAL(cuOccupancyMaxActiveBlocksPerMultiprocessor),
        REAL(cuOccupancyMaxActiveClusters), REAL(cuLaunchKernelEx), REAL(cuTensorMapEncodeTiled),
        {"cuGetProcAddress", cuGetProcAddress_v2}, {"cuMemcpyHtoDAsync", copy}, {"cuMemcpyDtoHAsync", copy},
        {"cuStreamCreate", make_handle}, REAL(cuEventCreate), REAL(cuMemPoolCreate), REAL(cuModuleUnload),
        {"cuInit", succeed}, {"cuStreamDestroy", succeed}, REAL(cuStreamWaitEvent), REAL(cuEventQuery),
        REAL(cuEventRecord), REAL(cuEventDestroy), REAL(cuCtxPushCurrent), REAL(cuCtxPopCurrent),
        {"cuMemPoolSetAttribute", succeed}, {"cuEventSynchronize", succeed}, {"cuMemsetD8Async", fill}, REAL(cuMemFree),
    };
    *function = NULL;
    for (size_t i = 0; i < sizeof table / sizeof *table; i++)
        if (!strcmp(name, table[i].name)) *function = table[i].function;
    if (found) *found = !*function;
    return *function ? OK : NOT_FOUND;
}
