// relu(A B) on one stream and one set of buffers: CUDA C++ fills A and B, a tile kernel multiplies, CUDA C++ clips.
#include <cuda_runtime_api.h>
#include <stdio.h>

#include "matmul.h"

enum { M = 500, N = 392, K = 328, TILE = 128, PERIOD_A = 7, PERIOD_B = 11 };

cudaError_t fill(cudaStream_t stream, void *values, int count, int period);
cudaError_t relu(cudaStream_t stream, void *values, int count);

#define CHECK(call) do { int status = (call); if (status) return printf("%s gave %d\n", #call, status), 1; } while (0)

static float result[M][N];

static int expected(int row, int column) {
    int sum = 0;
    for (int k = 0; k < K; k++)
        sum += ((row * K + k) % PERIOD_A - PERIOD_A / 2) * ((k * N + column) % PERIOD_B - PERIOD_B / 2);
    return sum > 0 ? sum : 0;
}

int main(void) {
    void *a, *b, *out;
    cudaStream_t stream;
    CHECK(cudaMalloc(&a, M * K * 2));
    CHECK(cudaMalloc(&b, K * N * 2));
    CHECK(cudaMalloc(&out, sizeof result));
    CHECK(cudaStreamCreate(&stream));

    CHECK(fill(stream, a, M * K, PERIOD_A));
    CHECK(fill(stream, b, K * N, PERIOD_B));
    CHECK(tile_matmul(stream, (M + TILE - 1) / TILE, (N + TILE - 1) / TILE, 1,
                      (CUdeviceptr)a, M, K, K, 1,  // an array is its address, its extents and its strides
                      (CUdeviceptr)b, K, N, N, 1,
                      (CUdeviceptr)out, M, N, N, 1));
    CHECK(relu(stream, out, M * N));
    CHECK(cudaMemcpyAsync(result, out, sizeof result, cudaMemcpyDeviceToHost, stream));
    CHECK(cudaStreamSynchronize(stream));

    int wrong = 0;
    for (int row = 0; row < M; row++)
        for (int column = 0; column < N; column++) wrong += result[row][column] != expected(row, column);
    printf("%d of %d elements are wrong\n", wrong, M * N);
    return wrong != 0;
}
