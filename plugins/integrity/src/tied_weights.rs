use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run, Tensor};

use crate::model::Model;

pub const RULE: Rule = Rule::new(
    "tied-weights",
    "The output head does not fit tie_word_embeddings",
    "When the config ties the head to the embedding, a head that was trained or merged apart from it can be \
     replaced as the model loads. When the config unties them and no head was saved, the model gets a random one.\n\n\
     Either is a warning. A tied head that was not saved, or that is the embedding rounded to another dtype, is \
     healthy.\n\n\
     Set tie_word_embeddings in config.json to match the weights.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let decoders = Model::all(run).filter(Model::is_decoder);
    let decoders: Vec<_> = decoders.filter_map(|model| Some((model.embedding()?, model))).collect();
    if decoders.is_empty() {
        report.inapplicable(&RULE, "no causal language model with its config.json");
    }
    for (embedding, model) in decoders {
        let ties_by_default = model.model_type == "gpt2" || model.model_type.starts_with("gemma");
        let is_tied = model.config.get("tie_word_embeddings").as_bool().or(ties_by_default.then_some(true));
        let has_any_head = model.tensors.iter().any(|tensor| tensor.name.contains("lm_head"));
        let finding = match (is_tied, model.ending("lm_head.weight")) {
            (Some(true), Some(head)) if differ(run, head, embedding)? => Finding::warning(
                &RULE,
                format!("config.json ties {} to {}, but their values differ", head.name, embedding.name),
            )
            .fix("set tie_word_embeddings to false in config.json, so that both are loaded")
            .tensors([head, embedding]),
            (Some(false), None) if model.is_whole && !has_any_head && (model.is_llama_like() || ties_by_default) => {
                Finding::warning(
                    &RULE,
                    "config.json unties the head, but no lm_head.weight was saved, so it will load as random",
                )
                .fix("set tie_word_embeddings to true in config.json if the model was trained so, or save the head")
            }
            _ => continue,
        };
        report.add(finding.file(model.config_file));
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
