use ckpt_audit_sdk::text::{count, fold_names, number, percent};
use ckpt_audit_sdk::{Dtype, File, Finding, Report, Result, Role, Rule, Run, Severity, Tensor, Value};

use crate::module_calls::{Call, Calls, Measured, Origin};

pub const RULE: Rule = Rule::new(
    "first-non-finite",
    "Where a captured step first made NaN or infinity",
    "A captured step lists what every module took and gave, forward and backward. This names the first whose inputs \
     were finite and whose output was not; in the backward pass it names the operation too. The batch, the loss and \
     the optimizer's update are named in the same way.\n\n\
     It is an error when the value reaches the model's output, the loss, the gradients or the weights. It is a note \
     when later code replaces the value, and when a loss scaler skipped the step for a float16 overflow, which is \
     routine. Minus infinity in a mask, in masked scores or in masked logits is healthy.\n\n\
     In float16 the cause is nearly always an overflow past 65504: compute that module in bfloat16 or float32. \
     Otherwise look in its code for a division by zero, or a root or logarithm at 0. Then capture again.",
);

/// The square of anything larger is past the end of float16.
const SQUARE_OVERFLOWS: f64 = 256.0;
/// Below this scale, scaling cannot be what overflowed a dtype with float32's range.
const HUGE_SCALE: f64 = 1e20;

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let Some(file) = run.captured_step().filter(|file| !file.metadata.is_null()) else {
        report.inapplicable(&RULE, "not a captured step");
        return Ok(());
    };
    let manifest = &file.metadata;
    let step = Step { run, file, forward: Calls::of(manifest, "forward"), backward: Calls::of(manifest, "backward") };
    let finding = step.find();
    match (manifest.get("exception").as_str(), &finding) {
        (Some(exception), None) => report.skip(&RULE, format!("the step was finite until it raised {exception}")),
        (_, None) if manifest.get("calls").items().is_empty() => report.inapplicable(&RULE, "no module was called"),
        _ => {}
    }
    finding.into_iter().for_each(|finding| report.add(finding.file(file)));
    Ok(())
}

struct Step<'a> {
    run: &'a Run<'a>,
    file: &'a File,
    forward: Calls<'a>,
    backward: Calls<'a>,
}

fn found(severity: Severity, phase: &str, site: &str, subject: &str, cause: String) -> Finding {
    let finding = Finding::new(&RULE, severity, format!("{subject} {cause}"));
    finding.evidence("phase", phase).evidence("site", site).evidence("cause", format!("it {cause}"))
}

fn with_call(finding: Finding, call: Call, damage: Measured) -> Finding {
    let finding = finding.evidence("class", call.class()).evidence("call", call.index).evidence("op", damage.op());
    finding.evidence("dtype", damage.dtype().name()).evidence("nan", damage.nan()).evidence("inf", damage.inf())
}

fn is_damaged(tensor: &Tensor) -> bool {
    tensor.stats.is_some_and(|stats| stats.non_finite() > 0)
}

