use ckpt_audit_sdk::text::count;
use ckpt_audit_sdk::{Dtype, Finding, Report, Result, Rule, Run, Severity, Value};

use crate::scaler_on_half;
use crate::trainables::{self, Trainable, Trainables};

pub const RULE: Rule = Rule::new(
    "fp16-adam",
    "float16 parameters under Adam, with no float32 master copy",
    "Adam divides by the root of the squared gradient's mean, plus eps, and PyTorch does so in the parameter's dtype. \
     In float16 the square of an ordinary gradient underflows to 0, and so does any eps under 3e-8. The first step \
     then divides by zero: the first loss is finite and the second is NaN, at any learning rate.\n\n\
     It is an error when eps rounds to 0, when the saved state is damaged already, and under a fused kernel, which is \
     Trainer's default: that keeps eps, and its second update is up to 230,000 times the rate. With a larger eps it is \
     a warning: the loss stays finite, but the second moment is still lost, and updates are many times too large. It \
     is also a warning when no optimizer was named, and a note when nothing says that the model will be trained, or \
     what it is loaded as. A frozen float16 model under a float32 adapter is healthy, and so are float16 \
     weights with master copies or under another optimizer.\n\n\
     Keep what trains in float32 and compute under autocast, or use a trainer that keeps master weights. Raising eps \
     is no cure.",
);

const OBSERVE: &str = "to see the real dtypes, put `audit run --steps 1 --` before the training command";
/// Half of the least positive float16.
const ROUNDS_TO_ZERO: f64 = 1.0 / (1 << 25) as f64;

pub fn check(run: &Run, trainables: &Trainables, report: &mut Report) -> Result<()> {
    let recipe = run.recipe();
    let half: Vec<_> = trainables.all.iter().filter(|trainable| trainable.dtype == Dtype::F16).collect();
    let optimizer = recipe.value("optimizer").as_str().unwrap_or("adamw");
    let is_adam = matches!(optimizer, "adamw" | "adam" | "nadam" | "radam" | "adamax");
    if !trainables.can_judge(&RULE, run, &["optimizer"], report) || run.plan().master_dtype.is_some() || !is_adam {
        return Ok(());
    }
    // The scaler stops the run before the fused kernel can do harm, and has the same cure.
    if recipe.flag("fused") && !half.is_empty() && scaler_on_half::refused(run, trainables).len() == half.len() {
        return Ok(());
    }
    match (recipe.training, half.is_empty()) {
        (true, false) => report.add(trainables.cure(run, judge(run, &half, optimizer))),
        // Nothing trains a GGUF file.
        (false, false) if run.files().iter().all(|file| file.format != "gguf") => report.add(
            Finding::note(&RULE, format!("{} stored as float16, which Adam would turn to NaN in one step", count(half.len(), "weight")))
                .fix(format!("nothing, for inference; to check a training run, give its --config, or --set optimizer=adamw --set dtype=DTYPE; {OBSERVE}")),
        ),
        (true, true) if !trainables.is_adapter && !trainables::is_captured(run) && trainables.all.first().is_some_and(|t| t.moments.is_empty() && t.set_by.is_none()) => report.add(
            Finding::note(&RULE, format!("nothing says what the model is loaded as, so it is taken as stored ({})", trainables.all[0].dtype))
                .fix(format!("if the script calls .half() or loads in float16, add --set dtype=float16; {OBSERVE}")),
        ),
        _ => {}
    }
    Ok(())
}

fn judge(run: &Run, half: &[&Trainable], optimizer: &str) -> Finding {
    let recipe = run.recipe();
    let eps = recipe.value("eps").as_f64().unwrap_or(1e-8);
    let loses_eps = eps <= ROUNDS_TO_ZERO && !recipe.flag("fused");
    let is_damaged = half.iter().any(|trainable| is_damaged(trainable));
    let is_certain = recipe.known("optimizer").is_some() && trainables::is_certain(run, half[0]);
    let is_ruinous = loses_eps || recipe.flag("fused");
    let severity = if is_damaged || is_ruinous && is_certain { Severity::Error } else { Severity::Warning };

    let effect = match (loses_eps, recipe.flag("fused")) {
        (true, _) => format!(
            "eps = {} is 0 in float16 and squared gradients underflow, so the first step divides by zero",
            Value::from(eps)
        ),
        (_, true) => {
            "The fused kernel keeps eps, but it stores squared gradients as 0, so later steps are far too large"
                .to_owned()
        }
        _ => format!(
            "eps = {} survives, but squared gradients underflow to 0, so steps are far too large",
            Value::from(eps)
        ),
    };
    let damage = if is_damaged { ". The saved state shows that this has happened" } else { "" };
    let (subject, names) = (trainables::describe(run, half), trainables::naming(run, half));
    let message = format!(
        "{subject} under {optimizer} ({}), with no float32 master copy. {effect}{damage}{names}",
        recipe.cite("optimizer")
    );
    Finding::new(&RULE, severity, message)
        .fix(if is_damaged {
            "restart from weights that pass, and keep what trains in float32"
        } else {
            "keep what trains in float32"
        })
        .tensors(trainables::tensors(half))
        .evidence("eps", eps)
        .evidence("fused", recipe.flag("fused"))
        .evidence("state_damaged", is_damaged)
}

/// Whether a step has left non-finite values, or more zeros in the second moment than in the first.
fn is_damaged(trainable: &Trainable) -> bool {
    let zeros = |key: &str| {
        trainable.moments.iter().find(|moment| moment.key() == key).and_then(|moment| Some(moment.stats?.zeros))
    };
    let lost = zeros("exp_avg_sq").zip(zeros("exp_avg")).map_or(0, |(second, first)| second.saturating_sub(first));
    let has_non_finite =
        trainable.moments.iter().chain(&trainable.weight).any(|t| t.stats.is_some_and(|stats| stats.non_finite() > 0));
    trainable.moments.first().is_some_and(|moment| has_non_finite || lost > moment.numel() / 100)
}
