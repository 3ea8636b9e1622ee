use ckpt_audit_sdk::text::{count, fold_names, number, percent};
use ckpt_audit_sdk::{Dtype, File, Finding, Report, Result, Role, Rule, Run, Severity, Tensor, Value};

use crate::module_calls::{Call, Calls, Measured, Origin};
use crate::origin::Operation;

pub const RULE: Rule = Rule::new(
    "first-non-finite",
    "Where a captured step first made NaN or infinity",
    "A step that breaks is run again, and each value that is not finite is followed from the operation that made it. \
     This names the first that reached the loss or a gradient: the operation, its file and line, the range of what it \
     was given, and the rows that are enough to cause it. For a fault in the backward pass, the line is that of the \
     forward pass. A bad input, a bad weight and the optimizer's update are named too. Where the step could not be \
     run again, it names the first module whose inputs were finite and whose output was not.\n\n\
     It is an error when the value reaches the model's output, the gradients or the weights, and a warning when it \
     reaches only the loss of a run that went on. It is a note when later code replaces the value, and when a loss \
     scaler skipped the step for a float16 overflow, which is routine. Minus infinity in a mask, in masked scores or \
     in masked logits is healthy.\n\n\
     In float16 the cause is nearly always an overflow past 65504: compute that module in bfloat16 or float32. \
     Otherwise keep the operation away from where it is undefined, as the finding says.",
);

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
        (Some(exception), None) => report.skip(&RULE, raised(exception, Operation::of(manifest.get("origin")))),
        (_, None) if manifest.get("calls").items().is_empty() => report.inapplicable(&RULE, "no module was called"),
        _ => {}
    }
    if let left_out @ [_, ..] = manifest.get("left_out").items() {
        report
            .skip(&RULE, format!("left out: {}", left_out.iter().map(Value::to_string).collect::<Vec<_>>().join("; ")));
    }
    finding.into_iter().for_each(|finding| report.add(step.numbered(finding).file(file)));
    Ok(())
}

