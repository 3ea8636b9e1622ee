use std::collections::BTreeMap;

use ckpt_audit_sdk::text::{fold_names, split_layer};
use ckpt_audit_sdk::{Dtype, Finding, Report, Result, Rule, Run, Severity, Tensor};

use crate::trainables::{Trainables, weights};

pub const RULE: Rule = Rule::new(
    "odd-dtype",
    "A tensor's dtype differs from its siblings in other layers",
    "The same weight has one dtype in most layers and another in a few: a partial cast, or a merge of two checkpoints. \
     It causes dtype errors in the forward pass, or a quiet loss of precision.\n\n\
     This is a warning. Dtypes that differ by kind of tensor, \
     such as float32 norms or adapters in a half model, are healthy. Several last layers in float32 are a note, as \
     that is how a partly frozen model is trained.\n\n\
     Cast the odd tensors, or save the model again after one cast of the whole.",
);

pub fn check(run: &Run, _: &Trainables, report: &mut Report) -> Result<()> {
    let mut siblings: BTreeMap<_, Vec<(u64, &Tensor)>> = BTreeMap::new();
    let mut overall: BTreeMap<Dtype, usize> = BTreeMap::new();
    // Quantization leaves some layers out on purpose.
    for tensor in weights(run).filter(|tensor| !tensor.dtype.is_float8()) {
        *overall.entry(tensor.dtype).or_default() += 1;
        // In a plain Sequential, a linear layer's bias and a norm's have alike names and shapes.
        let is_comparable = |(_, _, after): &(_, _, &str)| tensor.shape.len() > 1 || after.matches('.').count() > 1;
        if let Some((before, layer, after)) = split_layer(tensor.key()).filter(is_comparable) {
            siblings
                .entry((tensor.origin, tensor.container(), before, after, &tensor.shape))
                .or_default()
                .push((layer, tensor));
        }
    }

    if siblings.values().all(|layers| layers.len() < 2) {
        report.inapplicable(&RULE, "no weight recurs in several layers");
    }
    let mut odd: BTreeMap<(Severity, Dtype, Dtype), Vec<&Tensor>> = BTreeMap::new();
    for mut layers in siblings.into_values() {
        layers.sort_by_key(|(layer, _)| *layer);
        let frequency =
            |dtype: &Dtype| (layers.iter().filter(|(_, tensor)| tensor.dtype == *dtype).count(), overall[dtype]);
        let runs: Vec<_> = layers.chunk_by(|a, b| a.1.dtype == b.1.dtype).collect();
        let is_trained_top =
            matches!(runs[..], [[(_, frozen), ..], [(_, top), _, ..]] if top.dtype.size() > frozen.dtype.size());
        let Some(usual) = overall.keys().copied().max_by_key(frequency) else { continue };
        for (_, tensor) in layers.iter().filter(|(_, tensor)| tensor.dtype != usual) {
            odd.entry((if is_trained_top { Severity::Note } else { Severity::Warning }, tensor.dtype, usual))
                .or_default()
                .push(tensor);
        }
    }
    for ((severity, dtype, usual), tensors) in odd {
        let message = format!(
            "{dtype} in {}, where other layers have {usual}",
            fold_names(tensors.iter().map(|tensor| &tensor.name))
        );
        let finding =
            Finding::new(&RULE, severity, message).fix(format!("unless that is meant, cast to {usual} and save again"));
        report.add(finding.tensors(tensors).evidence("dtype", dtype.name()).evidence("siblings", usual.name()));
    }
    Ok(())
}
