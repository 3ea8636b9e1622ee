// What every kernel of the back end shares: values in their three precisions, and the measure of what is stored.
// The structs are mirrored in ../arguments.rs.
#pragma once

#include <cuda_fp16.h>

// The stand-in driver defines these two itself, to register kernels and to check each address.
#ifndef STAND_IN
#define KERNEL(name, Arguments, ...) \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const Arguments job)
template <class T> __device__ __forceinline__ T &in_memory(unsigned long long address) {
    return *static_cast<T *>(__cvta_global_to_generic(address));
}
#endif

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// Every address, stride and place in a tensor. Strides are in bytes.
typedef unsigned long long Index;

enum Precision { F16, BF16, F32 };

const unsigned WARP = 32, EVERY_LANE = 0xffffffffu;
const unsigned MOST_TOTALS = 7;

struct Figures {
    Index lost, non_zero;
    unsigned peak, unused;
    double totals[MOST_TOTALS];
};

INLINE unsigned lane() { return threadIdx.x % WARP; }

// How many of `most` places from `first` on lie before `end`.
INLINE int before(Index end, Index first, int most) {
    return first >= end ? 0 : end - first < Index(most) ? int(end - first) : most;
}

INLINE unsigned to_f16(float value) { return __half_as_ushort(__float2half_rn(value)); }
INLINE float from_f16(unsigned bits) { return __half2float(__ushort_as_half(bits)); }
INLINE float from_bf16(unsigned bits) { return __uint_as_float(bits << 16); }
INLINE unsigned to_bf16(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

// One thread's values, which lie `step` bytes apart. Loading is apart from widening, so that a thread can have many
// loads under way before it waits for the first.
template <int N> struct Bits {
    unsigned of[N];

    // Those after the first `count` are 0.
    INLINE void load(Index address, Index step, int count, unsigned precision) {
        if (precision == F32) {
            UNROLL for (int i = 0; i < N; i++) of[i] = i < count ? in_memory<unsigned>(address + i * step) : 0;
        } else {
            UNROLL for (int i = 0; i < N; i++) of[i] = i < count ? in_memory<unsigned short>(address + i * step) : 0;
        }
    }
};

template <int N> struct Floats {
    float of[N];

    INLINE void widen(const Bits<N> &bits, unsigned precision) {
        if (precision == F16) {
            UNROLL for (int i = 0; i < N; i++) of[i] = from_f16(bits.of[i]);
        } else {
            const unsigned shift = precision == BF16 ? 16 : 0;
            UNROLL for (int i = 0; i < N; i++) of[i] = __uint_as_float(bits.of[i] << shift);
        }
    }

    INLINE Bits<N> narrowed(unsigned precision) const {
        Bits<N> bits;
        if (precision == F16) {
            UNROLL for (int i = 0; i < N; i++) bits.of[i] = to_f16(of[i]);
        } else if (precision == BF16) {
            UNROLL for (int i = 0; i < N; i++) bits.of[i] = to_bf16(of[i]);
        } else {
            UNROLL for (int i = 0; i < N; i++) bits.of[i] = __float_as_uint(of[i]);
        }
        return bits;
    }
};

template <int N> INLINE void store(const Bits<N> &bits, Index address, Index step, int count, unsigned precision) {
    if (precision == F32) {
        UNROLL for (int i = 0; i < N; i++) if (i < count) in_memory<unsigned>(address + i * step) = bits.of[i];
    } else {
        UNROLL for (int i = 0; i < N; i++) if (i < count) in_memory<unsigned short>(address + i * step) = bits.of[i];
    }
}

// How many of the N columns `lane() + i * WARP` lie among the first `width`.
template <int N> INLINE int of_this_lane(int width) { return (width + int(WARP) - 1 - int(lane())) / int(WARP); }

// The greatest magnitude before rounding, and how many values rounding turned to 0 among those that were not. All are
// integers, so the order of the atomics does not matter.
struct Measure {
    // As integers, magnitudes keep their order, and NaN is above infinity.
    unsigned peak = 0, lost = 0, non_zero = 0;

    template <int N> INLINE void see(const Floats<N> &values, const Bits<N> &stored, int count, unsigned precision) {
        UNROLL for (int i = 0; i < N; i++) {
            const unsigned size = i < count ? __float_as_uint(values.of[i]) & 0x7fffffffu : 0;
            peak = size > peak ? size : peak;
            if (precision != F32 && size != 0) non_zero++, lost += (stored.of[i] & 0x7fffu) == 0;
        }
    }

    // The whole warp calls it. `figures` is 0 when nobody asked.
    INLINE void publish(Index figures) {
        if (figures == 0) return;
        ROLLED for (int distance = WARP / 2; distance > 0; distance /= 2) {
            const unsigned other = __shfl_xor_sync(EVERY_LANE, peak, distance);
            peak = other > peak ? other : peak;
            lost += __shfl_xor_sync(EVERY_LANE, lost, distance);
            non_zero += __shfl_xor_sync(EVERY_LANE, non_zero, distance);
        }
        if (lane() != 0) return;
        Figures &all = in_memory<Figures>(figures);
        atomicMax(&all.peak, peak);
        if (lost != 0) atomicAdd(&all.lost, Index(lost));
        if (non_zero != 0) atomicAdd(&all.non_zero, Index(non_zero));
    }
};
