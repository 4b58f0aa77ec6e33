// Launchers of tile kernels. Tilewright 0.1.0, export format 1.
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

CUresult matmul(
    CUstream stream, unsigned grid_x, unsigned grid_y, unsigned grid_z,
    CUdeviceptr a_data, int32_t a_shape0, int32_t a_shape1, int32_t a_stride0, int32_t a_stride1,
    CUdeviceptr b_data, int32_t b_shape0, int32_t b_shape1, int32_t b_stride0, int32_t b_stride1,
    CUdeviceptr c_data, int32_t c_shape0, int32_t c_shape1, int32_t c_stride0, int32_t c_stride1);

#ifdef __cplusplus
}
#endif
