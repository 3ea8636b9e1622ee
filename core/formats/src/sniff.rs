//! Tells a file's format from its first bytes.

use std::io;
use std::path::Path;

use ckpt_audit_sdk::Observation;

use crate::foreign::{self, not_read};
use crate::{Fault, Format, OpenFile, gguf, npy};

const HEAD: u64 = 512;

/// What a file's first bytes show that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weights {
    Readable,
    /// In the format of this name.
    Foreign(&'static str),
}

/// The weights in a file whose name says nothing.
pub fn weights_in(path: &Path) -> io::Result<Option<Weights>> {
    const LEGACY_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    let head = OpenFile::open(path)?.bytes(0, HEAD)?;
    let has = |mark: &[u8]| head.windows(mark.len()).any(|window| window == mark);
    Ok(match by_head(&head, path) {
        Ok(Format::Safetensors | Format::Gguf) => Some(Weights::Readable),
        Ok(Format::Torch) => has(b"/data.pkl").then_some(Weights::Readable),
        Ok(Format::Pickle) => has(LEGACY_MAGIC).then_some(Weights::Readable),
        _ => foreign::by_first_bytes(&head).map(Weights::Foreign),
    })
}

/// Fails on what a download leaves in place of a text file or another that has no header.
pub(crate) fn check_download(file: &OpenFile) -> Result<(), Fault> {
    if let Some(what) = failed_download(&start_of(&file.bytes(0, HEAD)?)) {
        return Err(Fault::NotACheckpoint(what.to_owned()));
    }
    match file.bytes(file.size.saturating_sub(8), 8)?[..] {
        [0, 0, 0, 0, 0, 0, 0, 0] => Err(Fault::truncated(0, "it ends in zeros that were never filled in")),
        _ => Ok(()),
    }
}

fn start_of(head: &[u8]) -> String {
    String::from_utf8_lossy(head).trim_start_matches('\u{feff}').trim_start().to_ascii_lowercase()
}

fn failed_download(text: &str) -> Option<&'static str> {
    let is_page = text.starts_with('<') && (text.contains("<html") || text.contains("<!doctype html"));
    (text.starts_with("version https://git-lfs").then_some(Observation::LFS_POINTER))
        .or(is_page.then_some(Observation::HTML_PAGE))
}

/// Any zip archive is taken for PyTorch's, until its entries are known.
pub(crate) fn format_of(file: &OpenFile, path: &Path) -> Result<Format, Fault> {
    by_head(&file.bytes(0, HEAD)?, path)
}

fn by_head(head: &[u8], path: &Path) -> Result<Format, Fault> {
    match *head {
        [] => Err(Fault::truncated(0, "it is empty")),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, 0, 0, 0, 0, 0, ..] => Ok(Format::Torch),
        _ if head.starts_with(gguf::MAGIC) => Ok(Format::Gguf),
        _ if head.starts_with(npy::MAGIC) => Ok(Format::Npy),
        // A header's length can begin with the bytes that begin a pickle, so this comes first.
        [_, _, _, _, _, 0, 0, 0, b'{', ..] | [_, _, _, _, _, _, _, _, b'{', b'"', ..] if !is_text(&head[..8]) => {
            Ok(Format::Safetensors)
        }
        [_, _, _, _, 0, 0, 0, 0, b' ' | b'\n', ..] if head[8..].trim_ascii_start().starts_with(b"{") => {
            Ok(Format::Safetensors)
        }
        [0x80, 2..=5, ..] => Ok(Format::Pickle),
        _ if head.starts_with(b"L119547037146038801333356L\n") => Ok(Format::Pickle),
        _ => Err(what_else(head, path)),
    }
}

fn is_text(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

fn what_else(head: &[u8], path: &Path) -> Fault {
    let text = start_of(head);
    let what = match head {
        _ if let Some(format) = foreign::by_first_bytes(head) => return not_read(format),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            return Fault::Refused("it is a compressed stream; decompress it first".to_owned());
        }
        _ if head.get(257..262) == Some(b"ustar") => {
            return Fault::Refused("it is a tar archive; unpack it first".to_owned());
        }
        _ if let Some(what) = failed_download(&text) => what,
        _ if text.starts_with("<?xml") => "an XML document",
        _ if is_text(head) && head.len() > 3 => "plain text",
        _ if head.len() < 10 => return Fault::truncated(0, "it ends before any header could"),
        _ if let Some(format) = foreign::foreign_format(path) => return not_read(format),
        _ if head.iter().all(|&byte| byte == 0) => "blank: it begins with zeros where a header should be",
        _ => "in no known format",
    };
    Fault::NotACheckpoint(what.to_owned())
}
