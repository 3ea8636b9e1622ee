//! Extreme values that healthy models hold on purpose.

use ckpt_audit_sdk::{Dtype, Role, Stats, Tensor};

const METRICS: &[&str] = &[
    "loss",
    "metric",
    "metrics",
    "score",
    "error",
    "psnr",
    "ssim",
    "fid",
    "wer",
    "cer",
    "bleu",
    "mse",
    "rmse",
    "mae",
    "auc",
    "acc",
    "accuracy",
    "ppl",
    "perplexity",
];
/// Words in the names of the tables that diffusion models compute from their betas.
const SCHEDULES: &[&str] =
    &["alphas", "betas", "sigmas", "cumprod", "posterior", "snr", "snrs", "logsnr", "lvlb", "lambdas", "schedule"];

fn last_word(tensor: &Tensor) -> &str {
    tensor.key().rsplit('.').next().unwrap_or_default()
}

/// An additive mask hides positions with minus infinity. NaN is never meant.
pub fn is_mask(tensor: &Tensor, stats: &Stats) -> bool {
    let word = last_word(tensor);
    let is_named = tensor.role == Role::Buffer && (word.contains("mask") || word.contains("bias"));
    let is_grid = tensor.shape.len() >= 2 && !word.contains("weight") && stats.finite > 0;
    let is_square = matches!(tensor.shape[..], [.., rows, columns] if rows == columns);
    let looks_like_one = is_grid && stats.neg_inf * 10 >= tensor.numel() && (is_square || stats.zeros == stats.finite);
    stats.nan + stats.pos_inf == 0 && (is_named || looks_like_one)
}

/// A mask that hides positions with one very negative number, among zeros.
pub fn is_finite_mask(tensor: &Tensor, stats: &Stats) -> bool {
    let hidden = (stats.finite - stats.zeros) as f64 / stats.finite as f64;
    !last_word(tensor).contains("weight") && stats.max <= 0.0 && (stats.mean / stats.min - hidden).abs() < 1e-3
}

/// Counters, sums and timestamps, which grow without bound.
pub fn is_record(tensor: &Tensor) -> bool {
    let word = last_word(tensor);
    let is_beside_model = !tensor.key().contains('.') && (tensor.numel() == 1 || tensor.dtype == Dtype::F64);
    let is_named =
        word.split('_').any(|part| matches!(part, "count" | "counts" | "num" | "steps" | "total" | "seen" | "sum"));
    !word.contains("weight") && (is_beside_model || is_named)
}

/// A running minimum, maximum or best score starts at infinity, and stays there until something is observed.
pub fn is_unused_tracker(tensor: &Tensor, stats: &Stats) -> bool {
    let is_named = last_word(tensor).split('_').any(|part| matches!(part, "min" | "max" | "best"));
    stats.nan == 0 && is_named && tensor.position.is_none() && (stats.finite == 0 || tensor.role == Role::Buffer)
}

/// A measure of the model that is saved with it. Some begin or end at infinity, as PSNR does for a perfect image.
pub fn is_metric(tensor: &Tensor) -> bool {
    let (name, word) = (tensor.name.to_ascii_lowercase(), last_word(tensor).to_ascii_lowercase());
    let is_learned =
        ["weight", "bias", "scale", "logvar", "log_var", "running_"].iter().any(|part| word.contains(part));
    let is_named = word.split('_').any(|part| METRICS.contains(&part))
        || name.split(['.', '/', '_']).any(|part| matches!(part, "metric" | "metrics"));
    is_named && !is_learned && tensor.shape.len() < 2 && tensor.position.is_none() && tensor.role != Role::Gradient
}

/// A noise schedule that ends in pure noise, or begins with none, divides by zero at that end.
pub fn is_noise_schedule(tensor: &Tensor, stats: &Stats) -> bool {
    let word = last_word(tensor);
    let is_named = word.split('_').any(|part| SCHEDULES.contains(&part)) || word.ends_with("loss_weight");
    let is_table = tensor.shape.iter().filter(|&&size| size > 1).count() == 1 && tensor.position.is_none();
    is_named && is_table && stats.finite > stats.non_finite() && stats.non_finite() <= (tensor.numel() / 20).max(2)
}
