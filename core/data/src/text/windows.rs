//! Tokenizes a long text a window at a time, since a tokenizer takes hundreds of bytes of memory for each of its own.
//!
//! Only the tokens near a window's ends depend on where it was cut. So windows overlap, and are joined where both
//! give the same run of tokens.

use std::ops::Range;

use crate::limits::TEXT_BYTES;

pub const WINDOW: usize = 512 << 10;
const OVERLAP: usize = 8 << 10;
/// How many tokens two windows must agree on.
const RUN: usize = 8;
/// How many starts are tried for a window. In a run of one character, only some fall in step with the last window.
const STARTS: usize = 64;

/// An id, and the bytes that it covers.
pub type Placed = (i64, Range<usize>);

/// Gives `keep` the tokens that `encode` would give for the whole of `text`.
pub fn tokenize(
    text: &str,
    encode: impl Fn(&str) -> Result<Vec<Placed>, String>,
    mut keep: impl FnMut(&[Placed]),
) -> Result<(), String> {
    if text.len() > TEXT_BYTES {
        return Err(format!("this row's text is past the limit of {} MiB; split it into rows", TEXT_BYTES >> 20));
    }
    let part = |from: usize, to: usize| {
        let tokens = encode(&text[from..text.floor_char_boundary(to)])?.into_iter();
        Ok::<Vec<_>, String>(tokens.map(|(id, place)| (id, from + place.start..from + place.end)).collect())
    };
    let (mut tokens, mut end) = (part(0, WINDOW)?, WINDOW);
    while end < text.len() {
        let seam = |tokens: &[Placed]| tokens.iter().position(|(_, place)| place.start >= end - OVERLAP / 2);
        let run = |tokens: &[Placed]| Some(tokens.get(seam(tokens)?..)?.get(..RUN)?.to_vec());
        let (cut, wanted) = seam(&tokens).zip(run(&tokens)).ok_or_else(uncuttable)?;
        let mut starts = (0..STARTS).map(|shift| text.floor_char_boundary(end - OVERLAP + shift));
        let agrees = |start: &usize| part(*start, end).is_ok_and(|overlap| run(&overlap).as_ref() == Some(&wanted));
        let start = starts.find(agrees).ok_or_else(uncuttable)?;
        keep(&tokens[..cut]);
        tokens = part(start, start + WINDOW)?;
        tokens.drain(..seam(&tokens).filter(|_| run(&tokens) == Some(wanted)).ok_or_else(uncuttable)?);
        end = start + WINDOW;
    }
    keep(&tokens);
    Ok(())
}

fn uncuttable() -> String {
    format!("this row's text is over {} KiB, with no place to cut it between tokens; split it into rows", WINDOW >> 10)
}
