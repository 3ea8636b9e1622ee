// Runs a formula in one pass. A warp takes a span of a row at a time, and its lanes take neighbouring values, so that
// loads coalesce at any alignment.
#pragma once

#include "values.cuh"

const int LANES = 4;
const unsigned MAP_THREADS = 128, MOST_OPERANDS = 6, MOST_KEPT = 3, MOST_CONSTANTS = 64;

struct View {
    Index address, strides[4];
    unsigned precision, unused;
};

struct MapArguments {
    // A result whose address is 0 is not stored.
    View operands[MOST_OPERANDS], results[MOST_KEPT];
    Index sizes[4], span;
    // Where the first result's measure goes, and each warp's totals.
    Index figures, partials;
    unsigned constants[MOST_CONSTANTS];
};

// As in ../../formula/mod.rs.
enum Fate { EACH, ROW_SUM, ROW_MAX, TOTAL };

typedef Floats<LANES> Lanes;

// The operations of `Real`. The intrinsics never become a fused multiply-add, so each rounds as on the CPU.
#define EACH_LANE(value)                                         \
    Lanes result;                                                \
    UNROLL for (int i = 0; i < LANES; i++) result.of[i] = value; \
    return result

INLINE Lanes constant(unsigned bits) { EACH_LANE(__uint_as_float(bits)); }
INLINE Lanes add(Lanes a, Lanes b) { EACH_LANE(__fadd_rn(a.of[i], b.of[i])); }
INLINE Lanes subtract(Lanes a, Lanes b) { EACH_LANE(__fsub_rn(a.of[i], b.of[i])); }
INLINE Lanes multiply(Lanes a, Lanes b) { EACH_LANE(__fmul_rn(a.of[i], b.of[i])); }
INLINE Lanes divide(Lanes a, Lanes b) { EACH_LANE(__fdiv_rn(a.of[i], b.of[i])); }
INLINE Lanes magnitude(Lanes x) { EACH_LANE(fabsf(x.of[i])); }
INLINE Lanes root(Lanes x) { EACH_LANE(__fsqrt_rn(x.of[i])); }
INLINE Lanes equals(Lanes a, Lanes b) { EACH_LANE(a.of[i] == b.of[i] ? 1.0f : 0.0f); }
INLINE Lanes exceeds(Lanes a, Lanes b) { EACH_LANE(a.of[i] > b.of[i] ? 1.0f : 0.0f); }
INLINE Lanes pick(Lanes flag, Lanes yes, Lanes no) { EACH_LANE(flag.of[i] != 0 ? yes.of[i] : no.of[i]); }

INLINE Lanes rounded(Lanes x, unsigned precision) {
    if (precision == F16) {
        UNROLL for (int i = 0; i < LANES; i++) x.of[i] = from_f16(to_f16(x.of[i]));
    } else if (precision == BF16) {
        UNROLL for (int i = 0; i < LANES; i++) x.of[i] = from_bf16(to_bf16(x.of[i]));
    }
    return x;
}

// `exp` of ../../cpu/lanes.rs, step for step, so that the two back ends agree to the bit.
INLINE float exponential(float x) {
    const float SHIFTER = 12582912.0f;
    const bool vanishes = x < -104.0f;
    x = vanishes ? 0.0f : x > 89.0f ? 89.0f : x;
    const float shifted = __fadd_rn(__fmul_rn(x, 1.44269504f), SHIFTER), n = __fsub_rn(shifted, SHIFTER);
    const float r = __fsub_rn(__fsub_rn(x, __fmul_rn(n, 355.0f / 512.0f)), __fmul_rn(n, -2.1219444e-4f));
    const float terms[] = {1.0f / 720.0f, 1.0f / 120.0f, 1.0f / 24.0f, 1.0f / 6.0f, 0.5f};
    float tail = 1.0f / 5040.0f;
    UNROLL for (int i = 0; i < 5; i++) tail = __fadd_rn(terms[i], __fmul_rn(r, tail));
    const float series = __fadd_rn(1.0f, __fadd_rn(r, __fmul_rn(__fmul_rn(r, r), tail)));
    const unsigned power = __float_as_uint(shifted) - __float_as_uint(SHIFTER), half = unsigned(int(power) >> 1);
    const float first = __uint_as_float((half + 127) << 23), second = __uint_as_float((power - half + 127) << 23);
    return vanishes ? 0.0f : __fmul_rn(__fmul_rn(series, first), second);
}
INLINE Lanes exponential(Lanes x) { EACH_LANE(exponential(x.of[i])); }

