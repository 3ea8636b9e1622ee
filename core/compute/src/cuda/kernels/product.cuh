// What the matrix kernels share: which tile a block takes, and how its rows are stored.
#pragma once

#include "values.cuh"

const int TILE_ROWS = 128;
// Blocks that run together take this many rows of tiles, so that they find each other's operands in the L2 cache.
const unsigned BAND = 8;

// For an operand, `outer` steps along the result's rows or columns, and `inner` along the depth.
struct Matrix {
    Index address, batch, outer, inner;
    unsigned precision, unused;
};

struct ProductArguments {
    Matrix left, right, result;
    Index batches, rows, columns, depth;
    // A deep product of few tiles is cut into slices of this depth, whose results lie `slice_stride` apart.
    Index slice_depth, slice_stride;
    Index figures;
};

struct Work {
    // Each at the tile's first value.
    Index left, right, result;
    // What there is of the tile.
    int rows, columns;
    Index depth;
};

INLINE Work work_of_block(const ProductArguments &job, unsigned tile_columns) {
    // The host keeps the number of blocks under 2^31.
    const unsigned down = (job.rows + TILE_ROWS - 1) / TILE_ROWS;
    const unsigned across = (job.columns + tile_columns - 1) / tile_columns;
    const unsigned tile = blockIdx.x % (down * across), matrix = blockIdx.x / (down * across);
    const unsigned top = tile / across / BAND * BAND, height = down - top < BAND ? down - top : BAND;
    const unsigned in_band = tile - top * across;
    const Index row = Index(top + in_band % height) * TILE_ROWS, column = Index(in_band / height) * tile_columns;
    const Index batch = matrix % unsigned(job.batches), slice = matrix / unsigned(job.batches);
    const Index first = slice * job.slice_depth;
    const Matrix &left = job.left, &right = job.right, &result = job.result;
    return Work{
        left.address + batch * left.batch + row * left.outer + first * left.inner,
        right.address + batch * right.batch + column * right.outer + first * right.inner,
        result.address + slice * job.slice_stride + batch * result.batch + row * result.outer + column * result.inner,
        before(job.rows, row, TILE_ROWS),
        before(job.columns, column, tile_columns),
        job.depth - first < job.slice_depth ? job.depth - first : job.slice_depth,
    };
}

// Stores the columns `lane() + i * WARP` of one row of the tile.
template <int N>
INLINE void store_row(const Floats<N> &sums, int row, const Work &work, const Matrix &result, Measure &measure) {
    const int count = row < work.rows ? of_this_lane<N>(work.columns) : 0;
    const Bits<N> stored = sums.narrowed(result.precision);
    measure.see(sums, stored, count, result.precision);
    const Index first = work.result + row * result.outer + lane() * result.inner;
    store(stored, first, WARP * result.inner, count, result.precision);
}
