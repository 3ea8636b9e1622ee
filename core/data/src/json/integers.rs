//! Lists of plain integers, which are nearly all of a tokenized file.
//!
//! Ids vary in length at random, so a loop over digits mispredicts a branch for each. This reads an id as one word.
//! Whatever it does not recognise, valid or not, is left to the general parser.

/// The list that `text` begins with, and how many bytes it takes.
pub fn leading_list(text: &[u8]) -> Option<(Vec<i64>, usize)> {
    let mut at = text.len() - text.trim_ascii_start().strip_prefix(b"[")?.len();
    let end = at + memchr::memchr(b']', &text[at..])?;
    // Counting the commas of a short list takes longer than its spare room costs.
    let most = if end - at < 512 { (end - at) / 3 } else { memchr::memchr_iter(b',', &text[at..end]).count() };
    let mut integers = Vec::with_capacity(most + 1);
    loop {
        let word = word_at(text, at);
        // Masks and ignored labels come in long runs.
        if word & 0xffff_ffff_ffff == u64::from_le_bytes(*b"1, 1, \0\0") {
            integers.extend([1, 1]);
            at += 6;
        } else if word & 0xffff_ffff_ffff == u64::from_le_bytes(*b"-100, \0\0") {
            integers.push(-100);
            at += 6;
        } else if is_space(word as u8) {
            at += 1;
        } else {
            let (integer, length) = leading_integer(word)?;
            integers.push(integer);
            at += length;
            match text[at..] {
                [b',', b' ', ..] => at += 2,
                [b',', ..] => at += 1,
                _ => return text[at..end].iter().all(|&byte| is_space(byte)).then_some((integers, end + 1)),
            }
        }
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\n' | b'\r' | b'\t')
}

/// Eight bytes from `at`, the first lowest, with zeros past the end.
fn word_at(text: &[u8], at: usize) -> u64 {
    match text[at..].first_chunk() {
        Some(bytes) => u64::from_le_bytes(*bytes),
        None => text[at..].iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    }
}

/// The integer of up to seven digits that a word begins with, and its length.
fn leading_integer(word: u64) -> Option<(i64, usize)> {
    if word as u8 == b'-' {
        return leading_digits(word >> 8).map(|(integer, length)| (-integer, length + 1));
    }
    leading_digits(word)
}

fn leading_digits(word: u64) -> Option<(i64, usize)> {
    const EACH: u64 = 0x0101_0101_0101_0101;
    let digits = word ^ (EACH * u64::from(b'0'));
    // The top bit of each byte that is above 9. A carry spoils only bytes after the first such.
    let others = (digits | digits.wrapping_add(EACH * 0x76)) & (EACH * 0x80);
    let length = others.trailing_zeros() as usize / 8;
    if length == 0 || length == 8 || digits as u8 == 0 && length > 1 {
        return None;
    }
    // Join neighbouring digits into pairs, fours and then all eight.
    let digits = digits << (64 - 8 * length);
    let pairs = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
    Some((((fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff) as i64, length))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_list_of_ids_is_read(ids in prop::collection::vec(prop_oneof![Just(1), Just(-100), -9_999_999..9_999_999i64], 1..40)) {
            for text in [format!("{ids:?}"), serde_json::to_string(&ids)?, serde_json::to_string_pretty(&ids)?] {
                prop_assert_eq!(leading_list(text.as_bytes()), Some((ids.clone(), text.len())));
            }
        }

        #[test]
        fn what_is_read_is_valid_json(text in r"\[(1, |-100, |[0-9]{1,9}|[-,. e:é\]]){0,6}\]") {
            if let Some((integers, length)) = leading_list(text.as_bytes()) {
                prop_assert_eq!(serde_json::from_str::<Vec<i64>>(&text[..length].replace("-0", "0"))?, integers);
            }
        }
    }
}
