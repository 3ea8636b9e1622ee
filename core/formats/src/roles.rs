//! What each tensor is for, from the structure around it and from the names that libraries use.

mod optimizer;

use ckpt_audit_sdk::{Dtype, Role, Value};

use crate::{Checkpoint, StoredTensor, quantized};
pub use optimizer::{SavedOptimizer, saved_optimizers};

const BOOKKEEPING: &[&str] = &[
    "loss", "losses", "best", "score", "scores", "metric", "metrics", "acc", "accuracy", "ppl", "rng", "step", "epoch",
    "lr", "min", "max",
];

pub(crate) fn assign(checkpoint: &mut Checkpoint) {
    let file_name = checkpoint.name();
    let Checkpoint { metadata, tensors, .. } = checkpoint;
    optimizer::label(metadata);
    for optimizer in saved_optimizers(metadata) {
        for (position, state) in optimizer.states.iter().flatten().enumerate() {
            state.walk(&mut |_, node| {
                if let Value::Tensor(index) = node {
                    let tensor = &mut tensors[*index];
                    tensor.position = Some(position as u64);
                    tensor.role = Some(optimizer_role(last_word(&tensor.name), tensor.dtype).unwrap_or(Role::Other));
                }
            });
        }
    }

    let stem =
        file_name.split('.').next().unwrap_or_default().trim_end_matches(|c: char| c == '_' || c.is_ascii_digit());
    let is_bookkeeping = ["rng_state", "random_states", "scheduler", "scaler", "training_args"].contains(&stem);
    for tensor in tensors {
        let role = match tensor.role {
            _ if tensor.dtype == Dtype::F4E2M1FnX2 => Role::PackedBits,
            Some(role) => role,
            None if is_bookkeeping => Role::Other,
            None => role_by_name(tensor),
        };
        tensor.role = Some(role);
    }
    quantized::pair_codes_and_scales(std::slice::from_mut(checkpoint));
}

pub(crate) fn last_word(name: &str) -> &str {
    name.rsplit(['/', '.']).next().unwrap_or(name)
}

fn optimizer_role(word: &str, dtype: Dtype) -> Option<Role> {
    Some(match word {
        "state1" | "state2" if !dtype.is_float() => Role::PackedBits,
        "codes" => Role::PackedBits,
        "exp_avg" | "momentum_buffer" | "grad_avg" | "state1" => Role::FirstMoment,
        "exp_avg_sq" | "max_exp_avg_sq" | "exp_avg_sq_row" | "exp_avg_sq_col" | "exp_avg_var" | "square_avg"
        | "state2" | "row_var" | "col_var" | "variance" | "sum" | "acc_delta" | "exp_inf" => Role::SecondMoment,
        "qmap1" | "qmap2" | "absmax1" | "absmax2" | "qmap" | "scale" => Role::QuantizationScale,
        "master_param" | "master_weight" | "fp32_param" => Role::MasterCopy,
        _ => return None,
    })
}

fn role_by_name(tensor: &StoredTensor) -> Role {
    let name = tensor.name.to_ascii_lowercase();
    let word = last_word(&name);
    let containers = name.rsplit_once('/').map_or("", |(containers, _)| containers);
    let inside = |wanted: &[&str]| containers.split('/').any(|container| wanted.contains(&container));
    let has_part = |wanted: &[&str]| word.split('_').any(|part| wanted.contains(&part));

    if let Some(role) = optimizer_role(word, tensor.dtype).filter(|_| word.contains("avg") || word == "momentum_buffer")
    {
        return role;
    }
    // PaddleNLP's unified checkpoints are safetensors, with names such as `fc.weight/moment1_0`.
    match word {
        "moment1_0" => return Role::FirstMoment,
        "moment2_0" => return Role::SecondMoment,
        "beta1_pow_acc_0" | "beta2_pow_acc_0" => return Role::Other,
        _ => {}
    }
    // Megatron puts the kind of state before its parameter's name.
    if let Some((_, rest)) = name.split_once("optimizer.state.")
        && let Some(role) = rest.split_once('.').and_then(|(kind, _)| optimizer_role(kind, tensor.dtype))
    {
        return role;
    }
    if inside(&[
        "single_partition_of_fp32_groups",
        "fp32_flat_groups",
        "fp32_groups_flat",
        "fp32_groups",
        "fp32_from_fp16_params",
        "master_params",
        "master_weights",
    ]) {
        return Role::MasterCopy;
    }
    if matches!(word, "grad" | "grads") || inside(&["grad", "grads", "gradients"]) {
        return Role::Gradient;
    }
    match word {
        _ if let Some(role) = quantized::role_by_word(word, tensor.dtype) => role,
        _ if inside(&[
            "callbacks",
            "loops",
            "metrics",
            "history",
            "hyper_parameters",
            "hparams",
            "args",
            "config",
            "param_groups",
        ]) || inside(&["scaler", "grad_scaler", "scheduler", "lr_scheduler", "lr_schedulers"]) =>
        {
            Role::Other
        }
        "weight" if tensor.dtype.is_float() => Role::Weight,
        "running_mean"
        | "running_var"
        | "num_batches_tracked"
        | "inv_freq"
        | "cos_cached"
        | "sin_cached"
        | "masked_bias"
        | "min_val"
        | "max_val"
        | "min_vals"
        | "max_vals" => Role::Buffer,
        // GPT-2 calls its causal mask `attn.bias`.
        "bias" if matches!(tensor.shape[..], [1, 1, rows, columns] if rows == columns && rows > 1) => Role::Buffer,
        _ if word.ends_with("mask") || word.ends_with("masks") => Role::Buffer,
        // A model's tensors have dotted keys; these are what a training loop saves beside them.
        _ if !name[containers.len()..].contains('.') && tensor.shape.len() < 2 && has_part(BOOKKEEPING) => Role::Other,
        _ if tensor.dtype.is_float() || tensor.dtype.is_complex() => Role::Weight,
        _ if name.contains('.') || word.ends_with("_ids") => Role::Buffer,
        _ => Role::Other,
    }
}
