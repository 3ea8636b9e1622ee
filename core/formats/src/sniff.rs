//! Tells a file's format from its first bytes.

use std::path::Path;

use ckpt_audit_sdk::Observation;

use crate::foreign::{self, not_read};
use crate::{Fault, Format, OpenFile, npy};

const HEAD: u64 = 512;

/// The format of the weights in a file whose name says nothing, and whether it is one that is read.
pub fn weights_in(path: &Path) -> Option<(&'static str, bool)> {
    let file = OpenFile::open(path).ok()?;
    let head = file.bytes(0, HEAD).ok()?;
    match by_head(&head, path) {
        Ok(Format::Safetensors) => Some(("safetensors", true)),
        Ok(Format::Torch) => head.windows(9).any(|name| name == b"/data.pkl").then_some(("PyTorch", true)),
        _ => Some((foreign::by_first_bytes(&head)?, false)),
    }
}

/// Any zip archive is taken for PyTorch's, until its entries are known.
pub(crate) fn format_of(file: &OpenFile, path: &Path) -> Result<Format, Fault> {
    by_head(&file.bytes(0, HEAD)?, path)
}

fn by_head(head: &[u8], path: &Path) -> Result<Format, Fault> {
    match *head {
        [] => Err(Fault::truncated(0, "it is empty")),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, 0, 0, 0, 0, 0, ..] => Ok(Format::Torch),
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
    let text = String::from_utf8_lossy(head).trim_start_matches('\u{feff}').trim_start().to_ascii_lowercase();
    let what = match head {
        _ if let Some(format) = foreign::by_first_bytes(head) => return not_read(format),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            return Fault::Refused("it is a compressed stream; decompress it first".to_owned());
        }
        _ if head.get(257..262) == Some(b"ustar") => {
            return Fault::Refused("it is a tar archive; unpack it first".to_owned());
        }
        _ if text.starts_with("version https://git-lfs") => Observation::LFS_POINTER,
        _ if text.starts_with('<') && (text.contains("<html") || text.contains("<!doctype html")) => {
            Observation::HTML_PAGE
        }
        _ if text.starts_with("<?xml") => "an XML document",
        _ if is_text(head) && head.len() > 3 => "plain text",
        _ if head.len() < 10 => return Fault::truncated(0, "it ends before any header could"),
        _ if let Some(format) = foreign::foreign_format(path) => return not_read(format),
        _ if head.iter().all(|&byte| byte == 0) => "blank: it begins with zeros where a header should be",
        _ => "in no known format",
    };
    Fault::NotACheckpoint(what.to_owned())
}
