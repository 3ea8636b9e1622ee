//! Weights that bitsandbytes saved, read as float32 a few rows at a time.

use std::collections::HashMap;
use std::ops::Range;

use ckpt_audit_formats::json;
use ckpt_audit_replay::{Quantization, Source};
use ckpt_audit_sdk::{Dtype, Origin, Tensor, Value};

use crate::supplier::StoredTensors;

/// The last parts of names that only other quantizers write.
const OTHER_LAYOUTS: [(&str, &str); 7] = [
    ("qweight", "GPTQ or AWQ"),
    ("weight_packed", "compressed-tensors"),
    ("weight_scale", "FP8 or int8 with a weight_scale"),
    ("weight_scale_inv", "block FP8"),
    ("W_q", "HQQ"),
    ("codebooks", "AQLM"),
    ("_packed_params", "PyTorch's own quantization"),
];
/// A quant state is a line of JSON.
const MOST_STATE_BYTES: u64 = 1 << 16;

/// One weight's codes, and what turns them into values.
pub struct Quantized<'a> {
    pub kind: Quantization,
    pub shape: Vec<u64>,
    codes: Codes<'a>,
    scales: Scales<'a>,
}

/// Each value is its code's entry in `table`, times the scale of its block.
struct Codes<'a> {
    tensor: &'a Tensor,
    table: Vec<f32>,
    block: u64,
}

enum Scales<'a> {
    Plain(&'a Tensor),
    /// Double quantization: the scales are 8-bit codes themselves, around an offset.
    Nested {
        codes: Codes<'a>,
        scales: &'a Tensor,
        offset: f32,
    },
}

/// Every quantized weight, by its place in the tensor table. The error says what is wrong with which.
pub fn find<'a>(
    tensors: &'a [Tensor],
    stored: &StoredTensors,
) -> Result<HashMap<usize, Quantized<'a>>, (usize, String)> {
    let named: HashMap<_, _> = tensors.iter().map(|tensor| ((tensor.origin, tensor.name.as_str()), tensor)).collect();
    let mut found = HashMap::new();
    for tensor in tensors.iter().filter(|tensor| tensor.position.is_none()) {
        let last = tensor.name.rsplit('.').next().unwrap_or_default();
        if let Some((_, layout)) = OTHER_LAYOUTS.iter().find(|(name, _)| *name == last) {
            let cause = format!(
                "{} is in the layout of {layout}, which replay does not implement; \
                 replay the model that it was quantized from",
                tensor.name
            );
            return Err((tensor.file, cause));
        } else if let Some(module) = tensor.name.strip_suffix("weight") {
            let parts = Parts { named: &named, stored, origin: tensor.origin, module };
            let explain = |cause| (tensor.file, format!("the quantized {} {cause}; save the model again", tensor.name));
            found.extend(parts.quantized(tensor).map_err(explain)?.map(|weight| (tensor.index, weight)));
        }
    }
    Ok(found)
}

/// The tensors saved beside one module's weight.
struct Parts<'a, 'b> {
    named: &'b HashMap<(Origin, &'a str), &'a Tensor>,
    stored: &'b StoredTensors<'b>,
    origin: Origin,
    module: &'a str,
}

