use ckpt_audit_sdk::{Finding, Parameter, Report, Result, Rule, Run, Tensor};

pub const RULE: Rule = Rule::new(
    "tied-weights",
    "Weights that the config ties were saved with different values",
    "When the config ties the head to the embedding, a head that was trained or merged apart from it is replaced as \
     the model loads in transformers 4 and in most inference servers.\n\n\
     This is a warning. A tied head that was not saved, or that is the embedding rounded to another dtype, is \
     healthy. An untied head that was not saved is a config-mismatch.\n\n\
     Set tie_word_embeddings to false in config.json.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let models = &run.plan().models;
    if models.iter().all(|model| model.class.is_empty()) {
        report.inapplicable(&RULE, "no model of transformers' own with its config.json");
    }
    let saved = |parameter: &Parameter| if let [only] = parameter.tensors[..] { run.tensors().get(only) } else { None };
    for model in models {
        let tied = |parameter: &Parameter| Some((saved(parameter)?, saved(model.parameters.get(parameter.tied_to?)?)?));
        for (head, embedding) in model.parameters.iter().filter_map(tied) {
            if differ(run, head, embedding)? {
                let message = format!("config.json ties {} to {}, but their values differ", head.name, embedding.name);
                let fix = "set tie_word_embeddings to false in config.json, so that both are loaded";
                let finding = Finding::warning(&RULE, message).fix(fix).tensors([head, embedding]);
                report.add(finding.file(&run.files()[model.config]));
                break;
            }
        }
    }
    Ok(())
}

fn differ(run: &Run, head: &Tensor, embedding: &Tensor) -> Result<bool> {
    const STEP: u64 = 1 << 18;
    let is_comparable = |tensor: &Tensor| tensor.dtype.is_float() && tensor.stats.is_some();
    if head.shape != embedding.shape || !is_comparable(head) || !is_comparable(embedding) {
        return Ok(false);
    }
    // One may be the other rounded to a narrower dtype.
    let slack = if head.dtype == embedding.dtype { 0.0 } else { 1.0 / 128.0 };
    if slack == 0.0 && head.stats == embedding.stats {
        return Ok(false);
    }
    for first in (0..head.numel()).step_by(STEP as usize) {
        let range = first..head.numel().min(first + STEP);
        let (ours, theirs) = (run.values(head, range.clone())?, run.values(embedding, range)?);
        if ours.iter().zip(theirs).any(|(a, b)| (a - b).abs() > slack * a.abs().max(1e-4)) {
            return Ok(true);
        }
    }
    Ok(false)
}
