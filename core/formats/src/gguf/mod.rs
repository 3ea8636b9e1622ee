//! GGUF: settings, a list of tensors, and then their bytes. A quantized tensor is listed as the bytes of its blocks,
//! and its scales as views into those.

mod header;
mod types;

use std::collections::{BTreeSet, HashSet};

use ckpt_audit_sdk::text::list;
use ckpt_audit_sdk::{Dtype, Role, Value};

use crate::{Blob, Checkpoint, Fault, OpenFile, StoredTensor, View, checkpoint, limits};
use header::Header;
use types::{Blocks, Type};

pub(crate) const MAGIC: &[u8] = b"GGUF";
const ALIGNMENT: u64 = 32;
const BYTES_PER_TENSOR: u64 = 1024;

struct Listed {
    name: String,
    shape: Vec<u64>,
    code: u32,
    offset: u64,
}

pub(crate) fn read(file: &OpenFile, checkpoint: &mut Checkpoint) -> Result<(), Fault> {
    let mut header = Header::new(file);
    let version = header.number(MAGIC.len()).and_then(|_| header.number(4))? as u32;
    header.is_big_endian = version & 0xffff == 0;
    match if header.is_big_endian { version.swap_bytes() } else { version } {
        2 | 3 => {}
        other @ 1..100 => {
            return Err(Fault::Refused(format!("it is GGUF of version {other}, and audit reads 2 and 3")));
        }
        other => return Err(Fault::malformed(format!("its GGUF version is {other}"))),
    }
    let (tensors, settings) = (header.number(8)?, header.number(8)?);
    if tensors.max(settings) > limits::GGUF_HEADER {
        return Err(Fault::malformed("its header counts more tensors or settings than any file has"));
    }
    checkpoint.metadata = Value::Map((0..settings).map(|_| header.setting()).collect::<Result<_, _>>()?);
    let mut listed: Vec<_> = (0..tensors).map(|_| read_listed(&mut header)).collect::<Result<_, _>>()?;
    let mut names = HashSet::new();
    if let Some(twice) = listed.iter().find(|tensor| !names.insert(&tensor.name)) {
        return Err(Fault::malformed(format!("it lists {} twice", twice.name)));
    }
    let alignment = match checkpoint.metadata.get("general.alignment") {
        Value::Null => Some(ALIGNMENT),
        given => given.as_u64().filter(|it| it.is_power_of_two() && *it <= u32::MAX.into()),
    };
    let start =
        header.position.next_multiple_of(alignment.ok_or(Fault::malformed("its alignment is no power of two"))?);

    listed.sort_by_key(|tensor| tensor.offset);
    let (mut end, mut unknown, mut unscaled) = (0, BTreeSet::new(), BTreeSet::new());
    for Listed { name, shape, code, offset } in listed {
        let mut tensor = StoredTensor { role: role_of(&name, &checkpoint.metadata), name, shape, ..Default::default() };
        let blocks = match Type::of(code) {
            Some(Type::Plain(dtype)) => {
                tensor.dtype = dtype;
                None
            }
            Some(Type::Blocks(blocks)) => Some(as_bytes(&mut tensor, blocks)?),
            None => {
                unknown.insert(code);
                checkpoint.tensors.push(tensor);
                continue;
            }
        };
        let bytes = start.checked_add(offset).zip(tensor.numel().checked_mul(tensor.dtype.size() as u64));
        let bytes = bytes.and_then(|(first, len)| Some(first..first.checked_add(len)?)).filter(|it| it.start >= end);
        let bytes = bytes.ok_or_else(|| Fault::malformed(format!("{} overlaps another tensor", tensor.name)))?;
        end = bytes.end;
        if end <= file.size {
            let view = View::row_major(checkpoint.blobs.len(), &tensor.shape);
            tensor.view = Some(View { big_endian: header.is_big_endian, ..view });
            checkpoint.blobs.push(Blob::plain(bytes.start, end - bytes.start));
        }
        let scales = blocks.as_ref().map_or(Vec::new(), |blocks| scales_of(&tensor, blocks));
        unscaled.extend(blocks.filter(|_| scales.is_empty()).map(|blocks| blocks.name));
        checkpoint.tensors.extend([tensor].into_iter().chain(scales));
    }
    checkpoint.unread.extend(unscaled.into_iter().map(|kind| format!("the scales of its {kind} tensors are not read")));
    match end.saturating_sub(file.size) {
        0 if unknown.is_empty() => Ok(()),
        0 => {
            Err(Fault::Refused(format!("it has tensors of ggml type {}, which audit does not know", list(unknown, 3))))
        }
        missing => Err(Fault::truncated(missing, "its header lists more data than follows")),
    }
}

fn read_listed(header: &mut Header) -> Result<Listed, Fault> {
    let (name, dimensions) = (header.text()?, header.number(4)?);
    header.budget.charge(BYTES_PER_TENSOR + 3 * name.len() as u64)?;
    let impossible = || Fault::malformed(format!("{name} has an impossible shape"));
    if dimensions > limits::DIMENSIONS as u64 {
        return Err(impossible());
    }
    let mut shape: Vec<_> = (0..dimensions).map(|_| header.number(8)).collect::<Result<_, _>>()?;
    // ggml names the innermost dimension first.
    shape.reverse();
    checkpoint::numel(&shape).ok_or_else(impossible)?;
    Ok(Listed { name, shape, code: header.number(4)? as u32, offset: header.number(8)? })
}

/// An importance matrix holds sums of activations, and a table of RoPE's factors may hold 1e30.
fn role_of(name: &str, settings: &Value) -> Option<Role> {
    match () {
        _ if settings.get("general.type").as_str() == Some("imatrix") => Some(Role::Other),
        _ => name.starts_with("rope_").then_some(Role::Buffer),
    }
}

/// Makes its rows the bytes of their blocks.
fn as_bytes(tensor: &mut StoredTensor, blocks: Blocks) -> Result<Blocks, Fault> {
    let row = tensor.shape.last_mut().filter(|row| row.is_multiple_of(blocks.values));
    let in_bytes = row.and_then(|row| (*row / blocks.values).checked_mul(blocks.bytes).map(|bytes| *row = bytes));
    (tensor.dtype, tensor.role) = (Dtype::U8, Some(Role::PackedBits));
    match in_bytes.and(checkpoint::numel(&tensor.shape)) {
        Some(_) => Ok(blocks),
        None => Err(Fault::malformed(format!("the rows of {} are no whole blocks of {}", tensor.name, blocks.name))),
    }
}

fn scales_of(codes: &StoredTensor, blocks: &Blocks) -> Vec<StoredTensor> {
    let scale = |&(name, dtype, at, count): &(&str, Dtype, u64, u64)| {
        let (size, mut shape) = (dtype.size() as u64, codes.shape.clone());
        shape.last_mut().into_iter().for_each(|row| *row /= blocks.bytes);
        let mut strides = View::row_major(0, &shape).strides;
        strides.iter_mut().for_each(|stride| *stride = stride.saturating_mul(blocks.bytes / size));
        if count > 1 {
            shape.push(count);
            strides.push(1);
        }
        let view = codes.view.as_ref().map(|view| View { offset: at / size, strides, ..*view });
        let (name, role) = (format!("{}/{name}", codes.name), Some(Role::QuantizationScale));
        StoredTensor { name, dtype, shape, role, view, ..StoredTensor::default() }
    };
    blocks.scales.iter().map(scale).collect()
}
