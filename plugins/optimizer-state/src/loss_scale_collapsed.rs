use ckpt_audit_sdk::text::number;
use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run, Value};

pub const RULE: Rule = Rule::new(
    "loss-scale-collapsed",
    "A dynamic loss scale at or below 1",
    "A dynamic scaler starts near 65536 and halves its scale whenever gradients overflow. At 1 or below, they \
     overflowed with no scaling at all: the forward pass itself gives NaN or infinity, every step is skipped, and the \
     model has stopped learning. The scalers of PyTorch, DeepSpeed and Apex are read.\n\n\
     Autocast to bfloat16, or find the layer that overflows. Resume with a fresh scaler.",
)
.symptom();

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    for file in run.files() {
        let mut scales = Vec::new();
        file.metadata.walk(&mut |_, node| scales.extend(run.number(dynamic_scale(node))));
        if let Some(scale) = scales.into_iter().find(|scale| scale.is_nan() || *scale <= 1.0) {
            let message = format!(
                "the dynamic loss scale has fallen to {}: gradients overflow even unscaled, so steps are being skipped",
                number(scale)
            );
            let finding =
                Finding::error(&RULE, message).fix("resume with a fresh scaler, in a dtype with more range").file(file);
            report.add(finding.evidence("scale", scale).change("autocast", "bfloat16").change("loss_scale", "none"));
        }
    }
    Ok(())
}

fn dynamic_scale(node: &Value) -> &Value {
    let marks = [("growth_factor", "scale"), ("scale_window", "cur_scale"), ("unskipped", "loss_scale")];
    marks.iter().find(|(mark, _)| node.has(mark)).map_or(&Value::Null, |(_, key)| node.get(key))
}
