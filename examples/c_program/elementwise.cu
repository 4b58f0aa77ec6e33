// Two ordinary CUDA C++ kernels, which run before and after the tile kernel.
#include <cuda_fp16.h>

__global__ void fill_kernel(__half *values, int count, int period) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) values[i] = __int2half_rn(i % period - period / 2);
}

__global__ void relu_kernel(float *values, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) values[i] = fmaxf(values[i], 0);
}

extern "C" cudaError_t fill(cudaStream_t stream, void *values, int count, int period) {
    fill_kernel<<<(count + 255) / 256, 256, 0, stream>>>((__half *)values, count, period);
    return cudaGetLastError();
}

extern "C" cudaError_t relu(cudaStream_t stream, void *values, int count) {
    relu_kernel<<<(count + 255) / 256, 256, 0, stream>>>((float *)values, count);
    return cudaGetLastError();
}
