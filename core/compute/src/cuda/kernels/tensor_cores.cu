// Products of half-precision operands on tensor cores, summed in float32. It needs compute capability 8.0.
//
// Each operand's values are neighbours either along the depth or across it, and its lines start on 16 bytes.

#include <cuda_bf16.h>
#include <mma.h>

#include "product.cuh"

using namespace nvcuda;

template <class Fragment, class Half> INLINE void load_shared(Fragment &fragment, const Half *from, unsigned pitch) {
    wmma::load_matrix_sync(fragment, from, pitch);
}

// The stand-in driver has copies of its own, and no use for the rest.
#ifndef STAND_IN
// For bfloat16, nvcc 12.0 does not see that the memory is shared, and takes four loads where one ldmatrix will do.
#define LOAD_SHARED(Side, Layout, spelling)                                                                     \
    INLINE void load_shared(wmma::fragment<wmma::Side, 16, 16, 16, __nv_bfloat16, wmma::Layout> &fragment,      \
                            const __nv_bfloat16 *from, unsigned pitch) {                                        \
        unsigned *const words = reinterpret_cast<unsigned *>(&fragment);                                        \
        asm volatile("wmma.load." spelling ".m16n16k16.shared.bf16 {%0, %1, %2, %3}, [%4], %5;"                 \
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])                           \
                     : "r"(unsigned(__cvta_generic_to_shared(from))), "r"(pitch)                                \
                     : "memory");                                                                               \
    }
LOAD_SHARED(matrix_a, row_major, "a.sync.aligned.row")
LOAD_SHARED(matrix_a, col_major, "a.sync.aligned.col")
LOAD_SHARED(matrix_b, row_major, "b.sync.aligned.row")
LOAD_SHARED(matrix_b, col_major, "b.sync.aligned.col")

// Copies `bytes` of 16 in the background, and fills the rest with zeros.
INLINE void copy_later(void *to, Index from, int bytes) {
    const unsigned shared = unsigned(__cvta_generic_to_shared(to));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(from), "r"(bytes) : "memory");
}
INLINE void end_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT> INLINE void wait_for_groups() { asm volatile("cp.async.wait_group %0;" ::"n"(LEFT) : "memory"); }
#endif

// As many bytes as SHARED_BYTES in ../product.rs.
extern __shared__ __align__(128) char shared_memory[];

