"""Describes a matrix to Hopper's copy engine: see include/tensor_map.cuh."""

import ctypes
from functools import lru_cache

from cuda.bindings import driver

_BOX_BYTES = _MAP_BYTES = 128


@lru_cache(maxsize=1024)
def swizzled_rows_map(address: int, rows: int, row_bytes: int, pitch: int, box_rows: int) -> bytes:
    """A kernel argument, for boxes 128 bytes wide. The address and pitch are multiples of 16."""
    status, tensor_map = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        2,
        address,
        [driver.cuuint64_t(row_bytes), driver.cuuint64_t(rows)],
        [driver.cuuint64_t(pitch)],
        [driver.cuuint32_t(_BOX_BYTES), driver.cuuint32_t(box_rows)],
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"no tensor map for {rows} rows of {row_bytes} bytes: {status.name}")
    return ctypes.string_at(int(tensor_map.getPtr()), _MAP_BYTES)