// A maximum drops NaN.
template <class T> INLINE T fold(Fate fate, T so_far, T value) {
    return fate == ROW_MAX ? (value > so_far ? value : so_far) : so_far + value;
}

template <class T> INLINE T over_warp(Fate fate, T value) {
    ROLLED for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = fold(fate, value, __shfl_xor_sync(EVERY_LANE, value, distance));
    }
    return value;
}

INLINE Index this_warp() { return (Index(blockIdx.x) * blockDim.x + threadIdx.x) / WARP; }
INLINE Index all_warps() { return Index(gridDim.x) * blockDim.x / WARP; }

INLINE Index row_of(const View &view, const Index (&place)[3]) {
    return view.address + place[0] * view.strides[0] + place[1] * view.strides[1] + place[2] * view.strides[2];
}

// A formula has OPERANDS, RESULTS, of which the first KEPT are tensors and the rest totals, `fate` and `apply`.
template <class Formula> INLINE void map(const MapArguments &job) {
    const int OPERANDS = Formula::OPERANDS, RESULTS = Formula::RESULTS, KEPT = Formula::KEPT;
    const Index warp = this_warp(), warps = all_warps();
    const Index width = job.sizes[3], spans = (width + job.span - 1) / job.span;
    const Index items = job.sizes[0] * job.sizes[1] * job.sizes[2] * spans;
    Measure measure;
    double totals[RESULTS] = {};

    ROLLED for (Index item = warp; item < items; item += warps) {
        const Index row = item / spans, outer = row / job.sizes[2], outermost = outer / job.sizes[1];
        const Index place[3] = {outermost, outer - outermost * job.sizes[1], row - outer * job.sizes[2]};
        const Index first = (item - row * spans) * job.span, end = first + job.span < width ? first + job.span : width;
        Index from[OPERANDS], to[RESULTS];
        float folded[RESULTS];
        UNROLL for (int at = 0; at < OPERANDS; at++) from[at] = row_of(job.operands[at], place);
        UNROLL for (int at = 0; at < RESULTS; at++) {
            to[at] = at < KEPT ? row_of(job.results[at < KEPT ? at : 0], place) : 0;
            folded[at] = Formula::fate(at) == ROW_MAX ? -__uint_as_float(0x7f800000u) : 0.0f;
        }

        ROLLED for (Index start = first; start < end; start += LANES * WARP) {
            const int count = of_this_lane<LANES>(before(end, start, LANES * WARP));
            const Index column = start + lane();
            Bits<LANES> bits[OPERANDS];
            Lanes operands[OPERANDS], results[RESULTS];
            UNROLL for (int at = 0; at < OPERANDS; at++) {
                const View &view = job.operands[at];
                bits[at].load(from[at] + column * view.strides[3], WARP * view.strides[3], count, view.precision);
            }
            UNROLL for (int at = 0; at < OPERANDS; at++) operands[at].widen(bits[at], job.operands[at].precision);
            Formula::apply(operands, job.constants, results);
            UNROLL for (int at = 0; at < RESULTS; at++) {
                if (Formula::fate(at) == EACH) {
                    const View &view = job.results[at < KEPT ? at : 0];
                    const Bits<LANES> stored = results[at].narrowed(view.precision);
                    if (at == 0) measure.see(results[at], stored, count, view.precision);
                    const Index step = view.strides[3];
                    store(stored, to[at] + column * step, WARP * step, view.address ? count : 0, view.precision);
                } else {
                    UNROLL for (int i = 0; i < LANES; i++) {
                        if (i < count) folded[at] = fold(Formula::fate(at), folded[at], results[at].of[i]);
                    }
                }
            }
        }

        UNROLL for (int at = 0; at < RESULTS; at++) {
            if (Formula::fate(at) == TOTAL) {
                totals[at] += folded[at];
            } else if (Formula::fate(at) != EACH) {
                const float whole = over_warp(Formula::fate(at), folded[at]);
                if (lane() == 0) in_memory<float>(to[at]) = whole;
            }
        }
    }

    if (Formula::fate(0) == EACH) measure.publish(job.figures);
    UNROLL for (int at = KEPT; at < RESULTS; at++) {
        const double whole = over_warp(TOTAL, totals[at]);
        if (lane() == 0) in_memory<double>(job.partials + ((at - KEPT) * warps + warp) * sizeof(double)) = whole;
    }
}

#define FORMULA_KERNEL(name, Formula) \
    KERNEL(name, MapArguments, MAP_THREADS) { map<Formula>(job); }
