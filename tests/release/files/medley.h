// Launchers of tile kernels. Tilewright 0.1.0, export format 1.
#pragma once

#include <cuda.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

CUresult medley(
    CUstream stream, unsigned grid_x, unsigned grid_y, unsigned grid_z,
    CUdeviceptr x_data, int32_t x_shape0, int32_t x_stride0,
    CUdeviceptr counts_data, int32_t counts_shape0, int32_t counts_stride0,
    float factor_value);

#ifdef __cplusplus
}
#endif
