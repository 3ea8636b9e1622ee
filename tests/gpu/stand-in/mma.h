// The warp matrix functions, as the CUDA programming guide specifies them. Which lane holds which value is left
// open there, so here one lane holds them all.
#pragma once

#include <type_traits>

#include "cuda_bf16.h"
#include "cuda_fp16.h"
#include "device.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int M, int N, int K, class T, class Layout = void> struct fragment {
    static_assert(M == 16 && N == 16 && K == 16);
    float at[16][16];
};

// Not the first, which would hide a missing barrier by running before the others.
inline bool holds_fragments() { return threadIdx.x % 32 == 13; }
inline float widened(__half value) { return __half2float(value); }
inline float widened(__nv_bfloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }

template <class T> void require_matrix(const T *first, unsigned pitch) {
    if (reinterpret_cast<uintptr_t>(first) % 32 || pitch * sizeof(T) % 16) stand_in::misuse("a fragment is misaligned");
    stand_in::require_shared(first, (15 * pitch + 16) * sizeof(T));
}

template <class Sums> void fill_fragment(Sums &sums, float value) {
    if (holds_fragments()) std::fill_n(sums.at[0], 256, value);
}

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout> &to, const T *from, unsigned pitch) {
    if (!holds_fragments()) return;
    require_matrix(from, pitch);
    for (int row = 0; row < 16; row++) {
        for (int column = 0; column < 16; column++) {
            to.at[row][column] = widened(from[std::is_same_v<Layout, row_major> ? row * pitch + column : column * pitch + row]);
        }
    }
}

template <class Sums, class T, class LayoutA, class LayoutB>
void mma_sync(Sums &to, const fragment<matrix_a, 16, 16, 16, T, LayoutA> &a, const fragment<matrix_b, 16, 16, 16, T, LayoutB> &b,
              const Sums &from) {
    if (!holds_fragments()) return;
    for (int row = 0; row < 16; row++) {
        float sums[16];
        std::copy_n(from.at[row], 16, sums);
        for (int deep = 0; deep < 16; deep++) {
            for (int column = 0; column < 16; column++) sums[column] += a.at[row][deep] * b.at[deep][column];
        }
        std::copy_n(sums, 16, to.at[row]);
    }
}

template <class Sums> void store_matrix_sync(float *to, const Sums &sums, unsigned pitch, layout_t) {
    if (!holds_fragments()) return;
    require_matrix(to, pitch);
    for (int row = 0; row < 16; row++) std::copy_n(sums.at[row], 16, to + row * pitch);
}

}  // namespace nvcuda::wmma
