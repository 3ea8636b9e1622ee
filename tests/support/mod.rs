//! Writes checkpoints, so that a test can spell out the one thing that is wrong with its file.

#![allow(dead_code, reason = "the tests and the benchmark each use a part")]

pub mod stacks;

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use ckpt_audit_sdk::Dtype;
use half::{bf16, f16};
use serde_json::json;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<u64>,
    /// Repeated until there are enough.
    pub pattern: Vec<f32>,
}

pub fn tensor(shape: &[u64], pattern: &[f32]) -> Tensor {
    Tensor { dtype: Dtype::F32, shape: shape.to_vec(), pattern: pattern.to_vec() }
}

/// Values of the size that a trained weight has.
pub fn weight(shape: &[u64]) -> Tensor {
    let count = shape.iter().product::<u64>().clamp(1, 1 << 16);
    tensor(shape, &(0..count).map(|at| (at as f32 * 12.9898 + 1.0).sin() * 0.03).collect::<Vec<_>>())
}

impl Tensor {
    pub fn to(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    pub fn byte_len(&self) -> u64 {
        self.shape.iter().product::<u64>() * self.dtype.size() as u64
    }

    pub fn write(&self, out: &mut impl Write) {
        let encode = |&value: &f32| match self.dtype {
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            // Cut short to three bits, from a float16 with the same exponents.
            Dtype::F8E4M3Fn => {
                vec![(f16::from_f32(value.abs() / 256.0).to_bits() >> 7) as u8 | u8::from(value < 0.0) << 7]
            }
            Dtype::U8 => vec![value as u8],
            Dtype::I8 => (value as i8).to_le_bytes().to_vec(),
            Dtype::I64 => (value as i64).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let pattern: Vec<u8> = self.pattern.iter().flat_map(encode).collect();
        for start in (0..self.byte_len()).step_by(pattern.len()) {
            out.write_all(&pattern[..pattern.len().min((self.byte_len() - start) as usize)]).unwrap();
        }
    }

    /// The dtype as safetensors and as PyTorch's storages name it.
    fn spellings(&self) -> (&str, &str) {
        match self.dtype {
            Dtype::F16 => ("F16", "HalfStorage"),
            Dtype::BF16 => ("BF16", "BFloat16Storage"),
            Dtype::F8E4M3Fn => ("F8_E4M3", "ByteStorage"),
            Dtype::U8 => ("U8", "ByteStorage"),
            Dtype::I8 => ("I8", "CharStorage"),
            Dtype::I64 => ("I64", "LongStorage"),
            _ => ("F32", "FloatStorage"),
        }
    }
}

pub fn safetensors_header(tensors: &[(impl AsRef<str>, Tensor)]) -> Vec<u8> {
    let mut header = serde_json::Map::new();
    let mut end = 0;
    for (name, tensor) in tensors {
        let offsets = [end, end + tensor.byte_len()];
        header.insert(
            name.as_ref().to_owned(),
            json!({"dtype": tensor.spellings().0, "shape": tensor.shape, "data_offsets": offsets}),
        );
        end = offsets[1];
    }
    let mut header = serde_json::to_vec(&header).unwrap();
    header.resize(header.len().next_multiple_of(8), b' ');
    [(header.len() as u64).to_le_bytes().to_vec(), header].concat()
}

pub fn write_safetensors(path: &Path, tensors: &[(impl AsRef<str>, Tensor)]) {
    let mut out = BufWriter::new(File::create(path).unwrap());
    out.write_all(&safetensors_header(tensors)).unwrap();
    tensors.iter().for_each(|(_, tensor)| tensor.write(&mut out));
    out.flush().unwrap();
}

/// A Python object.
#[derive(Clone)]
pub enum Py {
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Py>),
    Dict(Vec<(String, Py)>),
    Tensor(Tensor),
    /// A view of a storage of its own: offset, shape and strides.
    View(Tensor, u64, Vec<u64>, Vec<u64>),
    /// An instance of `module\nClass`, with its state.
    Object(&'static str, Box<Py>),
    /// A dict whose keys are no strings.
    Pairs(Vec<(Py, Py)>),
    /// Opcodes that leave one object on the stack.
    Raw(Vec<u8>),
}

pub fn dict<K: ToString, V: Into<Py>>(entries: impl IntoIterator<Item = (K, V)>) -> Py {
    Py::Dict(entries.into_iter().map(|(key, value)| (key.to_string(), value.into())).collect())
}

impl From<Tensor> for Py {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl From<f64> for Py {
    fn from(number: f64) -> Self {
        Self::Float(number)
    }
}

impl Py {
    /// A bare pickle of an object that holds no tensor.
    pub fn dumps(&self) -> Vec<u8> {
        let mut pickle = b"\x80\x02".to_vec();
        self.pickle(&mut pickle, &mut Vec::new());
        [pickle, b".".to_vec()].concat()
    }

    fn pickle<'a>(&'a self, out: &mut Vec<u8>, storages: &mut Vec<&'a Tensor>) {
        let int = |value: u64| [&[0x8a, 8], &value.to_le_bytes()[..]].concat();
        let text = |text: &str| [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat();
        let tuple =
            |sizes: &[u64]| [b"(".to_vec(), sizes.iter().flat_map(|&size| int(size)).collect(), b"t".to_vec()].concat();
        let mut view = |storage: &'a Tensor, offset: u64, shape: &[u64], strides: &[u64]| {
            let class = format!("ctorch\n{}\n", storage.spellings().1).into_bytes();
            let reference = [
                text("storage"),
                class,
                text(&storages.len().to_string()),
                text("cpu"),
                int(storage.shape.iter().product()),
            ];
            storages.push(storage);
            let parts: [&[u8]; 7] = [
                b"ctorch._utils\n_rebuild_tensor_v2\n((",
                &reference.concat(),
                b"tQ",
                &int(offset),
                &tuple(shape),
                &tuple(strides),
                b"\x89}tR",
            ];
            parts.concat()
        };
        match self {
            Self::Int(value) => out.extend(int(*value as u64)),
            Self::Float(value) => out.extend([&b"G"[..], &value.to_be_bytes()].concat()),
            Self::Text(value) => out.extend(text(value)),
            Self::Raw(opcodes) => out.extend(opcodes),
            Self::Object(class, state) => {
                out.extend(format!("c{class}\n)R").bytes());
                state.pickle(out, storages);
                out.push(b'b');
            }
            Self::Pairs(entries) => {
                out.extend(b"}(");
                entries.iter().flat_map(|(key, value)| [key, value]).for_each(|item| item.pickle(out, storages));
                out.push(b'u');
            }
            Self::View(storage, offset, shape, strides) => out.extend(view(storage, *offset, shape, strides)),
            Self::Tensor(tensor) => {
                let strides: Vec<u64> =
                    (1..=tensor.shape.len()).map(|dim| tensor.shape[dim..].iter().product()).collect();
                out.extend(view(tensor, 0, &tensor.shape, &strides));
            }
            Self::List(items) => {
                out.extend(b"](");
                items.iter().for_each(|item| item.pickle(out, storages));
                out.push(b'e');
            }
            Self::Dict(entries) => {
                out.extend(b"}(");
                for (key, value) in entries {
                    out.extend(text(key));
                    value.pickle(out, storages);
                }
                out.push(b'u');
            }
        }
    }
}

pub fn write_pth(path: &Path, root: &Py) {
    write_zip(path, root, SimpleFileOptions::default().compression_method(CompressionMethod::Stored));
}

pub fn write_zip(path: &Path, root: &Py, options: SimpleFileOptions) {
    let (mut pickle, mut storages) = (b"\x80\x02".to_vec(), Vec::new());
    root.pickle(&mut pickle, &mut storages);
    pickle.push(b'.');
    let mut zip = ZipWriter::new(BufWriter::new(File::create(path).unwrap()));
    for (name, bytes) in [("data.pkl", &pickle[..]), ("version", b"3\n")] {
        zip.start_file(format!("archive/{name}"), options).unwrap();
        zip.write_all(bytes).unwrap();
    }
    for (key, storage) in storages.iter().enumerate() {
        zip.start_file(format!("archive/data/{key}"), options).unwrap();
        storage.write(&mut zip);
    }
    zip.finish().unwrap().flush().unwrap();
}
