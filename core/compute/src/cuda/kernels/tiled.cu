// Products in true float32, of operands in any precision and with any strides.

#include "product.cuh"

namespace tiled {

const int THREADS = 256, DEPTH = 16;
// A warp takes this many of the tile's rows, and a lane every 32nd column of them.
const int OWN_ROWS = TILE_ROWS / (THREADS / WARP);
// Keeps rows aligned for 16-byte reads, and spreads a column over the banks.
const int PADDING = 4;

// Brings DEPTH steps of an operand's SIDE rows or columns to shared memory, by way of registers.
template <int SIDE> struct Fetcher {
    static const int N = SIDE * DEPTH / THREADS;
    bool is_along_depth;
    int side, deep, of_side;
    Index address, step;
    Bits<N> bits;

    // Neighbouring threads take neighbouring values, whichever way the operand lies.
    INLINE Fetcher(const Matrix &matrix, Index first, int sides) : is_along_depth(matrix.inner < matrix.outer) {
        side = is_along_depth ? threadIdx.x / DEPTH : threadIdx.x % SIDE;
        deep = is_along_depth ? threadIdx.x % DEPTH : threadIdx.x / SIDE;
        address = first + side * matrix.outer + deep * matrix.inner;
        step = is_along_depth ? THREADS / DEPTH * matrix.outer : THREADS / SIDE * matrix.inner;
        of_side = side >= sides ? 0 : is_along_depth ? (sides - side + THREADS / DEPTH - 1) / (THREADS / DEPTH) : N;
    }

    // What lies beyond the operand is 0.
    INLINE void load(const Matrix &matrix, int depth) {
        const int APART = THREADS / SIDE;
        const int of_depth = deep >= depth ? 0 : is_along_depth ? N : (depth - deep + APART - 1) / APART;
        bits.load(address, step, of_depth < of_side ? of_depth : of_side, matrix.precision);
        address += DEPTH * matrix.inner;
    }

    INLINE void share(const Matrix &matrix, float *tile) const {
        Floats<N> values;
        values.widen(bits, matrix.precision);
        const int apart = is_along_depth ? THREADS / DEPTH : THREADS / SIDE * (SIDE + PADDING);
        UNROLL for (int i = 0; i < N; i++) tile[deep * (SIDE + PADDING) + side + i * apart] = values.of[i];
    }
};

template <int N> INLINE void multiply(const ProductArguments &job) {
    const int COLUMNS = N * WARP;
    // Two of each, so that one is filled while the other is read.
    __shared__ float4 lefts[2][DEPTH * (TILE_ROWS + PADDING) / 4];
    __shared__ float rights[2][DEPTH * (COLUMNS + PADDING)];
    const Work work = work_of_block(job, COLUMNS);
    const int top = threadIdx.x / WARP * OWN_ROWS;
    Fetcher<TILE_ROWS> left(job.left, work.left, work.rows);
    Fetcher<COLUMNS> right(job.right, work.right, work.columns);
    Floats<N> sums[OWN_ROWS] = {};

    left.load(job.left, before(work.depth, 0, DEPTH)), right.load(job.right, before(work.depth, 0, DEPTH));
    int turn = 0;
    ROLLED for (Index done = 0; done < work.depth; done += DEPTH, turn ^= 1) {
        left.share(job.left, reinterpret_cast<float *>(lefts[turn])), right.share(job.right, rights[turn]);
        __syncthreads();
        const int next = before(work.depth, done + DEPTH, DEPTH);
        left.load(job.left, next), right.load(job.right, next);
        if (top >= work.rows) continue;
        // Unrolled, it would take more than the 128 registers that let two blocks share a multiprocessor.
        ROLLED for (int deep = 0; deep < DEPTH; deep++) {
            float across[N];
            UNROLL for (int i = 0; i < N; i++) across[i] = rights[turn][deep * (COLUMNS + PADDING) + lane() + i * WARP];
            UNROLL for (int row = 0; row < OWN_ROWS; row += 4) {
                const float4 four = lefts[turn][(deep * (TILE_ROWS + PADDING) + top + row) / 4];
                const float down[4] = {four.x, four.y, four.z, four.w};
                UNROLL for (int j = 0; j < 4; j++) {
                    Floats<N> &sum = sums[row + j];
                    UNROLL for (int i = 0; i < N; i++) sum.of[i] = fmaf(down[j], across[i], sum.of[i]);
                }
            }
        }
    }

    Measure measure;
    UNROLL for (int row = 0; row < OWN_ROWS; row++) store_row(sums[row], top + row, work, job.result, measure);
    measure.publish(job.figures);
}

}  // namespace tiled

KERNEL(product_tiled, ProductArguments, tiled::THREADS) { tiled::multiply<4>(job); }
// For results of few columns, such as a LoRA's.
KERNEL(product_narrow, ProductArguments, tiled::THREADS) { tiled::multiply<1>(job); }

struct SlicesArguments {
    // `slices` runs of `count` float32.
    Index parts, slices, count, result, figures;
    unsigned precision, unused;
};

// Adds the slices of a product in order. One thread a value.
KERNEL(add_slices, SlicesArguments, tiled::THREADS) {
    const Index at = Index(blockIdx.x) * blockDim.x + threadIdx.x;
    const int count = at < job.count;
    Floats<1> sum = {};
    for (Index slice = 0; count && slice < job.slices; slice++) {
        sum.of[0] += in_memory<float>(job.parts + (slice * job.count + at) * sizeof(float));
    }
    const Bits<1> stored = sum.narrowed(job.precision);
    Measure measure;
    measure.see(sum, stored, count, job.precision);
    store(stored, job.result + at * (job.precision == F32 ? 4 : 2), 0, count, job.precision);
    measure.publish(job.figures);
}
