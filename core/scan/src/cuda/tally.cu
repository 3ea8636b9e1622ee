// The statistics of src/tally.rs, for many tiles a launch. A tile is a run of elements of one dtype, and one warp
// takes it. Warps share nothing and use no atomics, so the same input always gives the same bits.
//
// After a change, `.ci/cuda --write` makes tally.ptx again.

#include <cuda_fp16.h>

// Both structs are mirrored in kernel.rs.
struct Tile {
    unsigned offset;  // in bytes, a multiple of the element's size
    unsigned count;
    unsigned dtype;
};

struct TileTally {
    unsigned nan, pos_inf, neg_inf, zeros;
    double min, max;  // of the finite values
    double unit;      // the sums are of the finite values divided by this
    double sum, squares;
};

namespace {

const unsigned WARP = 32, EVERY_LANE = 0xffffffffu, THREADS = 128;
// The 16-byte loads that a lane has in flight.
const unsigned UNROLL = 4;

// As audit_plugin.h numbers them. Any other dtype is one byte wide.
enum { FLOAT16 = 10, BFLOAT16 = 11, FLOAT32 = 12, FLOAT64 = 13 };

// A format decodes one element with `one`, and the elements of two 32-bit words with `two_words`.

struct Float16 {
    typedef unsigned short Stored;
    __device__ float one(Stored bits) const { return __half2float(__ushort_as_half(bits)); }
    template <class Sink> __device__ void two_words(unsigned low, unsigned high, Sink &sink) const {
        sink.add(one(low & 0xffff)), sink.add(one(low >> 16)), sink.add(one(high & 0xffff)), sink.add(one(high >> 16));
    }
};

struct BFloat16 {
    typedef unsigned short Stored;
    __device__ float one(Stored bits) const { return __uint_as_float(unsigned(bits) << 16); }
    template <class Sink> __device__ void two_words(unsigned low, unsigned high, Sink &sink) const {
        sink.add(__uint_as_float(low << 16)), sink.add(__uint_as_float(low & 0xffff0000u));
        sink.add(__uint_as_float(high << 16)), sink.add(__uint_as_float(high & 0xffff0000u));
    }
};

struct Float32 {
    typedef float Stored;
    __device__ float one(Stored value) const { return value; }
    template <class Sink> __device__ void two_words(unsigned low, unsigned high, Sink &sink) const {
        sink.add(__uint_as_float(low)), sink.add(__uint_as_float(high));
    }
};

struct Float64 {
    typedef double Stored;
    __device__ double one(Stored value) const { return value; }
    template <class Sink> __device__ void two_words(unsigned low, unsigned high, Sink &sink) const {
        sink.add(__hiloint2double(int(high), int(low)));
    }
};

// The host decodes each of the 256 values, so that the five float8 types are defined in one place.
struct Byte {
    typedef unsigned char Stored;
    const float *values;
    __device__ float one(Stored byte) const { return __ldg(values + byte); }
    template <class Sink> __device__ void two_words(unsigned low, unsigned high, Sink &sink) const {
        for (unsigned shift = 0; shift < 32; shift += 8) {
            sink.add(one(low >> shift & 0xff)), sink.add(one(high >> shift & 0xff));
        }
    }
};

__device__ float infinity() { return __uint_as_float(0x7f800000u); }

// Works in float32 and takes every value to be finite, which its own sums then confirm or refute.
struct Quick {
    static const unsigned LOADS = UNROLL;
    unsigned zeros = 0;
    float min = infinity(), max = -infinity(), recent_sum = 0, recent_squares = 0;
    double sum = 0, squares = 0;

    __device__ void add(float value) {
        zeros += value == 0;
        min = fminf(min, value), max = fmaxf(max, value);
        recent_sum += value, recent_squares = fmaf(value, value, recent_squares);
    }
    // Few values are ever summed in float32.
    __device__ void carry() {
        sum += recent_sum, squares += recent_squares;
        recent_sum = recent_squares = 0;
    }
    __device__ TileTally tally() const { return TileTally{0, 0, 0, zeros, min, max, 1, sum, squares}; }
};

// Works in float64, on any value.
template <bool SCALED> struct Exact {
    static const unsigned LOADS = 1;
    TileTally seen;

    __device__ explicit Exact(double unit) : seen{0, 0, 0, 0, infinity(), -infinity(), unit, 0, 0} {}
    __device__ void add(double value) {
        if (fabs(value) < infinity()) {
            const double scaled = SCALED ? value / seen.unit : value;
            seen.zeros += value == 0;
            seen.min = fmin(seen.min, value), seen.max = fmax(seen.max, value);
            seen.sum += scaled, seen.squares += scaled * scaled;
        } else {
            seen.nan += value != value, seen.pos_inf += value > 0, seen.neg_inf += value < 0;
        }
    }
    __device__ void carry() {}
    __device__ TileTally tally() const { return seen; }
};

// Leaves the same total in every lane, since each pair of lanes adds the same two numbers. Branches on it are
// therefore taken by the whole warp.
__device__ TileTally over_warp(TileTally own) {
#pragma unroll 1
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        own.nan += __shfl_xor_sync(EVERY_LANE, own.nan, distance);
        own.pos_inf += __shfl_xor_sync(EVERY_LANE, own.pos_inf, distance);
        own.neg_inf += __shfl_xor_sync(EVERY_LANE, own.neg_inf, distance);
        own.zeros += __shfl_xor_sync(EVERY_LANE, own.zeros, distance);
        own.min = fmin(own.min, __shfl_xor_sync(EVERY_LANE, own.min, distance));
        own.max = fmax(own.max, __shfl_xor_sync(EVERY_LANE, own.max, distance));
        own.sum += __shfl_xor_sync(EVERY_LANE, own.sum, distance);
        own.squares += __shfl_xor_sync(EVERY_LANE, own.squares, distance);
    }
    return own;
}