namespace tensor_cores {

// Four warps each take a quarter of the tile, as 4 x 4 fragments.
const int THREADS = 128, SIDE = TILE_ROWS, DEPTH = 32, STAGES = 4, FRAGMENT = 16, FRAGMENTS = 4;
// In values. Lines are padded by 16 bytes, so that the eight of one load fall in different banks.
const int CHUNK = 8, OPERAND = SIDE * (DEPTH + CHUNK), RESULT_PITCH = SIDE + 4;

// How an operand's tile lies, in device and in shared memory alike.
template <bool ALONG_DEPTH> struct Lines {
    static const int LENGTH = ALONG_DEPTH ? DEPTH : SIDE, COUNT = ALONG_DEPTH ? SIDE : DEPTH, PITCH = LENGTH + CHUNK;

    static INLINE int place(int side, int deep) { return ALONG_DEPTH ? side * PITCH + deep : deep * PITCH + side; }

    // What lies beyond `sides` and `depth` is 0, and is not read.
    template <class Half>
    static INLINE void fetch(Half *tile, const Matrix &matrix, Index first, int sides, int depth) {
        const int APART = THREADS / (LENGTH / CHUNK);
        const int line = threadIdx.x / (LENGTH / CHUNK), along = threadIdx.x % (LENGTH / CHUNK) * CHUNK;
        const int lines = ALONG_DEPTH ? sides : depth, left = (ALONG_DEPTH ? depth : sides) - along;
        const int bytes = 2 * (left < 0 ? 0 : left < CHUNK ? left : CHUNK);
        const Index stride = ALONG_DEPTH ? matrix.outer : matrix.inner, from = first + line * stride + 2 * along;
        UNROLL for (int more = 0; more < COUNT; more += APART) {
            const bool is_there = line + more < lines && bytes > 0;
            Half *const to = tile + (line + more) * PITCH + along;
            copy_later(to, is_there ? from + more * stride : first, is_there ? bytes : 0);
        }
    }
};

template <bool IS_ROW_MAJOR> struct Order { typedef wmma::row_major Is; };
template <> struct Order<false> { typedef wmma::col_major Is; };
template <class Side, class Half, bool IS_ROW_MAJOR>
using Operand = wmma::fragment<Side, FRAGMENT, FRAGMENT, FRAGMENT, Half, typename Order<IS_ROW_MAJOR>::Is>;

template <class Half, bool LEFT_ALONG_DEPTH, bool RIGHT_ALONG_DEPTH> INLINE void multiply(const ProductArguments &job) {
    typedef Lines<LEFT_ALONG_DEPTH> Left;
    typedef Lines<RIGHT_ALONG_DEPTH> Right;
    const Work work = work_of_block(job, SIDE);
    const int warp = threadIdx.x / WARP, top = warp / 2 * (SIDE / 2), edge = warp % 2 * (SIDE / 2);
    Half *const stages = reinterpret_cast<Half *>(shared_memory);
    wmma::fragment<wmma::accumulator, FRAGMENT, FRAGMENT, FRAGMENT, float> sums[FRAGMENTS][FRAGMENTS];
    UNROLL for (int i = 0; i < FRAGMENTS; i++) {
        UNROLL for (int j = 0; j < FRAGMENTS; j++) wmma::fill_fragment(sums[i][j], 0.0f);
    }

    // Each turn fetches one step of the depth, and multiplies the step that was fetched STAGES - 1 turns before.
    const Index steps = (work.depth + DEPTH - 1) / DEPTH;
    ROLLED for (Index turn = 0; turn < steps + STAGES - 1; turn++) {
        // After this, the step to multiply has arrived, and no warp still reads the stage that is filled next.
        wait_for_groups<STAGES - 2>();
        __syncthreads();
        if (turn < steps) {
            Half *const stage = stages + turn % STAGES * 2 * OPERAND;
            const int depth = before(work.depth, turn * DEPTH, DEPTH);
            Left::fetch(stage, job.left, work.left + turn * DEPTH * job.left.inner, work.rows, depth);
            Right::fetch(stage + OPERAND, job.right, work.right + turn * DEPTH * job.right.inner, work.columns, depth);
        }
        end_group();
        if (turn < STAGES - 1 || top >= work.rows || edge >= work.columns) continue;

        const Half *const stage = stages + (turn + 1) % STAGES * 2 * OPERAND;
        UNROLL for (int deep = 0; deep < DEPTH; deep += FRAGMENT) {
            Operand<wmma::matrix_a, Half, LEFT_ALONG_DEPTH> left[FRAGMENTS];
            Operand<wmma::matrix_b, Half, !RIGHT_ALONG_DEPTH> right[FRAGMENTS];
            UNROLL for (int i = 0; i < FRAGMENTS; i++) {
                load_shared(left[i], stage + Left::place(top + i * FRAGMENT, deep), Left::PITCH);
                load_shared(right[i], stage + OPERAND + Right::place(edge + i * FRAGMENT, deep), Right::PITCH);
            }
            UNROLL for (int i = 0; i < FRAGMENTS; i++) {
                UNROLL for (int j = 0; j < FRAGMENTS; j++) wmma::mma_sync(sums[i][j], left[i], right[j], sums[i][j]);
            }
        }
    }

    // Which lane holds which sum is not specified, so they pass through shared memory, which the stages no longer need.
    __syncthreads();
    float *const tile = reinterpret_cast<float *>(shared_memory);
    UNROLL for (int i = 0; i < FRAGMENTS; i++) {
        UNROLL for (int j = 0; j < FRAGMENTS; j++) {
            float *const corner = tile + (top + i * FRAGMENT) * RESULT_PITCH + edge + j * FRAGMENT;
            wmma::store_matrix_sync(corner, sums[i][j], RESULT_PITCH, wmma::mem_row_major);
        }
    }
    __syncthreads();
    Measure measure;
    ROLLED for (int row = warp; row < work.rows; row += THREADS / WARP) {
        Floats<SIDE / WARP> values;
        UNROLL for (unsigned i = 0; i < SIDE / WARP; i++) values.of[i] = tile[row * RESULT_PITCH + lane() + i * WARP];
        store_row(values, row, work, job.result, measure);
    }
    measure.publish(job.figures);
}

}  // namespace tensor_cores

// The letters are BLAS's, for row-major matrices: `t` is an operand that is stored transposed.
#define PRODUCT(name, Half, left, right) \
    KERNEL(name, ProductArguments, tensor_cores::THREADS, 2) { tensor_cores::multiply<Half, left, right>(job); }

PRODUCT(product_float16_nn, __half, true, false)
PRODUCT(product_float16_nt, __half, true, true)
PRODUCT(product_float16_tn, __half, false, false)
PRODUCT(product_float16_tt, __half, false, true)
PRODUCT(product_bfloat16_nn, __nv_bfloat16, true, false)
PRODUCT(product_bfloat16_nt, __nv_bfloat16, true, true)
PRODUCT(product_bfloat16_tn, __nv_bfloat16, false, false)
PRODUCT(product_bfloat16_tt, __nv_bfloat16, false, true)
