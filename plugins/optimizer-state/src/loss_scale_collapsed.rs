use ckpt_audit_sdk::text::number;
use ckpt_audit_sdk::{File, Finding, Report, Result, Rule, RuleOption, Run, Value};

pub const RULE: Rule = Rule::new(
    "loss-scale-collapsed",
    "A dynamic loss scale at or below 1",
    "A dynamic scaler starts near 65536 and halves its scale whenever gradients overflow. At 1 or below, they \
     overflowed with no scaling at all: the forward pass itself gives NaN or infinity, every step is skipped, and \
     the model has stopped learning.\n\n\
     A scale at or below `floor` is an error. The scalers of PyTorch, DeepSpeed and Apex are read, and one that \
     was turned off is healthy.\n\n\
     Autocast to bfloat16, or find the layer that overflows. Resume with a fresh scaler.",
)
.options(&[&FLOOR])
.symptom();

const FLOOR: RuleOption<f64> = RuleOption::new("floor", "The scale at or below which it fires", 1.0);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let floor = run.option(&RULE, &FLOOR);
    let mut has_scaler = false;
    for file in run.files() {
        let scales = scales(run, file);
        has_scaler |= !scales.is_empty();
        if let Some(scale) = scales.into_iter().find(|scale| scale.is_nan() || *scale <= floor) {
            let how = if scale > 1.0 { "at every larger one" } else { "even unscaled" };
            let message = format!(
                "the dynamic loss scale has fallen to {}: gradients overflow {how}, so steps are being skipped",
                number(scale)
            );
            let finding =
                Finding::error(&RULE, message).fix("resume with a fresh scaler, in a dtype with more range").file(file);
            report.add(finding.evidence("scale", scale).change("autocast", "bfloat16").change("loss_scale", "none"));
        }
    }
    if !has_scaler {
        report.inapplicable(&RULE, "no dynamic loss scaler was saved");
    }
    Ok(())
}

/// The scale of every dynamic scaler in the file.
pub fn scales(run: &Run, file: &File) -> Vec<f64> {
    let mut scales = Vec::new();
    file.metadata.walk(&mut |_, node| scales.extend(run.number(dynamic_scale(node))));
    scales
}

fn dynamic_scale(node: &Value) -> &Value {
    let marks = [("growth_factor", "scale"), ("scale_window", "cur_scale"), ("unskipped", "loss_scale")];
    marks.iter().find(|(mark, _)| node.has(mark)).map_or(&Value::Null, |(_, key)| node.get(key))
}
