//! The layouts of quantized weights: which tensors are codes, and which are the scales that go with them.

use std::collections::HashSet;

use ckpt_audit_sdk::{Dtype, Role};

use crate::roles::last_word;
use crate::{Checkpoint, StoredTensor};

/// Codes, in GPTQ and AWQ, compressed-tensors, HQQ, EXL2 and torchao.
const CODES: &[&str] = &["qweight", "qzeros", "weight_packed", "w_q", "q_weight", "packed_weight", "quantized_data"];
/// Codes when they are integers. Float8 values under these names are numbers, and can be NaN.
const INTEGER_CODES: &[&str] = &["weight", "qdata", "_weight_qdata", "int_data", "_data", "codes"];
/// Scales, whatever lies beside them.
const SCALES: &[&str] = &["scb", "absmax", "quant_map", "nested_absmax", "nested_quant_map", "scales", "input_scale"];
/// Parts of the names of scales, which learned parameters have too: they count only beside codes.
const SCALE_WORDS: &[&str] =
    &["scale", "scales", "scalers", "scaler", "zero", "shift", "biases", "codebooks", "quantization", "qmap", "nf4"];

/// The role that a quantized layout gives a tensor whose name ends in this lower-case word.
pub(crate) fn role_by_word(word: &str, dtype: Dtype) -> Option<Role> {
    let is_integer = matches!(dtype, Dtype::I8 | Dtype::U8 | Dtype::I16 | Dtype::I32 | Dtype::U32);
    let is_scale = SCALES.contains(&word)
        || word.trim_start_matches('_').starts_with("weight_scale")
        || ["_scale_inv", "_global_scale"].iter().any(|end| word.ends_with(end))
        // MXFP4 keeps an exponent in a byte.
        || word.ends_with("_scales") && dtype == Dtype::U8;
    match () {
        _ if CODES.contains(&word) => Some(Role::PackedBits),
        _ if is_integer && INTEGER_CODES.contains(&word) => Some(Role::PackedBits),
        _ if word.ends_with("_blocks") && dtype == Dtype::U8 => Some(Role::PackedBits),
        _ => is_scale.then_some(Role::QuantizationScale),
    }
}

/// The name of the module that a tensor belongs to: `a.fc` for `a.fc.scale`, `a.fc.weight/scale` and `a.fc.qweight`.
fn module_of(name: &str) -> &str {
    let inner = [".weight.", ".weight/", "._packed_params"].iter().filter_map(|mark| name.find(mark)).min();
    &name[..inner.or(name.rfind(['.', '/'])).unwrap_or(0)]
}

fn key_of(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// Gives the roles that only a tensor's neighbours show. A shard can end between a weight and its scales, so these
/// are all the files of a checkpoint.
pub fn pair_codes_and_scales(files: &mut [Checkpoint]) {
    // bitsandbytes can pack 4-bit codes into floats, and then only their `quant_state` tells.
    let described = |tensor: &StoredTensor| Some(key_of(&tensor.name).split_once(".quant_state")?.0.to_owned());
    let packed: HashSet<_> = files.iter().flat_map(|file| &file.tensors).filter_map(described).collect();
    let mut quantized = HashSet::new();
    for tensor in files.iter_mut().flat_map(|file| &mut file.tensors).filter(|tensor| tensor.position.is_none()) {
        if packed.contains(key_of(&tensor.name)) {
            tensor.role = Some(Role::PackedBits);
        }
        if tensor.role == Some(Role::PackedBits) || tensor.role == Some(Role::Weight) && tensor.dtype.is_float8() {
            quantized.insert(module_of(&tensor.name).to_owned());
        }
    }
    if quantized.is_empty() {
        return;
    }
    for tensor in files.iter_mut().flat_map(|file| &mut file.tensors) {
        let word = last_word(&tensor.name).to_ascii_lowercase();
        let is_named = word.split('_').any(|part| SCALE_WORDS.contains(&part));
        // The scales of a quantized cache belong to the attention module, which has no codes of its own.
        let is_of_cache = matches!(word.as_str(), "k_scale" | "v_scale" | "kv_scale") && tensor.numel() == 1;
        if tensor.role == Some(Role::Weight) && (is_of_cache || is_named && quantized.contains(module_of(&tensor.name)))
        {
            tensor.role = Some(Role::QuantizationScale);
        }
    }
}
