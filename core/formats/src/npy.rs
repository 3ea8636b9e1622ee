//! NumPy's `.npy`, a header in Python's syntax and then one array, and `.npz`, a zip archive of those.

use ckpt_audit_sdk::text::grouped;
use ckpt_audit_sdk::{Dtype, Value};

use crate::pickle::{Budget, Input};
use crate::{Blob, BlobReader, Checkpoint, Fault, OpenFile, StoredTensor, View, checkpoint, limits, torch};

pub(crate) const MAGIC: &[u8] = b"\x93NUMPY";

pub(crate) fn read_npy(file: &OpenFile, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    checkpoint.blobs.push(Blob::plain(0, file.size));
    checkpoint.metadata = read_array(file, 0, "", &mut Budget::default(), checkpoint)?;
    Ok(())
}

/// Reads the archive whose entries are the checkpoint's blobs.
pub(crate) fn read_npz(file: &OpenFile, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let (mut budget, mut arrays) = (Budget::default(), Vec::new());
    for blob in 0..checkpoint.blobs.len() {
        let Some(key) = checkpoint.blobs[blob].name.strip_suffix(".npy").map(str::to_owned) else { continue };
        let array = match read_array(file, blob, &key, &mut budget, checkpoint).map_err(Fault::within_whole) {
            Err(Fault::Malformed(cause)) => {
                checkpoint.observe(Fault::malformed(format!("in {key}.npy, {cause}")));
                Value::Null
            }
            outcome => outcome?,
        };
        arrays.push((key, array));
    }
    checkpoint.metadata = Value::Map(arrays);
    Ok(())
}

fn read_array(
    file: &OpenFile,
    blob: usize,
    key: &str,
    budget: &mut Budget,
    checkpoint: &mut Checkpoint,
) -> Result<Value, Fault> {
    let stored = checkpoint.blobs[blob].clone();
    let (text, start) = read_header(file, &stored)?;
    let Header { descr, fortran_order, shape } = Header::parse(&text)
        .ok_or_else(|| Fault::malformed("its header does not give a dtype, an order and a possible shape"))?;
    let name = if key.is_empty() { "tensor" } else { key };
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    if code == "O" {
        let pickle = torch::unpickle(&mut Input::new(file, &stored, start), budget, checkpoint)?;
        return torch::read_plain(file, &pickle, key, budget, checkpoint);
    }
    let Some(dtype) = dtype_of(code) else {
        // Strings and dates hold no weights. Records and raw bytes may: bfloat16 is saved as `V2`.
        if !code.starts_with(['U', 'S', 'M', 'm']) {
            checkpoint.unread.push(format!("{name} has the NumPy dtype {descr}, which is not read"));
        }
        // Training data may be text, which its reader finds by these.
        let place = [("blob", blob.into()), ("start", start.into()), ("shape", shape.into())];
        return Ok(Value::map([("__dtype__", descr.into())].into_iter().chain(place)));
    };

    let size = dtype.size() as u64;
    let (needed, held) = (shape.iter().product::<u64>().saturating_mul(size), stored.len - start);
    let mut view = View { big_endian: descr.starts_with('>'), ..View::dense(blob, &shape, fortran_order) };
    // NumPy pads the header to a multiple of 16 bytes or more. Other writers do not always.
    if start.is_multiple_of(size) {
        view.offset = start / size;
    } else if stored.is_seekable() {
        view.blob = checkpoint.blobs.len();
        checkpoint.blobs.push(stored.slice(start, held));
    } else {
        return Err(Fault::Refused(format!("{name} is compressed and not aligned; save it again with NumPy")));
    }
    let view = (needed <= held).then_some(view);
    checkpoint.tensors.push(StoredTensor { name: name.to_owned(), dtype, shape, view, ..StoredTensor::default() });
    if needed > held {
        return Err(Fault::truncated(needed - held, "its header lists more data than follows"));
    }
    if needed < held {
        // Calling `np.save` again on an open file appends an array.
        checkpoint.unread.push(format!("the {} bytes that follow {name} are not read", grouped(held - needed)));
    }
    Ok(Value::Tensor(checkpoint.tensors.len() - 1))
}

/// The header's text, and where the array begins.
fn read_header(file: &OpenFile, blob: &Blob) -> Result<(String, u64), Fault> {
    let mut reader = BlobReader::new(file, blob);
    let mut end = 0;
    let mut next = |count: u64| {
        end += count;
        if end > blob.len {
            return Err(Fault::truncated(end - blob.len, "it ends inside its header"));
        }
        if end > limits::NPY_HEADER {
            return Err(limits::exceeded("its NumPy header", limits::mebibytes(limits::NPY_HEADER)));
        }
        let mut bytes = vec![0; count as usize];
        reader.read_at(end - count, &mut bytes).map(|()| bytes)
    };
    let length = match next(8)?.strip_prefix(MAGIC) {
        Some([1, _]) => next(2)?,
        Some([2 | 3, _]) => next(4)?,
        Some([major, _]) => return Err(Fault::Refused(format!("it is in version {major} of the .npy format"))),
        _ => return Err(Fault::malformed("it does not begin as a NumPy array does")),
    };
    let text = next(length.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))?;
    Ok((String::from_utf8_lossy(&text).into_owned(), end))
}

/// `{'descr': '<f4', 'fortran_order': False, 'shape': (6, 9), }`
struct Header<'a> {
    descr: &'a str,
    fortran_order: bool,
    shape: Vec<u64>,
}

impl<'a> Header<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        // A record's fields can have the same names as the keys, but no colon follows them.
        let value = |key: &str| {
            text.match_indices(key).find_map(|(at, _)| {
                Some(text[at + key.len()..].strip_prefix(['\'', '"'])?.trim_start().strip_prefix(':')?.trim_start())
            })
        };
        let descr = match value("descr")? {
            fields if fields.starts_with('[') => "of a record",
            quoted => quoted.strip_prefix(['\'', '"'])?.split_once(['\'', '"'])?.0,
        };
        let order = value("fortran_order").filter(|flag| flag.starts_with("True") || flag.starts_with("False"))?;
        let sizes = value("shape")?.strip_prefix('(')?.split_once(')')?.0.split(',').map(str::trim);
        // Python 2 wrote long integers with an `L`.
        let sizes = sizes.filter(|size| !size.is_empty()).map(|size| size.trim_end_matches('L').parse().ok());
        let shape: Vec<u64> = sizes.collect::<Option<_>>()?;
        checkpoint::numel(&shape).filter(|_| shape.len() <= limits::DIMENSIONS)?;
        Some(Self { descr, fortran_order: order.starts_with("True"), shape })
    }
}

/// The dtype of a NumPy type code, without its byte order.
pub(crate) fn dtype_of(code: &str) -> Option<Dtype> {
    Some(match code {
        "b1" => Dtype::Bool,
        "u1" => Dtype::U8,
        "u2" => Dtype::U16,
        "u4" => Dtype::U32,
        "u8" => Dtype::U64,
        "i1" => Dtype::I8,
        "i2" => Dtype::I16,
        "i4" => Dtype::I32,
        "i8" => Dtype::I64,
        "f2" => Dtype::F16,
        "f4" => Dtype::F32,
        "f8" => Dtype::F64,
        "c8" => Dtype::Complex64,
        "c16" => Dtype::Complex128,
        _ => return None,
    })
}
