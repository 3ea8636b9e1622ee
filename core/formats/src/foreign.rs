//! Formats of weights that are recognised so that they can be named, and are not read.

use std::path::Path;

use crate::{Blob, Fault};

const EXTENSIONS: &[(&[&str], &str)] = &[
    (&["ggml"], "GGML"),
    (&["onnx", "onnx_data", "ort"], "ONNX"),
    (&["h5", "hdf5"], "HDF5"),
    (&["keras"], "Keras"),
    (&["msgpack"], "Flax msgpack"),
    (&["tflite"], "TensorFlow Lite"),
    (&["pb"], "TensorFlow protobuf"),
    (&["ot"], "libtorch"),
    (&["mlmodel"], "Core ML"),
    (&["nemo"], "NeMo"),
    (&["pt2"], "torch.export"),
    (&["pte"], "ExecuTorch"),
    (&["engine", "trt"], "TensorRT"),
    (&["pdiparams"], "Paddle inference"),
    (&["caffemodel"], "Caffe"),
    (&["t7"], "Torch7"),
    (&["joblib"], "joblib"),
    (&["tensors"], "tensorizer"),
];

pub(crate) fn not_read(format: &str) -> Fault {
    Fault::Refused(format!("it is in {format} format, which audit does not read; convert it to safetensors"))
}

/// The format of weights that this name suggests, if it is one that is not read.
pub fn foreign_format(path: &Path) -> Option<&'static str> {
    let extension = path.extension()?.to_string_lossy().to_lowercase();
    match path.file_name()?.to_str() {
        Some("manifest.ocdbt") => Some("Orbax"),
        _ if extension.starts_with("data-") && extension.contains("-of-") => Some("TensorFlow checkpoint"),
        _ => EXTENSIONS.iter().find(|(known, _)| known.contains(&extension.as_str())).map(|(_, format)| *format),
    }
}

pub(crate) fn by_first_bytes(head: &[u8]) -> Option<&'static str> {
    let is_word = |at: usize, length: u8| {
        head.get(at..at + usize::from(length)).is_some_and(|word| word.iter().all(|byte| (b' '..=b'~').contains(byte)))
    };
    Some(match *head {
        [b'l', b'm', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => "GGML",
        [0x89, b'H', b'D', b'F', ..] => "HDF5",
        [_, _, _, 0, b'T', b'F', b'L', b'3', ..] => "TensorFlow Lite",
        [_, _, _, 0, b'E', b'T', b'0'..=b'9', b'0'..=b'9', ..] => "ExecuTorch",
        [_, _, _, 0, b'O', b'R', b'T', b'M', ..] => "ONNX",
        [b'f' | b'p', b't', b'r', b't', _, 0, 0, 0, ..] => "TensorRT",
        [0x12, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, ..] => "MXNet",
        // Protobuf has no magic: a small IR version, then the name of the producer or the graph.
        [0x08, 3..=15, 0x12, length @ 1..=64, ..] if is_word(4, length) => "ONNX",
        [0x08, 3..=15, 0x12, 0, 0x1a, ..] | [0x08, 3..=15, 0x3a, 0x80..=0xff, ..] => "ONNX",
        // A map whose first key is a short string.
        [0x81..=0x8f, key @ 0xa2..=0xbf, ..] if is_word(2, key - 0xa0) => "Flax msgpack",
        [1..=9, 0, 0, 0, length @ 5..=64, 0, ..] if is_word(6, length - 1) => "CTranslate2",
        _ => return None,
    })
}

/// What a zip archive is that is neither PyTorch's nor NumPy's.
pub(crate) fn by_entries(entries: &[Blob]) -> Option<&'static str> {
    entries.iter().find_map(|entry| match entry.name.rsplit('/').next()? {
        "model.weights.h5" => Some("Keras"),
        "archive_format" | "serialized_exported_program.json" => Some("torch.export"),
        "extern_modules" => Some("torch.package"),
        "MANIFEST.json" => Some("TorchServe"),
        _ => None,
    })
}
