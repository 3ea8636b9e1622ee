//! What kind of file holds the damage, since that decides what can be done about it.

use ckpt_audit_sdk::{Role, Run, Tensor};

/// Words in the names of what an encoder gave for one example, as trainers of diffusion models cache it.
const CACHED: [&str; 10] =
    ["latent", "latents", "embeds", "hidden", "pooled", "pool", "features", "pixel", "t5", "conds"];

/// Whether these tensors lie in a cache of data: it has no module's parameter, and is named as an encoder's output.
pub fn is_cached_data(run: &Run, tensors: &[&Tensor]) -> bool {
    let is_parameter = |it: &Tensor| it.position.is_some() || it.key().contains('.');
    let is_named = |it: &&Tensor| {
        let names = format!("{} {}", it.name, run.files()[it.file].name()).to_lowercase();
        names.split(|c: char| !c.is_alphanumeric()).any(|word| CACHED.contains(&word))
    };
    !run.subjects().any(is_parameter) && tensors.iter().all(is_named)
}

pub const ENCODE_AGAIN: &str = "this is cached data, and no model: delete it and encode it again in float32 or bfloat16, \
    since encoders such as SDXL's autoencoder overflow float16";

/// Whether the subject is a model to load and no save of a run, so that there may be no earlier one to go back to.
pub fn is_export(run: &Run) -> bool {
    let is_of_run = !run.history().log.is_empty() || !run.history().moves.is_empty() || !run.history().is_last;
    !is_of_run
        && (run.file_named("config.json").is_some() || run.files().iter().any(|file| file.format == "gguf"))
        && run.file_named("training_args.bin").is_none()
        && run.subjects().all(|tensor| tensor.position.is_none())
}

/// The scales of these codes that have a 0. Dividing a block of zeros by its scale gives NaN.
pub fn zero_scales<'a>(run: &'a Run, codes: &[&Tensor]) -> Vec<&'a Tensor> {
    let modules: Vec<_> =
        codes.iter().filter(|it| it.dtype.is_float8()).filter_map(|it| it.name.strip_suffix("weight")).collect();
    let has_zero = |it: &&Tensor| it.role == Role::QuantizationScale && it.stats.is_some_and(|stats| stats.zeros > 0);
    run.tensors().iter().filter(has_zero).filter(|scale| modules.iter().any(|it| scale.name.starts_with(it))).collect()
}
