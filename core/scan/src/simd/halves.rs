//! Extremes and zeros of 16-bit floats from their bits, in lanes half as wide as float32's.
//!
//! These are plain loops. They are inlined into each kernel, and vectorized there with its instruction set.

const SIGN: u16 = 0x8000;

pub(super) struct Extremes {
    pub least: u16,
    pub greatest: u16,
    pub zeros: u16,
}

/// `elements` are finite, and from 1 to 65,535 in number.
#[inline(always)]
pub(super) fn extremes(elements: &[u8]) -> Extremes {
    let words = || elements.as_chunks().0.iter().map(|&bytes| u16::from_le_bytes(bytes));
    // Within one sign, magnitudes order as their bits do. Unsigned, the negatives come last; signed, they come first.
    let (mut first_unsigned, mut last_unsigned, mut first_signed, mut last_signed) = (u16::MAX, 0, i16::MAX, i16::MIN);
    for word in words() {
        (first_unsigned, last_unsigned) = (first_unsigned.min(word), last_unsigned.max(word));
        (first_signed, last_signed) = (first_signed.min(word as i16), last_signed.max(word as i16));
    }
    let has_zero = first_unsigned == 0 || first_signed as u16 == SIGN;
    Extremes {
        least: if last_unsigned >= SIGN { last_unsigned } else { first_unsigned },
        greatest: if last_signed >= 0 { last_signed as u16 } else { first_signed as u16 },
        zeros: if has_zero { words().map(|word| u16::from(word & !SIGN == 0)).sum() } else { 0 },
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    #[test]
    fn bits_give_the_extremes_whichever_signs_there_are() {
        let values = [-2.0, -1.0, -0.0, 0.0, 1.0, 2.0f32];
        for chosen in 1..1 << values.len() {
            let subset = || (0..values.len()).filter(move |at| chosen >> at & 1 == 1).map(|at| values[at]);
            let found = super::extremes(&subset().flat_map(|it| f16::from_f32(it).to_le_bytes()).collect::<Vec<_>>());
            let [least, greatest] = [found.least, found.greatest].map(|bits| Some(f16::from_bits(bits).to_f32()));
            assert_eq!([least, greatest], [subset().reduce(f32::min), subset().reduce(f32::max)]);
            assert_eq!(usize::from(found.zeros), subset().filter(|value| *value == 0.0).count());
        }
    }
}
