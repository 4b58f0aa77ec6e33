// The examples as they would be written in CUDA C++, for speed.py to time beside them.

extern "C" __global__ void transpose(const float* source, float* out, int rows, int columns) {
    __shared__ float tile[32][33];
    const int x = threadIdx.x, y = threadIdx.y, left = blockIdx.x * 32, top = blockIdx.y * 32;
    for (int step = 0; step < 32; step += 8)
        if (top + y + step < rows && left + x < columns) tile[y + step][x] = source[(top + y + step) * columns + left + x];
    __syncthreads();
    for (int step = 0; step < 32; step += 8)
        if (left + y + step < columns && top + x < rows) out[(left + y + step) * rows + top + x] = tile[x][y + step];
}

__device__ float warp_sum(float value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_down_sync(~0u, value, distance);
    return value;
}

extern "C" __global__ void reduction(const float* values, float* total, int count) {
    __shared__ float partials[8];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float own = 0;
    for (int i = blockIdx.x * 256 + threadIdx.x; i < count; i += gridDim.x * 256) own += values[i];
    own = warp_sum(own);
    if (lane == 0) partials[warp] = own;
    __syncthreads();
    if (warp == 0) {
        own = warp_sum(lane < 8 ? partials[lane] : 0.0f);
        if (lane == 0) atomicAdd(total, own);
    }
}

extern "C" __global__ void histogram(const unsigned char* data, int* counts, int count) {
    __shared__ int own[256];
    own[threadIdx.x] = 0;
    __syncthreads();
    for (int i = blockIdx.x * 256 + threadIdx.x; i < count; i += gridDim.x * 256) atomicAdd(&own[data[i]], 1);
    __syncthreads();
    atomicAdd(&counts[threadIdx.x], own[threadIdx.x]);
}

extern "C" __global__ void nbody(const float4* bodies, float* accelerations, int count) {
    __shared__ float4 batch[128];
    const int me = blockIdx.x * 128 + threadIdx.x;
    const float4 nothing = {0, 0, 0, 0}, self = me < count ? bodies[me] : nothing;
    float ax = 0, ay = 0, az = 0;
    for (int first = 0; first < count; first += 128) {
        batch[threadIdx.x] = first + threadIdx.x < count ? bodies[first + threadIdx.x] : nothing;
        __syncthreads();
        for (int j = 0; j < 128; j++) {
            const float4 other = batch[j];
            const float dx = other.x - self.x, dy = other.y - self.y, dz = other.z - self.z;
            const float nearness = rsqrtf(0.01f + dx * dx + dy * dy + dz * dz);
            const float pull = other.w * nearness * nearness * nearness;
            ax += dx * pull, ay += dy * pull, az += dz * pull;
        }
        __syncthreads();
    }
    if (me < count) accelerations[3 * me] = ax, accelerations[3 * me + 1] = ay, accelerations[3 * me + 2] = az;
}
