// What the kernels use of the toolkit's header.
#pragma once

#include <cmath>

struct __half {
    unsigned short bits;
};

inline __half __ushort_as_half(unsigned short bits) { return {bits}; }

inline float __half2float(__half half) {
    const int exponent = half.bits >> 10 & 31, fraction = half.bits & 1023;
    const float size = exponent == 31  ? (fraction ? NAN : INFINITY)
                       : exponent == 0 ? float(fraction) * 0x1p-24f
                                       : float(fraction + 1024) * float(1 << exponent) * 0x1p-25f;
    return half.bits >> 15 ? -size : size;
}

inline unsigned short __half_as_ushort(__half half) { return half.bits; }

inline __half __float2half_rn(float value) {
    const unsigned short sign = std::signbit(value) << 15;
    const float size = std::fabs(value);
    if (!(size < 65520)) return {static_cast<unsigned short>(std::isnan(value) ? 0x7fff : sign | 0x7c00)};
    // In units of the last place, the nearest whole number runs on into the next exponent by itself.
    const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
    return {static_cast<unsigned short>(sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent))))};
}
