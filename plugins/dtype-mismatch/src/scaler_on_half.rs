use ckpt_audit_sdk::{Dtype, Finding, Report, Result, Rule, Run};

use crate::trainables::{self, Trainable, Trainables};

pub const RULE: Rule = Rule::new(
    "scaler-on-half",
    "float16 parameters under PyTorch's loss scaler",
    "Mixed precision keeps float32 weights and computes in float16. If the weights that train are float16 too, \
     GradScaler refuses their gradients, and the first step stops with \"Attempting to unscale FP16 gradients\". \
     Turning the scaler off only trades that for a NaN.\n\n\
     This is an error. A frozen float16 model under a float32 adapter is healthy, and so are float16 weights with \
     master copies, as under DeepSpeed.\n\n\
     Load the model in float32 and leave mixed precision on, or keep only what trains in float32.",
);

pub fn check(run: &Run, trainables: &Trainables, report: &mut Report) -> Result<()> {
    let recipe = run.recipe();
    if !trainables.can_judge(&RULE, run, &["loss_scale"], report) {
        return Ok(());
    }
    let refused = refused(run, trainables);
    if !refused.is_empty() {
        let message = format!(
            "{} under a loss scaler ({}), which refuses float16 gradients, so the first step raises{}",
            trainables::describe(run, &refused),
            recipe.cite("loss_scale"),
            trainables::naming(run, &refused),
        );
        let finding = match trainables::is_certain(run, refused[0]) {
            true => Finding::error(&RULE, message),
            false => Finding::warning(&RULE, message),
        };
        let finding = finding.fix("keep what trains in float32").tensors(trainables::tensors(&refused));
        report.add(trainables.cure(run, finding));
    }
    Ok(())
}

/// State shows that steps were taken, which that scaler would not have allowed. Paddle's has no such check.
pub fn refused<'t, 'a>(run: &Run, trainables: &'t Trainables<'a>) -> Vec<&'t Trainable<'a>> {
    let recipe = run.recipe();
    let is_scaled = recipe.training && recipe.is("loss_scale", "dynamic") && !recipe.is("framework", "paddlenlp");
    let is_refused = |it: &&Trainable| it.dtype == Dtype::F16 && (it.moments.is_empty() || it.set_by.is_some());
    trainables.all.iter().filter(|_| is_scaled && run.plan().master_dtype.is_none()).filter(is_refused).collect()
}