fn raised(exception: &str, operation: Option<Operation>) -> String {
    match operation {
        Some(operation) => format!("the step was finite until {} and raised {exception}", operation.given()),
        None if exception.contains("device-side assert") => format!(
            "the step raised {exception}. That is nearly always an id or a label out of range, and nothing on that \
             device can be read after it; the same command on the CPU gets the operation and its line named"
        ),
        None => format!("the step was finite until it raised {exception}"),
    }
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

    /// Begins the message with the step and, of several ranks, with this one.
    fn numbered(&self, mut finding: Finding) -> Finding {
        let rank = self.get("rank").as_u64().filter(|_| self.get("world_size").as_u64() > Some(1));
        let step = match (self.get("logged_step").as_u64(), self.get("step_number").as_u64()) {
            (Some(step), _) => Some((step, "as the trainer logs it")),
            (None, step) => step.map(|step| (step, "counted from 0")),
        };
        let place = step.map(|(step, how)| format!("at step {step} ({how})")).into_iter();
        let place: Vec<_> = place.chain(rank.map(|rank| format!("on rank {rank}"))).collect();
        if !place.is_empty() {
            finding.message = format!("{}, {}", place.join(" "), finding.message);
        }
        step.into_iter().fold(finding, |finding, (step, _)| finding.evidence("step", step))
    }

    fn at_operation(&self, operation: Operation) -> Finding {
        let is_harmless = self.file.metadata.has("is_harmless");
        let severity = if is_harmless { Severity::Warning } else { Severity::Error };
        let mut finding = operation.finding(&RULE, severity);
        let call = self
            .forward
            .iter()
            .filter(|it| it.site() == operation.site())
            .find(|it| it.outputs().any(|out| !out.is_finite()));
        finding = call.into_iter().fold(finding, |finding, call| finding.evidence("call", call.index));
        if is_harmless {
            finding.message += ". The gradients were finite, so the weights came to no harm, but a log shows NaN or 0";
        }
        let weights = self.run.subjects().filter(|it| Some(it.key()) == operation.weight() && is_damaged(it));
        let finding = finding.tensors(weights.filter(|it| matches!(it.role, Role::Weight | Role::Buffer)));
        if operation.overflows_float16() { self.widen(finding) } else { finding }
    }

    fn find(&self) -> Option<Finding> {
        if let Some(operation) = Operation::of(self.get("origin")).filter(Operation::is_of_value) {
            return Some(self.at_operation(operation));
        } else if self.file.metadata.has("ruined") {
            return Some(self.ruined());
        } else if let [other, ..] = self.get("ranks_at_fault").items()
            && !self.get("ranks_at_fault").items().contains(self.get("rank"))
        {
            let cause = format!("got gradients that are not finite from rank {other}, and its own passes were sound");
            let finding = found(Severity::Error, "backward", "rank", "this rank", cause);
            let finding = finding.fix(format!("nothing here: another rank made them, so see rank-{other}"));
            return Some(finding).filter(|_| self.file.metadata.has("non_finite_gradients"));
        }
        let losses = self.get("losses").items();
        let bad_loss = losses.iter().position(|loss| loss.as_f64().is_some_and(|loss| !loss.is_finite()));
        let gradients = || self.run.subjects().filter(|tensor| tensor.role == Role::Gradient);
        let is_skipped = self.get("optimizer").get("outcome").as_str() == Some("skipped");
        let has_bad_gradients = match gradients().next() {
            Some(_) => gradients().any(is_damaged),
            None if self.file.metadata.has("non_finite_gradients") => true,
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
        let has_large_input =
            call.inputs().any(|input| input.dtype() == Dtype::F16 && input.peak() > crate::remedy::SQUARE_OVERFLOWS);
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
            let bad = self.run.subjects().find(|tensor| tensor.role == Role::Gradient && is_damaged(tensor));
            let bad = bad.map(Tensor::key).or(self.get("non_finite_gradients").entries().first().map(|it| &*it.0))?;
            let ranks = if self.get("world_size").as_u64() > Some(1) { "another rank, " } else { "" };
            let cause = self.qualified("has a gradient that is not finite, though no module here made one");
            let fix =
                format!("suspect {ranks}the sum over micro-batches, and code that changes gradients before the step");
            return Some(found(Severity::Error, "backward", bad, bad, cause).fix(fix));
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
            "took finite gradients and {} {} of the trainable weights NaN or infinite, in {}: {}",
            if self.get("optimizer").get("outcome").as_str() == Some("stopped") { "would have made" } else { "made" },
            percent(share),
            count(ruined.len(), "tensor"),
            fold_names(ruined.iter().map(|weight| &weight.name)),
        );
        let folder = self.file.path.strip_suffix(self.file.name()).filter(|folder| !folder.is_empty()).unwrap_or(".");
        let is_replayed = ["adamw", "adam", "sgd"].iter().any(|name| self.run.recipe().is("optimizer", name));
        let fix = match self.get("trials").items().len() {
            0 if is_replayed && self.run.subjects().any(|tensor| tensor.role == Role::Gradient) => {
                format!(
                    "run `audit replay {}` for the cause and a fix",
                    shlex::try_quote(folder).unwrap_or("STEP".into())
                )
            }
            _ => OPTIMIZER_FIX.to_owned(),
        };
        let finding = found(Severity::Error, "optimizer", &first.name, "the optimizer's step", cause);
        Some(finding.fix(fix).evidence("share", share).tensors(ruined))
    }

    /// An update after the first, of which no copy from before was kept.
    fn ruined(&self) -> Finding {
        let names: Vec<_> = self.get("ruined").entries().iter().map(|(name, _)| name.as_str()).collect();
        let which = if names.is_empty() { "another rank's part of the weights".to_owned() } else { fold_names(&names) };
        let cause = format!("took finite gradients and left NaN or infinity in {which}");
        found(Severity::Error, "optimizer", names.first().unwrap_or(&"rank"), "the optimizer's step", cause)
            .fix(format!("resume from the last save, and {OPTIMIZER_FIX}"))
            .tensors(self.run.captured_weights().filter(|weight| names.contains(&weight.name.as_str())))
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

const OPTIMIZER_FIX: &str =
    "keep what trains and its optimizer's state in float32, and check the rate, eps and clipping at that step";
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
