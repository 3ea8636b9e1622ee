//! Text files as editors save them.

use crate::{Fault, OpenFile, limits};

/// The whole file, without its byte-order mark and with `\n` line ends. UTF-16 is what PowerShell writes.
pub fn read(file: &OpenFile) -> Result<String, Fault> {
    if file.size > limits::TEXT_FILE {
        return Err(limits::exceeded(
            "its size",
            format!("{} for a settings file", limits::mebibytes(limits::TEXT_FILE)),
        ));
    }
    let bytes = file.bytes(0, file.size)?;
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&units.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        // Keys and numbers are ASCII in every encoding, so a comment in a legacy one does no harm.
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    };
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
