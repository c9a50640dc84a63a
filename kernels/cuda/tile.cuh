/* A tile of 16-bit elements in shared memory, as panels of 64 columns. The 16-byte chunk c of row r
 * is stored as chunk c ^ (r % 8), which suits both ldmatrix and wgmma. Padded rows would suit
 * ldmatrix too, but cp.async is slower into rows that do not start at a multiple of 128 bytes. */
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace lks
{

template <int ROWS, int COLUMNS>
struct SwizzledTile {
    static constexpr int PANEL_BYTES = ROWS * 128, BYTES = LKS_CEIL_DIV(COLUMNS, 64) * PANEL_BYTES;

    uint32_t start; /* a multiple of 128 */

    /* The tile from the panel that holds `column` on. */
    __device__ __forceinline__ SwizzledTile panel(unsigned column) const
    {
        return {start + column / 64 * PANEL_BYTES};
    }

    __device__ __forceinline__ uint32_t at(unsigned row, unsigned chunk) const
    {
        return start + (row * 128 + 16 * (chunk % 8 ^ row % 8) + chunk / 8 * PANEL_BYTES);
    }

    /* at(row + i, chunk + j), for row and chunk that are multiples of 8. In a loop over i and chunk
     * this form keeps one address in a register, and not eight. */
    __device__ __forceinline__ uint32_t at(int row, int i, int chunk, int j) const
    {
        return ((start + row * 128) ^ 16 * j ^ 16 * i) + i * 128 + chunk / 8 * PANEL_BYTES;
    }

    /* This lane's address for load_matrices() of the 16x16 block at (row, column), both multiples
     * of 16. `down` takes the four matrices column by column: an A operand, or two transposed B
     * operands. `across` takes them row by row: two B operands. */
    __device__ __forceinline__ uint32_t down(int row, int column) const
    {
        return of_lane(row, column, threadIdx.x / 8 % 2, threadIdx.x / 16 % 2);
    }

    __device__ __forceinline__ uint32_t across(int row, int column) const
    {
        return of_lane(row, column, threadIdx.x / 16 % 2, threadIdx.x / 8 % 2);
    }

  private:
    __device__ __forceinline__ uint32_t of_lane(int row, int column, int lower, int right) const
    {
        return at(8 * lower + threadIdx.x % 8, column / 8 + right) + row * 128;
    }
};

} // namespace lks
