//! Spellings, 32 bytes at a time. Each function takes all after the first byte, as far as whole vectors go.

use std::arch::x86_64::{__m128i, __m256i};

use pulp::cast;
use pulp::x86::V3;

/// For each set of eight bytes to keep, the shuffle that brings them to the front.
const PACKING: [u64; 256] = {
    let (mut table, mut kept) = ([0; 256], 1usize);
    while kept < 256 {
        table[kept] = table[kept & (kept - 1)] << 8 | kept.trailing_zeros() as u64;
        kept += 1;
    }
    table
};

/// Gives how many bytes it took, and how many it made of them.
pub fn decode(simd: V3, spelled: &[u8], decoded: &mut [u8]) -> (usize, usize) {
    let V3 { avx, avx2, .. } = simd;
    let (befores, bytes) = (spelled.as_chunks::<32>().0, spelled[1..].as_chunks::<32>().0);
    simd.vectorize(
        #[inline(always)]
        || {
            let mut count = 0;
            for (&before, &byte) in befores.iter().zip(bytes) {
                let (before, byte): (__m256i, __m256i) = (cast(before), cast(byte));
                let carried =
                    avx2._mm256_and_si256(avx2._mm256_slli_epi16::<6>(before), avx2._mm256_srli_epi16::<1>(byte));
                let values = avx2._mm256_or_si256(byte, avx2._mm256_and_si256(carried, avx._mm256_set1_epi8(0x40)));
                let ends = !avx2._mm256_movemask_epi8(avx2._mm256_and_si256(byte, avx2._mm256_add_epi8(byte, byte)));
                let [low, high]: [__m128i; 2] = cast(values);
                let eights = [low, simd.sse2._mm_srli_si128::<8>(low), high, simd.sse2._mm_srli_si128::<8>(high)];
                let (out, mut at) = (&mut decoded[count..][..32], 0);
                for (eight, kept) in eights.into_iter().zip(ends.to_le_bytes()) {
                    let shuffle = cast([PACKING[usize::from(kept)], 0]);
                    let [packed, _]: [u64; 2] = cast(simd.ssse3._mm_shuffle_epi8(eight, shuffle));
                    out[at..][..8].copy_from_slice(&packed.to_le_bytes());
                    at += kept.count_ones() as usize;
                }
                count += at;
            }
            (32 * bytes.len(), count)
        },
    )
}

/// Gives how many bytes it took, how many characters end in them, and whether they are all right.
pub fn count(simd: V3, spelled: &[u8]) -> (usize, u64, bool) {
    let V3 { avx, avx2, .. } = simd;
    let (befores, bytes) = (spelled.as_chunks::<32>().0, spelled[1..].as_chunks::<32>().0);
    simd.vectorize(
        #[inline(always)]
        || {
            let (mut leads, mut wrong, most) = (0u64, avx._mm256_setzero_si256(), avx._mm256_set1_epi8(0x44));
            // Each test has its answer in the top bit of each byte. Past 0xc3, that is set even with 0x44 taken off.
            for (&before, &byte) in befores.iter().zip(bytes) {
                let (before, byte): (__m256i, __m256i) = (cast(before), cast(byte));
                let doubled = avx2._mm256_add_epi8(byte, byte);
                let follows_lead = avx2._mm256_and_si256(before, avx2._mm256_add_epi8(before, before));
                let is_misplaced = avx2._mm256_xor_si256(follows_lead, avx2._mm256_andnot_si256(doubled, byte));
                wrong =
                    avx2._mm256_or_si256(wrong, avx2._mm256_or_si256(is_misplaced, avx2._mm256_subs_epu8(byte, most)));
                leads = leads
                    .wrapping_add(avx2._mm256_movemask_epi8(avx2._mm256_and_si256(byte, doubled)).count_ones().into());
            }
            (32 * bytes.len(), 32 * bytes.len() as u64 - leads, avx2._mm256_movemask_epi8(wrong) == 0)
        },
    )
}
