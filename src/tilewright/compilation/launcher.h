#include <stdatomic.h>
#include <stdlib.h>

// A kernel in one context. It stays loaded for as long as the context lives.
typedef struct tw_loaded {
    unsigned long long context;
    CUfunction function;
    int resident;  // how many blocks the device runs at once
    struct tw_loaded *next;
} tw_loaded;

typedef struct {
    const void *image;
    const char *symbol;
    unsigned threads, shared_bytes, cluster, parts;
    bool persistent, cooperative;
    _Atomic(tw_loaded *) loaded;
} tw_kernel;

// An array as TMA sees it: the innermost axis comes first, and has no stride.
typedef struct {
    CUdeviceptr address;
    unsigned type, element_bytes, rank, swizzle, promotion;
    int64_t extents[5], strides[4];
    cuuint32_t box[5];
} tw_tensor;

#define TW_TRY(call) do { CUresult tw_status = (call); if (tw_status) return tw_status; } while (0)

// How many elements lie between the two ends of an axis, or 2^31 if it is more.
static inline int64_t tw_reach(int64_t extent, int64_t stride) {
    int64_t reach = extent ? (extent - 1) * llabs(stride) : 0;
    return reach > INT32_MAX ? INT32_MAX + 1ll : reach;
}

// False if TMA cannot address the array.
static inline bool tw_encode(CUtensorMap *map, tw_tensor tensor) {
    const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
    cuuint64_t extents[5], strides[4] = {16};
    for (unsigned axis = 0; axis < tensor.rank; axis++) {
        if (tensor.extents[axis] <= 0 || tensor.extents[axis] > INT32_MAX) return false;
        extents[axis] = tensor.extents[axis];
        if (axis == 0) continue;
        cuuint64_t stride = extents[axis] == 1 ? 16 : (cuuint64_t)tensor.strides[axis - 1] * tensor.element_bytes;
        if (stride >> 40 || stride % 16) return false;
        strides[axis - 1] = stride;
    }
    return tensor.address % 16 == 0 && CUDA_SUCCESS == cuTensorMapEncodeTiled(
        map, (CUtensorMapDataType)tensor.type, tensor.rank, (void *)tensor.address, extents, strides, tensor.box, steps,
        CU_TENSOR_MAP_INTERLEAVE_NONE, (CUtensorMapSwizzle)tensor.swizzle, (CUtensorMapL2promotion)tensor.promotion,
        CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static CUlaunchConfig tw_config(const tw_kernel *kernel, CUlaunchAttribute attributes[2]) {
    CUlaunchConfig config = {
        .gridDimX = kernel->cluster, .gridDimY = 1, .gridDimZ = 1,
        .blockDimX = kernel->threads, .blockDimY = 1, .blockDimZ = 1,
        .sharedMemBytes = kernel->shared_bytes, .attrs = attributes};
    if (kernel->cluster > 1)
        attributes[config.numAttrs++] = (CUlaunchAttribute){
            .id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {kernel->cluster, 1, 1}};
    if (kernel->cooperative)
        attributes[config.numAttrs++] = (CUlaunchAttribute){
            .id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
    return config;
}

static CUresult tw_load(const tw_kernel *kernel, tw_loaded *loaded) {
    CUmodule module;
    CUdevice device;
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = tw_config(kernel, attributes);
    int count, factor = kernel->cluster;
    TW_TRY(cuModuleLoadData(&module, kernel->image));
    TW_TRY(cuModuleGetFunction(&loaded->function, module, kernel->symbol));
    TW_TRY(cuFuncSetAttribute(loaded->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel->shared_bytes));
    if (kernel->cluster > 1) {
        TW_TRY(cuOccupancyMaxActiveClusters(&count, loaded->function, &config));
    } else {
        TW_TRY(cuCtxGetDevice(&device));
        TW_TRY(cuDeviceGetAttribute(&factor, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
        TW_TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor(
            &count, loaded->function, kernel->threads, kernel->shared_bytes));
    }
    loaded->resident = count * factor;
    return count ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
}

// Threads that come first at the same time each load a copy, and either copy serves.
static CUresult tw_find(tw_kernel *kernel, tw_loaded **found) {
    unsigned long long context;
    TW_TRY(cuCtxGetId(NULL, &context));
    for (*found = kernel->loaded; *found; *found = (*found)->next)
        if ((*found)->context == context) return CUDA_SUCCESS;
    tw_loaded *loaded = *found = malloc(sizeof *loaded);
    if (!loaded) return CUDA_ERROR_OUT_OF_MEMORY;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;  // loading must not spoil a graph's capture
    cuThreadExchangeStreamCaptureMode(&mode);
    CUresult status = tw_load(kernel, loaded);
    cuThreadExchangeStreamCaptureMode(&mode);
    if (status) return free(loaded), status;
    loaded->context = context;
    loaded->next = kernel->loaded;
    while (!atomic_compare_exchange_weak(&kernel->loaded, &loaded->next, loaded)) continue;
    return CUDA_SUCCESS;
}

static CUresult tw_launch(tw_kernel *kernel, CUstream stream, const unsigned grid[3], void **parameters) {
    tw_loaded *loaded;
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = tw_config(kernel, attributes);
    if (!grid[0] || !grid[1] || !grid[2]) return CUDA_SUCCESS;
    TW_TRY(tw_find(kernel, &loaded));
    config.hStream = stream;
    if (kernel->persistent) {  // the fewest clusters that need no more waves than a full device would
        if ((double)grid[0] * grid[1] * grid[2] * kernel->parts > INT32_MAX) return CUDA_ERROR_INVALID_VALUE;
        unsigned clusters = (grid[0] * grid[1] * grid[2] * kernel->parts - 1) / kernel->cluster + 1;
        unsigned waves = (clusters - 1) / (loaded->resident / kernel->cluster) + 1;
        config.gridDimX = ((clusters - 1) / waves + 1) * kernel->cluster;
    } else {
        config.gridDimX = grid[0], config.gridDimY = grid[1], config.gridDimZ = grid[2];
    }
    return cuLaunchKernelEx(&config, loaded->function, parameters, NULL);
}
