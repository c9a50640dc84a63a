/* Describes matrices in device memory to the TMA. */
#pragma once

#include "kernels/cuda/driver.cuh"
#include "kernels/cuda/hopper.cuh"

namespace lks
{

/* Rows of `columns` elements with no gap between them, read in boxes. */
struct Boxes {
    CUtensorMapDataType type;
    int element_bytes;
    int64_t rows, columns;
    int box_rows, box_columns;
    CUtensorMapSwizzle swizzle;
    CUtensorMapL2promotion fetch;
};

inline CUtensorMap map_boxes(Device &d, const void *matrix, const Boxes &b)
{
    static const auto encode = LKS_DRIVER(d, cuTensorMapEncodeTiled);
    const cuuint64_t size[] = {cuuint64_t(b.columns), cuuint64_t(b.rows)};
    const cuuint64_t pitch[] = {cuuint64_t(b.columns) * b.element_bytes};
    const cuuint32_t box[] = {cuuint32_t(b.box_columns), cuuint32_t(b.box_rows)}, step[] = {1, 1};
    CUtensorMap map = {};

    if (!encode || encode(&map, b.type, 2, const_cast<void *>(matrix), size, pitch, box, step,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, b.swizzle, b.fetch,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
        d.fail(LKS_EDEVICE, "cannot describe a %ld x %ld matrix to TMA", b.rows, b.columns);
    return map;
}

/* Swizzled tiles of `box_rows` x 64 from a [rows][k] matrix of 16-bit elements. With `look_ahead`,
 * each load also brings the next tile along k to L2. */
inline CUtensorMap map_tiles(Device &d, const void *matrix, int64_t rows, int k, int box_rows,
                             bool look_ahead = false)
{
    return map_boxes(
        d, matrix,
        {CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, rows, k, box_rows, SWIZZLE_BYTES / 2,
         CU_TENSOR_MAP_SWIZZLE_128B,
         look_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
}

/* Plain boxes of up to 2,048 bytes a row. Their columns count 8 bytes each. */
inline CUtensorMap map_bytes(Device &d, const void *matrix, int64_t rows, int64_t row_bytes,
                             int box_rows, int box_bytes)
{
    return map_boxes(d, matrix,
                     {CU_TENSOR_MAP_DATA_TYPE_UINT64, 8, rows, row_bytes / 8, box_rows,
                      box_bytes / 8, CU_TENSOR_MAP_SWIZZLE_NONE,
                      CU_TENSOR_MAP_L2_PROMOTION_L2_128B});
}

} // namespace lks