impl<'a> Parts<'a, '_> {
    fn quantized(&self, weight: &'a Tensor) -> Result<Option<Quantized<'a>>, String> {
        let state = |kind: &str| self.find(&format!("weight.quant_state.bitsandbytes__{kind}"));
        match (state("nf4"), state("fp4"), &weight.shape[..]) {
            (Some(state), ..) => self.four_bit(Quantization::Nf4, weight, state).map(Some),
            (_, Some(state), _) => self.four_bit(Quantization::Fp4, weight, state).map(Some),
            (_, _, &[rows, width]) if weight.dtype == Dtype::I8 && width > 0 && self.find("SCB").is_some() => {
                if self.find("weight_format").and_then(|format| format.stats).is_some_and(|format| format.max != 0.0) {
                    return Err("is tiled for one kind of GPU, which replay does not implement".to_owned());
                }
                let table = (0..=u8::MAX).map(|code| f32::from(code as i8) / 127.0).collect();
                let (codes, scales) = (Codes { tensor: weight, table, block: width }, self.floats("SCB", rows)?);
                Ok(Some(Quantized {
                    kind: Quantization::Int8,
                    shape: vec![rows, width],
                    codes,
                    scales: Scales::Plain(scales),
                }))
            }
            _ => Ok(None),
        }
    }

    fn four_bit(&self, kind: Quantization, weight: &'a Tensor, state: &Tensor) -> Result<Quantized<'a>, String> {
        let text = read_bytes(self.stored, state, 0..size_of(state).min(MOST_STATE_BYTES))?;
        let state = json::parse(&String::from_utf8_lossy(&text)).map_err(|_| "has a quant state that is not JSON")?;
        let shape: Vec<_> = state.get("shape").items().iter().filter_map(Value::as_u64).collect();
        let count = shape.iter().fold(1u64, |count, &size| count.saturating_mul(size));
        if count.div_ceil(2) != size_of(weight) {
            return Err(format!("has {} bytes for the shape {shape:?}", size_of(weight)));
        }
        let codes = |tensor, table: &str, entries, block: &str| {
            let block = state.get(block).as_u64().filter(|&size| size > 0).ok_or(format!("has no {block}"))?;
            let table = read_floats(self.stored, self.floats(table, entries)?, 0..entries)?;
            Ok::<_, String>(Codes { tensor, table, block })
        };
        let own = codes(weight, "weight.quant_map", 16, "blocksize")?;
        let blocks = count.div_ceil(own.block);
        let scales = match state.get("nested_offset").as_f64() {
            None => Scales::Plain(self.floats("weight.absmax", blocks)?),
            Some(offset) => {
                let absmax = self.sized("weight.absmax", blocks, |dtype| dtype == Dtype::U8)?;
                let codes = codes(absmax, "weight.nested_quant_map", 256, "nested_blocksize")?;
                let scales = self.floats("weight.nested_absmax", blocks.div_ceil(codes.block))?;
                Scales::Nested { codes, scales, offset: offset as f32 }
            }
        };
        Ok(Quantized { kind, shape, codes: own, scales })
    }

    fn find(&self, name: &str) -> Option<&'a Tensor> {
        self.named.get(&(self.origin, format!("{}{name}", self.module).as_str())).copied()
    }

    fn floats(&self, name: &str, count: u64) -> Result<&'a Tensor, String> {
        self.sized(name, count, Dtype::is_float)
    }

    fn sized(&self, name: &str, count: u64, fits: fn(Dtype) -> bool) -> Result<&'a Tensor, String> {
        match self.find(name) {
            Some(tensor) if tensor.numel() == count && fits(tensor.dtype) => Ok(tensor),
            Some(tensor) => {
                Err(format!("needs {count} values in {name}, which is {} {:?}", tensor.dtype, tensor.shape))
            }
            None => Err(format!("lacks its {name}")),
        }
    }
}

impl Quantized<'_> {
    /// Fills `out` with the values from element `first` on.
    pub fn read(&self, stored: &StoredTensors, first: u64, out: &mut [f32]) -> Result<(), String> {
        let blocks = self.codes.blocks(&(first..first + out.len() as u64));
        let scales = match &self.scales {
            Scales::Plain(scales) => read_floats(stored, scales, blocks)?,
            Scales::Nested { codes, scales, offset } => {
                let outer = read_floats(stored, scales, codes.blocks(&blocks))?;
                let mut scales = vec![0.0; (blocks.end - blocks.start) as usize];
                codes.read(stored, blocks.start, &outer, &mut scales)?;
                scales.into_iter().map(|scale| scale + offset).collect()
            }
        };
        self.codes.read(stored, first, &scales, out)
    }
}

impl Codes<'_> {
    fn blocks(&self, elements: &Range<u64>) -> Range<u64> {
        elements.start / self.block..elements.end.div_ceil(self.block)
    }

    /// `scales` are those of the elements' blocks.
    fn read(&self, stored: &StoredTensors, first: u64, scales: &[f32], out: &mut [f32]) -> Result<(), String> {
        let (end, count) = (first + out.len() as u64, out.len());
        let decode = |(value, code): (&mut f32, u8)| *value = self.table[usize::from(code)];
        if self.table.len() == 16 {
            let bytes = read_bytes(stored, self.tensor, first / 2..end.div_ceil(2))?;
            let codes = bytes.into_iter().flat_map(|byte| [byte >> 4, byte & 15]);
            out.iter_mut().zip(codes.skip((first % 2) as usize)).for_each(decode);
        } else {
            out.iter_mut().zip(read_bytes(stored, self.tensor, first..end)?).for_each(decode);
        }
        let (head, rest) = out.split_at_mut(count.min((self.block - first % self.block) as usize));
        for (block, scale) in [head].into_iter().chain(rest.chunks_mut(self.block as usize)).zip(scales) {
            block.iter_mut().for_each(|value| *value *= scale);
        }
        Ok(())
    }
}

fn size_of(tensor: &Tensor) -> u64 {
    tensor.numel() * tensor.dtype.size() as u64
}

/// For FSDP's sake, codes may be stored as words of any dtype.
fn read_bytes(stored: &StoredTensors, tensor: &Tensor, wanted: Range<u64>) -> Result<Vec<u8>, String> {
    let word = tensor.dtype.size() as u64;
    let mut bytes = vec![0; (wanted.end.next_multiple_of(word) - wanted.start / word * word) as usize];
    stored.read(tensor.index, wanted.start / word, &mut bytes, None)?;
    bytes.drain(..(wanted.start % word) as usize);
    bytes.truncate((wanted.end - wanted.start) as usize);
    Ok(bytes)
}

fn read_floats(stored: &StoredTensors, tensor: &Tensor, wanted: Range<u64>) -> Result<Vec<f32>, String> {
    let mut values = vec![0.0; (wanted.end - wanted.start) as usize];
    stored.floats(tensor.index, wanted.start, &mut values).map(|()| values)
}