// `data` is aligned to 16 bytes. No byte outside the tile is read.
template <class Format, class Sink>
__device__ TileTally pass(const unsigned char *data, Tile tile, Format format, Sink sink) {
    typedef typename Format::Stored Stored;
    const unsigned lane = threadIdx.x % WARP, per_load = 16 / sizeof(Stored);
    const Stored *elements = reinterpret_cast<const Stored *>(data + tile.offset);
    const unsigned to_boundary = (0u - tile.offset) % 16 / sizeof(Stored);
    const unsigned head = to_boundary < tile.count ? to_boundary : tile.count;
    const unsigned loads = (tile.count - head) / per_load, tail = head + loads * per_load;
    const uint4 *aligned = reinterpret_cast<const uint4 *>(elements + head);

    unsigned at = lane;
#pragma unroll 1
    for (; Sink::LOADS > 1 && at + (Sink::LOADS - 1) * WARP < loads; at += Sink::LOADS * WARP) {
        uint4 loaded[Sink::LOADS];
#pragma unroll
        for (unsigned i = 0; i < Sink::LOADS; i++) loaded[i] = __ldg(aligned + at + i * WARP);
#pragma unroll
        for (unsigned i = 0; i < Sink::LOADS; i++) {
            format.two_words(loaded[i].x, loaded[i].y, sink), format.two_words(loaded[i].z, loaded[i].w, sink);
        }
        sink.carry();
    }
#pragma unroll 1
    for (; at < loads; at += WARP) {
        const uint4 loaded = __ldg(aligned + at);
        format.two_words(loaded.x, loaded.y, sink), format.two_words(loaded.z, loaded.w, sink);
    }
    // The head and the tail have at most 15 elements each, so a lane takes at most one.
    const unsigned loose = lane < head ? lane : tail + (lane - head);
    if (loose < tile.count) sink.add(format.one(elements[loose]));
    sink.carry();
    return over_warp(sink.tally());
}

// The greatest finite magnitude, or 0.
__device__ double max_abs(const TileTally &tally) { return fmax(fmax(tally.max, -tally.min), 0.0); }

// Only a tile with NaN or infinity, or whose squares leave float32's range, is read a second time.
template <class Format> __device__ TileTally narrow(const unsigned char *data, Tile tile, Format format) {
    const TileTally quick = pass(data, tile, format, Quick());
    const double extreme = max_abs(quick);
    if (quick.squares < infinity() && (extreme == 0 || (extreme >= 1e-15 && extreme < 1e15))) return quick;
    return pass(data, tile, format, Exact<false>(1));
}

__device__ TileTally wide(const unsigned char *data, Tile tile) {
    const TileTally plain = pass(data, tile, Float64(), Exact<false>(1));
    const double extreme = max_abs(plain);
    if (extreme == 0 || (extreme >= 1e-100 && extreme < 1e100)) return plain;
    return pass(data, tile, Float64(), Exact<true>(extreme));
}

}  // namespace

// `byte_values` holds 256 values for each dtype.
extern "C" __global__ void __launch_bounds__(THREADS)
    tally_tiles(const unsigned char *data, const Tile *tiles, unsigned count, const float *byte_values, TileTally *out) {
    const unsigned index = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    if (index >= count) return;
    const Tile tile = tiles[index];
    TileTally tally;
    switch (tile.dtype) {
        case FLOAT16: tally = narrow(data, tile, Float16()); break;
        case BFLOAT16: tally = narrow(data, tile, BFloat16()); break;
        case FLOAT32: tally = narrow(data, tile, Float32()); break;
        case FLOAT64: tally = wide(data, tile); break;
        default: tally = narrow(data, tile, Byte{byte_values + 256 * tile.dtype});
    }
    if (threadIdx.x % WARP == 0) out[index] = tally;
}
