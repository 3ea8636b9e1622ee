//! Extremes and zeros of 16-bit floats from their bits, in lanes half as wide as float32's.

use super::Lanes;

const SIGN: u16 = 0x8000;

/// Within one sign, magnitudes order as their bits do. Unsigned, the negatives come last; signed, they come first.
#[derive(Clone, Copy)]
pub(super) struct Bounds<L> {
    unsigned: [L; 2],
    signed: [L; 2],
}

/// Each method needs `L`'s instruction set.
impl<L: Lanes> Bounds<L> {
    #[inline(always)]
    pub unsafe fn of(words: L) -> Self {
        Self { unsigned: [words; 2], signed: [words; 2] }
    }

    #[inline(always)]
    pub unsafe fn widen(&mut self, words: L) {
        (self.unsigned, self.signed) = (words.widen_unsigned(self.unsigned), words.widen_signed(self.signed));
    }

    /// The bits of the least and the greatest of the finite `elements` that it has seen, and how many are zero.
    #[inline(always)]
    pub unsafe fn finish(&self, elements: &[u8]) -> (u16, u16, u16) {
        let words = |lanes: &L| std::slice::from_raw_parts(std::ptr::from_ref(lanes).cast::<u16>(), 2 * L::COUNT);
        let first_unsigned = words(&self.unsigned[0]).iter().fold(u16::MAX, |least, &word| least.min(word));
        let last_unsigned = words(&self.unsigned[1]).iter().fold(0, |most, &word| word.max(most));
        let first_signed = words(&self.signed[0]).iter().fold(i16::MAX, |least, &word| least.min(word as i16));
        let last_signed = words(&self.signed[1]).iter().fold(i16::MIN, |most, &word| most.max(word as i16));
        let has_zero = first_unsigned == 0 || first_signed as u16 == SIGN;
        let is_zero = |&bytes: &[u8; 2]| u16::from(u16::from_le_bytes(bytes) & !SIGN == 0);
        (
            if last_unsigned >= SIGN { last_unsigned } else { first_unsigned },
            if last_signed >= 0 { last_signed as u16 } else { first_signed as u16 },
            if has_zero { elements.as_chunks().0.iter().map(is_zero).sum() } else { 0 },
        )
    }
}
