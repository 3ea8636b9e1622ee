//! Whether a model's codes, scales and `quantization_config` go together.

use std::collections::{HashMap, HashSet};

use ckpt_audit_sdk::text::fold_names;
use ckpt_audit_sdk::{Finding, Model, Role, Run, Tensor, Value};

use crate::{config_mismatch, zeroed};

/// Methods whose config means that the saved weights are codes. Others quantize as they load, or only the cache.
const STORED_AS_CODES: [&str; 9] =
    ["bitsandbytes", "gptq", "awq", "fp8", "fbgemm_fp8", "mxfp4", "aqlm", "eetq", "auto-round"];

fn is_codes(tensor: &Tensor) -> bool {
    tensor.role == Role::PackedBits || tensor.dtype.is_float8() && tensor.role == Role::Weight
}

pub fn against_config(run: &Run, model: &Model) -> Option<Finding> {
    without_config(run, model).or_else(|| without_codes(run, model))
}

/// Without it, codes are cast to floats as if they were weights, and their scales are dropped.
fn without_config(run: &Run, model: &Model) -> Option<Finding> {
    let config = &run.files()[model.config].metadata;
    let mut keys = [config, config.get("text_config")].into_iter().flat_map(|config| config.entries());
    let is_described =
        keys.any(|(key, value)| (key.contains("quant") || key.contains("compression")) && !value.is_null());
    let saved = model.parameters.iter().flat_map(|parameter| &parameter.tensors).map(|&index| &run.tensors()[index]);
    let codes: Vec<_> = saved.filter(|tensor| tensor.role == Role::PackedBits || tensor.dtype.is_float8()).collect();
    let drops_scales = model.strays.iter().any(|stray| run.tensors()[stray.tensor].role == Role::QuantizationScale);
    (!is_described && drops_scales && !codes.is_empty() && !config.has("auto_map")).then(|| {
        let names = fold_names(codes.iter().map(|tensor| &tensor.name));
        let message = format!(
            "config.json has no quantization_config, so the codes in {names} load as weights, without their scales"
        );
        Finding::error(&config_mismatch::RULE, message)
            .fix("restore quantization_config, or dequantize the model before saving")
            .tensors(codes)
    })
}

fn without_codes(run: &Run, model: &Model) -> Option<Finding> {
    let config = run.files()[model.config].metadata.get("quantization_config");
    let is_on = |key: &str| config.get(key) == &Value::Bool(true);
    let method = match config.get("quant_method").as_str().map(str::to_lowercase) {
        Some(method) if STORED_AS_CODES.contains(&method.as_str()) && !is_on("dequantize") => method,
        Some(method) if config.get("quantization_status").as_str() == Some("compressed") => {
            let mut groups = config.get("config_groups").entries().iter();
            groups.any(|(_, group)| !group.get("weights").is_null()).then_some(method)?
        }
        None if is_on("load_in_4bit") || is_on("load_in_8bit") => STORED_AS_CODES[0].to_owned(),
        _ => return None,
    };
    let own = || run.tensors().iter().filter(|tensor| tensor.origin == model.origin && tensor.position.is_none());
    let is_plain = |it: &Tensor| {
        !is_codes(it) && it.role != Role::QuantizationScale && (it.dtype.is_float() || it.role != Role::Weight)
    };
    let is_adapter = model.origin == ckpt_audit_sdk::Origin::Subject && !run.plan().adapter.modules.is_empty();
    let matrix = own().find(|it| it.role == Role::Weight && it.shape.len() == 2)?;
    (own().all(is_plain) && run.is_whole(model.origin) && !is_adapter && run.captured_step().is_none()).then(|| {
        let message = format!(
            "config.json's quantization_config says {method}, and the weights are plain {} with no codes or scales, so \
             loading fails or leaves the quantized layers empty",
            matrix.dtype
        );
        let fix = "remove quantization_config from config.json, or quantize the model and save it again";
        Finding::error(&config_mismatch::RULE, message).fix(fix).evidence("quant_method", method)
    })
}

/// A scale of 0 is right for weights that are all 0, whose codes are then all alike.
pub fn zero_scales(run: &Run) -> Option<Finding> {
    let module = |name: &'_ str| name.split_once(".weight").or_else(|| name.rsplit_once('.')).map(|it| it.0.to_owned());
    let is_zero = |it: &&Tensor| {
        let is_factor = ["scale", "absmax", "scb"]
            .iter()
            .any(|word| it.key().to_lowercase().rsplit('.').next().is_some_and(|last| last.contains(word)));
        it.role == Role::QuantizationScale
            && is_factor
            && it.dtype.is_float()
            && it.is_all_zero()
            && !it.name.contains("nested")
    };
    let mut zero: Vec<_> = run.tensors().iter().filter(is_zero).collect();
    let codes: HashMap<_, _> = run
        .tensors()
        .iter()
        .filter(|it| !zero.is_empty() && is_codes(it) && !it.name.contains("zeros"))
        .map(|it| (module(&it.name), it))
        .collect();
    // Codes that are NaN are `nan-scan`'s to report, with this as their cause.
    let has_values = |codes: &&Tensor| codes.stats.is_none_or(|stats| stats.min < stats.max && stats.non_finite() == 0);
    // A block of zeros is its scale's two bytes and one code.
    let has_blocks_with_values = |codes: &Tensor| {
        let first = run.values(codes, 0..codes.numel().min(4096)).unwrap_or_default();
        first.iter().map(|byte| byte.to_bits()).collect::<HashSet<_>>().len() > 4
    };
    zero.retain(|scale| {
        let own = codes.get(&module(&scale.name)).copied().filter(has_values);
        own.is_some_and(|codes| !zeroed::is_inside_blocks(run, scale) || has_blocks_with_values(codes))
    });
    let names = fold_names(zero.iter().map(|scale| &scale.name));
    let message = format!("the quantization scale is 0 in {names}, so those layers give zeros, or divide by it");
    let fix = "quantize again, with calibration data that reaches every layer and expert";
    (!zero.is_empty()).then(|| Finding::error(&zeroed::RULE, message).fix(fix).tensors(zero))
}
