//! Text files as editors save them.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Fault, OpenFile, limits};

/// Text as UTF-8, without its byte-order mark. UTF-16 is what PowerShell writes; anything else passes unchanged.
pub fn decoded<R: Read>(stored: R) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(stored)
}

/// The whole file, with `\n` line ends.
pub fn read(file: &OpenFile) -> Result<String, Fault> {
    if file.size > limits::TEXT_FILE {
        return Err(limits::exceeded(
            "its size",
            format!("{} for a settings file", limits::mebibytes(limits::TEXT_FILE)),
        ));
    }
    let mut bytes = Vec::with_capacity(file.size as usize);
    decoded(file.section(0..file.size)).read_to_end(&mut bytes)?;
    // Keys and numbers are ASCII in every encoding, so a comment in a legacy one does no harm.
    let text = String::from_utf8(bytes).unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into_owned());
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}