impl Step<'_> {
    fn get(&self, key: &str) -> &Value {
        self.file.metadata.get(key)
    }

    fn find(&self) -> Option<Finding> {
        let losses = self.get("losses").items();
        let bad_loss = losses.iter().position(|loss| loss.as_f64().is_some_and(|loss| !loss.is_finite()));
        let gradients = || self.run.subjects().filter(|tensor| tensor.role == Role::Gradient);
        let is_skipped = self.get("optimizer").get("outcome").as_str() == Some("skipped");
        let has_bad_gradients = match gradients().next() {
            Some(_) => gradients().any(is_damaged),
            None => is_skipped || self.backward.iter().next_back().is_some_and(|it| first_bad(it, false).is_some()),
        };
        let has_raised = self.file.metadata.has("exception");
        // A training step with a finite loss has not used a bad output, unless its gradients show otherwise.
        let is_harmed = losses.is_empty() || bad_loss.is_some() || has_bad_gradients && !is_skipped || has_raised;

        let forward = self.forward.origin(false).filter(|_| is_harmed);
        let ends_sunk = || self.forward.iter().any(|it| it.depth() == 0 && it.outputs().any(|out| !out.is_finite()));
        let sunk = || self.forward.first_sunk().filter(|_| (bad_loss.is_some() || has_raised) && ends_sunk());
        let absorbed = || {
            let severity = if has_raised { Severity::Error } else { Severity::Note };
            Some(self.in_forward(self.forward.origin(true)?, severity))
        };
        (forward.or_else(sunk).map(|origin| self.in_forward(origin, Severity::Error)))
            .or_else(|| bad_loss.map(|at| self.in_loss(at, losses)))
            .or_else(|| has_bad_gradients.then(|| self.in_backward(is_skipped)).flatten())
            .or_else(|| self.in_optimizer())
            .or_else(absorbed)
    }

    fn in_forward(&self, origin: Origin, severity: Severity) -> Finding {
        let (call, damage, before) = match origin {
            Origin::Module { call, damage, before } => (call, damage, before),
            Origin::Input { call, damage } => {
                let cause = format!("holds {}, before {} has run", damage.damage(), call.title());
                let finding = found(severity, "forward", "input", &format!("the input `{}`", damage.name()), cause);
                let fix = "find the row or the preprocessing that makes it (see batch.safetensors), then capture again";
                return with_call(finding, call, damage).fix(fix);
            }
        };
        let inputs = call.describe_inputs("inputs");
        let own_weights: Vec<_> = self.damaged_weights(call).collect();
        let others_are_finite = call.outputs().filter(|output| output.size() > 1.0).all(|output| !output.is_bad());
        let is_loss = damage.size() == 1.0 && before.is_none() && others_are_finite && own_weights.is_empty();
        if is_loss && (damage.name().ends_with("loss") || call.class().contains("Loss") || call.depth() == 0) {
            let cause = format!("came out of {} as {}, though all before it was finite", call.title(), damage.damage());
            return with_call(found(severity, "loss", "loss", "the loss", cause), call, damage).fix(LOSS_FIX);
        }

        let mut cause = match before {
            None => format!("took {inputs} and returned {}", damage.damage()),
            Some(next) => {
                format!("took {inputs}, and its own code made {} to give to {}", damage.damage(), next.site())
            }
        };
        let is_half = call.inputs().chain([damage]).any(|tensor| tensor.dtype() == Dtype::F16);
        let has_large_input = call.inputs().any(|input| input.dtype() == Dtype::F16 && input.peak() > SQUARE_OVERFLOWS);
        if !own_weights.is_empty() {
            cause += &format!(", because {} is not finite", fold_names(own_weights.iter().map(|it| it.key())));
        } else if has_large_input && call.class().contains("Norm") {
            cause += ". float16 ends at 65504, so it cannot hold the square of anything over 256";
        } else if damage.dtype() == Dtype::F16 && damage.inf() > 0 {
            cause += ". float16 ends at 65504";
        } else if call.inputs().any(|input| !input.is_finite()) {
            cause += ". An input has minus infinity as a mask, and a softmax over a row that is all masked is NaN";
        }
        let subject = format!("in the forward pass, {}", call.title());
        let mut finding = with_call(found(severity, "forward", call.site(), &subject, cause), call, damage);
        if severity == Severity::Note {
            finding.message += ". The step did not use those values";
            finding.fix("nothing, if that is meant")
        } else if !own_weights.is_empty() {
            finding.fix("start from weights that pass, then capture again").tensors(own_weights)
        } else if is_half {
            self.widen(finding.fix("compute it with more range than float16, then capture again"))
        } else {
            finding.fix(
                "look in its code for a division by zero, a bad root or logarithm, or a large exp; then capture again",
            )
        }
    }

    fn in_loss(&self, at: usize, losses: &[Value]) -> Finding {
        let which =
            if losses.len() > 1 { format!(" in micro-batch {} of {}", at + 1, losses.len()) } else { String::new() };
        let rest = match self.forward.iter().next() {
            Some(_) => self.qualified(", though the model's outputs were finite"),
            None => String::new(),
        };
        found(Severity::Error, "loss", "loss", "the loss", format!("is {}{which}{rest}", losses[at])).fix(LOSS_FIX)
    }

    fn in_backward(&self, is_skipped: bool) -> Option<Finding> {
        let scale = self.get("scaler").get("scale").as_f64().unwrap_or(1.0);
        let find = |even_absorbed| self.backward.iter().find_map(|call| Some((call, first_bad(call, even_absorbed)?)));
        let first = find(false).or_else(|| find(true));
        let could_be_scale = first.is_none_or(|(_, damage)| damage.dtype() == Dtype::F16) || scale > HUGE_SCALE;
        if is_skipped && scale > 1.0 && could_be_scale {
            let place = first.map(|(call, _)| format!(", first in {}", call.title())).unwrap_or_default();
            let message = format!(
                "the loss scaler skipped this step: gradients overflowed at a scale of {}{place}",
                number(scale)
            );
            return Some(
                Finding::note(&RULE, message).fix("nothing, unless most steps are skipped; capture a later one"),
            );
        }
        let Some((call, damage)) = first else {
            let bad = self.run.subjects().find(|tensor| tensor.role == Role::Gradient && is_damaged(tensor))?;
            let ranks = if self.get("world_size").as_u64() > Some(1) { "another rank, " } else { "" };
            let cause = self.qualified("has a gradient that is not finite, though no module here made one");
            let fix =
                format!("suspect {ranks}the sum over micro-batches, and code that changes gradients before the step");
            return Some(found(Severity::Error, "backward", bad.key(), bad.key(), cause).fix(fix));
        };
        let (site, title, cause) = match damage.op() {
            Some(op) => {
                let given = call.describe_inputs("gradients");
                (call.site(), call.title(), format!("took {given}, and its {op} returned {}", damage.damage()))
            }
            None if call.depth() == 0 => (
                "loss",
                "the code outside the model".to_owned(),
                format!("gave {} a gradient with {}", call.site(), damage.damage()),
            ),
            None => (
                call.site(),
                call.title(),
                format!("got gradients that are finite apart, and sum to {}", damage.damage()),
            ),
        };
        let finding = found(Severity::Error, "backward", site, &format!("in the backward pass, {title}"), cause);
        let finding = with_call(finding, call, damage);
        let is_singular = damage.op().is_some_and(|op| SINGULAR.iter().any(|name| op.starts_with(name)));
        Some(match damage.dtype() {
            Dtype::F16 if !is_singular => {
                self.widen(finding.fix("compute with more range than float16, then capture again"))
            }
            _ => finding.fix(
                "keep that operation away from where its slope is infinite, as with an eps under a root, a logarithm \
                 or a divisor (masking its result is not enough); then capture again",
            ),
        })
    }

    fn in_optimizer(&self) -> Option<Finding> {
        let after = self.get("optimizer").get("non_finite_after").entries();
        let after: std::collections::HashMap<_, _> =
            after.iter().map(|(name, count)| (name.as_str(), count.as_u64())).collect();
        let weights = || self.run.captured_weights();
        let added = |weight: &Tensor| {
            (*after.get(weight.name.as_str())?)?.checked_sub(weight.stats?.non_finite()).filter(|&n| n > 0)
        };
        let ruined: Vec<_> = weights().filter(|weight| added(weight).is_some()).collect();
        let first = ruined.first()?;
        let total: f64 = weights().map(|weight| weight.numel() as f64).sum();
        let share = ruined.iter().filter_map(|weight| added(weight)).map(|count| count as f64).sum::<f64>() / total;
        let cause = format!(
            "took finite gradients and made {} of the trainable weights NaN or infinite, in {}: {}",
            percent(share),
            count(ruined.len(), "tensor"),
            fold_names(ruined.iter().map(|weight| &weight.name)),
        );
        let folder = self.file.path.strip_suffix(self.file.name()).filter(|folder| !folder.is_empty()).unwrap_or(".");
        let folder = shlex::try_quote(folder).unwrap_or("STEP".into());
        let finding = found(Severity::Error, "optimizer", &first.name, "the optimizer's step", cause);
        Some(
            finding
                .fix(format!("run `audit replay {folder}` for the cause and a fix"))
                .evidence("share", share)
                .tensors(ruined),
        )
    }

    /// `watch` measures modules by running the step again, which may not go as it did.
    fn qualified(&self, text: &str) -> String {
        let is_rerun = self.get("is_rerun").as_bool() == Some(true);
        format!("{text}{}", if is_rerun { " when the step was run again" } else { "" })
    }

    /// The module's own, and those of modules inside it that it reads without calling them.
    fn damaged_weights(&self, call: Call) -> impl Iterator<Item = &Tensor> {
        let module = call.module().unwrap_or_default();
        let prefix = if module.is_empty() { String::new() } else { format!("{module}.") };
        let is_model_state =
            |tensor: &&Tensor| matches!(tensor.role, Role::Weight | Role::Buffer) && is_damaged(tensor);
        let is_its = move |tensor: &&Tensor| tensor.key().starts_with(&prefix);
        self.run.subjects().filter(is_model_state).filter(is_its).filter(|tensor| {
            tensor.stats.is_some_and(|stats| stats.nan + stats.pos_inf > 0) || tensor.key().ends_with("weight")
        })
    }

    /// Adds the settings that take the arithmetic out of float16.
    fn widen(&self, finding: Finding) -> Finding {
        let recipe = self.run.recipe();
        let trains_in_full = recipe.training && recipe.get("trainable_dtype").is_none();
        let finding = match recipe.is("autocast", "float16") {
            true => finding.change("autocast", "bfloat16").change("loss_scale", "none"),
            false if trains_in_full && recipe.is("dtype", "float16") => finding.change("autocast", "bfloat16"),
            false => finding,
        };
        match recipe.is("dtype", "float16") {
            true if trains_in_full || !recipe.is("quantize", "none") => finding.change("dtype", "float32"),
            true => finding.change("dtype", "bfloat16"),
            false => finding,
        }
    }
}

const LOSS_FIX: &str = "look for a mean over no labels or over an empty class, which is 0/0, for a label on a masked \
                        logit, and for a logarithm of 0; then capture again";
/// Operations whose slope is infinite somewhere, whatever the dtype.
const SINGULAR: [&str; 9] = ["Sqrt", "Rsqrt", "Pow", "LogBackward", "Div", "Reciprocal", "Acos", "Asin", "Atan"];

/// The first gradient of a backward call that is not finite: one that arrived, or else one that it made.
fn first_bad(call: Call<'_>, even_absorbed: bool) -> Option<Measured<'_>> {
    call.inputs()
        .chain(call.outputs())
        .find(|gradient| !gradient.is_finite() && (even_absorbed || !gradient.is_absorbed()))
}
