//! Tells a file's format from its first bytes.

use std::path::Path;

use crate::{Fault, Format, OpenFile};

const FOREIGN_EXTENSIONS: &[(&str, &str)] = &[
    ("gguf", "GGUF"),
    ("ggml", "GGML"),
    ("onnx", "ONNX"),
    ("h5", "HDF5"),
    ("hdf5", "HDF5"),
    ("keras", "Keras"),
    ("msgpack", "Flax msgpack"),
    ("tflite", "TensorFlow Lite"),
    ("pb", "TensorFlow protobuf"),
    ("ot", "libtorch"),
    ("mlmodel", "Core ML"),
    ("nemo", "NeMo"),
    ("npy", "NumPy"),
    ("npz", "NumPy"),
    ("distcp", "torch.distributed.checkpoint"),
];

/// The format of weights that this name suggests, if it is one that is not read.
pub fn foreign_format(path: &Path) -> Option<&'static str> {
    let extension = path.extension()?;
    FOREIGN_EXTENSIONS.iter().find(|(known, _)| extension.eq_ignore_ascii_case(known)).map(|(_, format)| *format)
}

pub(crate) fn not_read(format: &str) -> Fault {
    Fault::Refused(format!("it is in {format} format, which audit does not read; convert it to safetensors"))
}

pub(crate) fn format_of(file: &OpenFile, path: &Path) -> Result<Format, Fault> {
    let head = file.bytes(0, 512)?;
    match head[..] {
        [] => Err(Fault::truncated(0, "it is empty")),
        [b'P', b'K', 3, 4, ..] if path.extension().is_some_and(|end| end == "distcp") => {
            Err(not_read("torch.distributed.checkpoint"))
        }
        [b'P', b'K', 3, 4, ..] => Ok(Format::Torch),
        // A header's length can begin with the bytes that begin a pickle, so this comes first.
        [_, _, _, _, _, 0, 0, 0, b'{', ..] | [_, _, _, _, _, _, _, _, b'{', b'"', ..] if !is_text(&head[..8]) => {
            Ok(Format::Safetensors)
        }
        [_, _, _, _, 0, 0, 0, 0, b' ' | b'\n', ..] if head[8..].trim_ascii_start().starts_with(b"{") => {
            Ok(Format::Safetensors)
        }
        [0x80, 2..=5, ..] => Ok(Format::Pickle),
        _ if head.starts_with(b"L119547037146038801333356L\n") => Ok(Format::Pickle),
        _ => Err(what_else(&head, path)),
    }
}

fn is_text(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

fn what_else(head: &[u8], path: &Path) -> Fault {
    let text = String::from_utf8_lossy(head).trim_start_matches('\u{feff}').trim_start().to_ascii_lowercase();
    let what = match head {
        [b'G', b'G', b'U', b'F', ..] => return not_read("GGUF"),
        [0x89, b'H', b'D', b'F', ..] => return not_read("HDF5"),
        [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => return not_read("NumPy"),
        [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            return Fault::Refused("it is a compressed stream; decompress it first".to_owned());
        }
        _ if head.get(257..262) == Some(b"ustar") => {
            return Fault::Refused("it is a tar archive; unpack it first".to_owned());
        }
        _ if text.starts_with("version https://git-lfs") => "a Git LFS pointer",
        _ if text.starts_with('<') && (text.contains("<html") || text.contains("<!doctype html")) => "an HTML page",
        _ if text.starts_with("<?xml") => "an XML document",
        _ if is_text(head) && head.len() > 3 => "plain text",
        _ if head.len() < 10 => return Fault::truncated(0, "it ends before any header could"),
        _ if head.iter().all(|&byte| byte == 0) => "blank: it begins with zeros where a header should be",
        _ => match foreign_format(path) {
            Some(format) => return not_read(format),
            None => "in no known format",
        },
    };
    Fault::NotACheckpoint(what.to_owned())
}
