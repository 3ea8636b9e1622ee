use ckpt_audit_sdk::text::{count, fold_names};
use ckpt_audit_sdk::{Finding, Report, Result, Role, Rule, Run, Tensor};

pub const RULE: Rule = Rule::new(
    "placeholder-tensor",
    "Empty or flattened weights in a consolidated file",
    "Under ZeRO-3 and FSDP each rank holds a slice of the weights. Saving state_dict() without gathering them \
     writes tensors of shape [0], or flat slices, under the right names.\n\n\
     An empty weight or bias is an error, and so is a flat weight of a layer that always has a matrix. ZeRO's and \
     FSDP's own rank files are meant to look so, and are left alone.\n\n\
     Save again with the weights gathered, or rebuild them from the rank files.",
);

/// Modules whose weight is always a matrix.
const MATRICES: &[&str] = &[
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "embed_tokens",
    "lm_head",
    "lora_A",
    "lora_B",
];

pub fn is_placeholder(tensor: &Tensor) -> bool {
    let mut parts = tensor.key().rsplit('.');
    match (&tensor.shape[..], parts.next()) {
        _ if tensor.role != Role::Weight => false,
        ([0], Some("weight" | "bias")) => true,
        ([_], Some("weight")) => parts
            .find(|part| !matches!(*part, "default" | "base_layer"))
            .is_some_and(|module| MATRICES.contains(&module)),
        (_, last) => last.is_some_and(|last| last.ends_with("flat_param")),
    }
}

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let is_one_ranks = run.captured_step().is_some_and(|step| step.metadata.has("is_shard"));
    let is_sharded =
        |tensor: &Tensor| is_one_ranks || !tensor.parts.is_empty() || run.files()[tensor.file].name().contains("rank");
    let weights: Vec<_> = run.tensors().iter().filter(|t| t.role == Role::Weight && !is_sharded(t)).collect();
    if weights.is_empty() {
        report.inapplicable(&RULE, "no consolidated weights");
    }
    let hollow: Vec<_> = weights.into_iter().filter(|tensor| is_placeholder(tensor)).collect();
    if !hollow.is_empty() {
        let (state, fix) = match hollow.iter().all(|tensor| tensor.numel() == 0) {
            true => {
                ("empty", "set stage3_gather_16bit_weights_on_model_save, or rebuild the weights with zero_to_fp32.py")
            }
            false => ("flat", "save again with a full state dict (FSDP's FULL_STATE_DICT), or merge the rank files"),
        };
        let names = fold_names(hollow.iter().map(|tensor| &tensor.name));
        let message = format!(
            "{} saved {state}, as ZeRO-3 and FSDP leave them until they are gathered: {names}",
            count(hollow.len(), "weight")
        );
        report.add(Finding::error(&RULE, message).fix(fix).tensors(hollow));
    }
    Ok(())
}
