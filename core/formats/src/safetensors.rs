//! safetensors: a length, a JSON header, then the tensors' bytes with no gaps.

use std::collections::BTreeMap;

use ckpt_audit_sdk::text::{bytes, grouped};
use ckpt_audit_sdk::{Dtype, Role, Value};
use jiter::Jiter;
use safetensors::tensor::{Dtype as Stored, Metadata, TensorInfo};

use crate::{Blob, Checkpoint, Fault, OpenFile, StoredTensor, View, checkpoint, limits};

/// Reads the one that runs from `start` to the file's end, which is 8 bytes away at least.
pub(crate) fn read(file: &OpenFile, start: u64, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let mut length = [0; 8];
    file.read_at(start, &mut length)?;
    let header_len = u64::from_le_bytes(length);
    let available = file.size - start - 8;
    if header_len > limits::SAFETENSORS_HEADER {
        return Err(match header_len > available {
            true => Fault::malformed(format!("its header claims {}, more than the file holds", bytes(header_len))),
            false => limits::exceeded("its safetensors header", bytes(limits::SAFETENSORS_HEADER)),
        });
    }
    if header_len > available {
        return Err(Fault::truncated(header_len - available, "it ends inside its header"));
    }
    let metadata = parse(&file.bytes(start + 8, header_len)?)?;

    let notes: BTreeMap<_, _> = metadata.metadata().iter().flatten().collect();
    checkpoint.metadata = Value::map(notes.into_iter().map(|(key, text)| (key.as_str(), text.as_str().into())));
    let mut entries: Vec<_> = metadata.tensors().into_iter().collect();
    entries.sort_unstable_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let (data_start, data_len) = (start + 8 + header_len, available - header_len);
    checkpoint.tensors.reserve(entries.len());
    checkpoint.blobs.reserve(entries.len());
    for (name, info) in entries {
        let mut tensor = describe(name, info)?;
        let (start, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
        if end <= data_len {
            tensor.view = Some(View::row_major(checkpoint.blobs.len(), &tensor.shape));
            checkpoint.blobs.push(Blob::plain(data_start + start, end - start));
        }
        checkpoint.tensors.push(tensor);
    }

    match metadata.data_len() as u64 {
        declared if declared > data_len => {
            Err(Fault::truncated(declared - data_len, "its header lists more data than follows"))
        }
        declared if declared < data_len => {
            Err(Fault::malformed(format!("{} bytes follow its last tensor", grouped(data_len - declared))))
        }
        _ => Ok(()),
    }
}

fn parse(header: &[u8]) -> Result<Metadata, Fault> {
    serde_json::from_slice(header).map_err(|error| explain(header, &error))
}

fn describe(name: String, info: &TensorInfo) -> Result<StoredTensor, Fault> {
    let mut shape: Vec<u64> = info.shape.iter().map(|&size| size as u64).collect();
    if shape.len() > limits::DIMENSIONS {
        return Err(limits::exceeded(&format!("the rank of {name}"), limits::DIMENSIONS));
    }
    if checkpoint::numel(&shape).is_none() {
        return Err(Fault::malformed(format!("the shape of {name}, {shape:?}, overflows")));
    }
    let dtype = match info.dtype {
        Stored::BOOL => Dtype::Bool,
        Stored::U8 => Dtype::U8,
        Stored::I8 => Dtype::I8,
        Stored::U16 => Dtype::U16,
        Stored::I16 => Dtype::I16,
        Stored::U32 => Dtype::U32,
        Stored::I32 => Dtype::I32,
        Stored::U64 => Dtype::U64,
        Stored::I64 => Dtype::I64,
        Stored::F16 => Dtype::F16,
        Stored::BF16 => Dtype::BF16,
        Stored::F32 => Dtype::F32,
        Stored::F64 => Dtype::F64,
        Stored::C64 => Dtype::Complex64,
        Stored::F8_E4M3 => Dtype::F8E4M3Fn,
        Stored::F8_E5M2 => Dtype::F8E5M2,
        Stored::F8_E4M3FNUZ => Dtype::F8E4M3Fnuz,
        Stored::F8_E5M2FNUZ => Dtype::F8E5M2Fnuz,
        Stored::F8_E8M0 => Dtype::F8E8M0Fnu,
        // PyTorch counts pairs of 4-bit floats, where the header counts single ones.
        Stored::F4 if let Some(last) = shape.last_mut().filter(|last| last.is_multiple_of(2)) => {
            *last /= 2;
            Dtype::F4E2M1FnX2
        }
        _ => {
            shape = vec![(info.data_offsets.1 - info.data_offsets.0) as u64];
            Dtype::Bits8
        }
    };
    let role = (dtype == Dtype::Bits8).then_some(Role::PackedBits);
    Ok(StoredTensor { name, dtype, shape, role, ..StoredTensor::default() })
}

/// The crate's own errors often name no tensor, so look for the entry at fault.
fn explain(header: &[u8], error: &serde_json::Error) -> Fault {
    let (mut json, mut is_first) = (Jiter::new(header), true);
    let entries = std::iter::from_fn(|| {
        let key = if std::mem::take(&mut is_first) { json.next_object() } else { json.next_key() };
        let name = key.ok()??.to_owned();
        let start = json.current_index();
        json.next_skip().ok().map(|()| (name, &header[start..json.current_index()]))
    });
    let culprit = entries.filter(|(name, _)| name != "__metadata__").find_map(|(name, entry)| {
        let info: TensorInfo = match serde_json::from_slice(entry).and_then(serde_json::from_value) {
            Ok(info) => info,
            Err(error) => return Some(format!("the header entry of {name} is invalid: {error}")),
        };
        let bits = info.shape.iter().try_fold(info.dtype.bitsize(), |bits, &size| bits.checked_mul(size));
        let (start, end) = info.data_offsets;
        (bits.map(|bits| bits / 8) != end.checked_sub(start))
            .then(|| format!("{name} is {} {:?}, which does not fit its bytes {start}..{end}", info.dtype, info.shape))
    });
    Fault::Malformed(culprit.unwrap_or_else(|| format!("its safetensors header is invalid: {error}")))
}
