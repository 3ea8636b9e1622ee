use ckpt_audit_sdk::text::{count, list};
use ckpt_audit_sdk::{File, Finding, Recipe, Report, Result, Rule, RuleOption, Run, Severity, Value};

pub const RULE: Rule = Rule::new(
    "nan-in-log",
    "trainer_state.json shows a NaN loss",
    "A NaN training loss is a warning, which names the first such step. Trainer logs a NaN loss as 0, so a loss of 0 \
     with a NaN gradient norm counts too. If later steps are finite again, the save is not held to be damaged.\n\n\
     Under a loss scaler, a non-finite gradient norm beside a real loss is a step that the scaler skipped. That is \
     routine, and a note, until the log ends with at least `limit` such steps in a row. With no scaler nothing is \
     meant to skip a step, so a NaN norm is a warning unless later steps are finite. A NaN evaluation loss \
     changes no weight, and is a note.\n\n\
     Resume from a checkpoint before that step, once its cause is fixed.",
)
.options(&[&LIMIT])
.symptom();

const LIMIT: RuleOption<f64> =
    RuleOption::new("limit", "How many skipped steps at the end of the log are a warning", 20.0);

const GO_BACK: &str = "fix the cause, then resume from a checkpoint before that step";
const LOOK: &str = "this save is not harmed, but find what went wrong in that step before it recurs";

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let states: Vec<_> = run.files().iter().filter(|file| file.name() == "trainer_state.json").collect();
    if states.is_empty() {
        report.inapplicable(&RULE, "no trainer_state.json");
    } else if states.iter().all(|file| file.metadata.get("log_history").items().is_empty()) {
        report.inapplicable(&RULE, "trainer_state.json logs no step");
    }
    let limit = run.option(&RULE, &LIMIT);
    let has_scaler = has_scaler(run.recipe());
    states.iter().filter_map(|file| judge(file, limit, has_scaler)).for_each(|finding| report.add(finding));
    Ok(())
}

/// A trainer that keeps master copies of float16 weights scales the loss itself.
fn has_scaler(recipe: &Recipe) -> bool {
    recipe.get("loss_scale").is_some() && !recipe.is("loss_scale", "none")
        || recipe.unresolved.iter().any(|setting| setting.key == "loss_scale")
        || recipe.is("dtype", "float16") && recipe.flag("master_weights")
}

fn figure(entry: &Value, key: &str) -> Option<f64> {
    entry.get(key).as_f64().or_else(|| entry.get(key).as_str()?.parse().ok())
}

fn is_non_finite(entry: &Value, key: &str) -> bool {
    figure(entry, key).is_some_and(|figure| !figure.is_finite())
}

fn judge(file: &File, limit: f64, has_scaler: bool) -> Option<Finding> {
    let log = file.metadata.get("log_history").items();
    let steps: Vec<_> = log.iter().filter(|entry| entry.has("loss")).collect();
    let is_hidden = |entry: &Value| figure(entry, "loss") == Some(0.0) && is_non_finite(entry, "grad_norm");
    let is_sound = |entry: &Value| {
        figure(entry, "loss").is_some_and(|loss| loss.is_finite() && loss != 0.0) && !is_non_finite(entry, "grad_norm")
    };
    // NaN in the weights never goes away, so a sound step after the last fault shows that none reached them.
    let got_over = |is_fault: &dyn Fn(&Value) -> bool| {
        steps.iter().rev().take_while(|entry| !is_fault(entry)).any(|entry| is_sound(entry))
    };
    let found = |severity, message: String, entry: &Value, fix: &str| {
        Some(
            Finding::new(&RULE, severity, message)
                .file(file)
                .fix(fix)
                .evidence("first_step", entry.get("step").clone()),
        )
    };
    let has_nan_loss = |entry: &Value| is_non_finite(entry, "loss") || is_hidden(entry);
    let has_bad_norm = |entry: &Value| is_non_finite(entry, "grad_norm");

    if let Some(at) = steps.iter().position(|entry| has_nan_loss(entry)) {
        let how = if is_hidden(steps[at]) { ", where Trainer logged it as 0 beside a NaN gradient norm" } else { "" };
        let before =
            steps[..at].last().map(|entry| format!("; step {} was the last with a real loss", entry.get("step")));
        let message =
            format!("the loss is first NaN at step {}{how}{}", steps[at].get("step"), before.unwrap_or_default());
        let recovered = got_over(&has_nan_loss);
        let (ending, fix) = if recovered { ("; later steps are finite", LOOK) } else { ("", GO_BACK) };
        return found(Severity::Warning, message + ending, steps[at], fix)
            .map(|it| it.evidence("recovered", recovered));
    }
    let still_skipping = steps.iter().rev().take_while(|entry| has_bad_norm(entry)).count();
    if still_skipping > 0 && still_skipping as f64 >= limit {
        let first = steps[steps.len() - still_skipping];
        let message = format!(
            "no gradient norm has been finite since step {}, so the model has stopped learning",
            first.get("step")
        );
        return found(
            Severity::Warning,
            message,
            first,
            "train in bfloat16, or find the overflow in the backward pass",
        );
    }
    // An infinite norm may be the sum of finite squares, which clipping then scales to nothing.
    let has_nan_norm = |entry: &Value| figure(entry, "grad_norm").is_some_and(f64::is_nan);
    if let Some(entry) = steps.iter().find(|entry| !has_scaler && has_nan_norm(entry)) {
        let message =
            format!("the gradient norm is first NaN at step {}, and no loss scaler is on record", entry.get("step"));
        return match got_over(&has_nan_norm) {
            true => found(Severity::Note, message + "; later steps are finite", entry, LOOK),
            false => found(Severity::Warning, message, entry, GO_BACK),
        };
    }
    if let Some(entry) = log.iter().find(|entry| is_non_finite(entry, "eval_loss")) {
        let message = format!(
            "the evaluation loss is first NaN at step {}, though the training loss is finite",
            entry.get("step")
        );
        let fix = "check the evaluation set with --data: a batch with no label gives 0/0";
        return found(Severity::Note, message, entry, fix);
    }
    let skipped: Vec<_> = steps.iter().filter(|entry| has_bad_norm(entry)).map(|entry| entry.get("step")).collect();
    let message = format!(
        "{} had a non-finite gradient norm and a finite loss: {}",
        count(skipped.len(), "logged step"),
        list(&skipped, 5)
    );
    let fix = match has_scaler {
        true => "nothing: the loss scaler skips such steps",
        false => "look for what made the gradients so large, and keep clipping on",
    };
    (!skipped.is_empty()).then(|| Finding::note(&RULE, message).file(file).fix(fix))
}

#[cfg(test)]
mod tests {
    use ckpt_audit_sdk::Value;
    use ckpt_audit_sdk::testing::Case;

    use crate::NanScan;

    fn logged(norms: &[f64]) -> Case {
        let entries = norms.iter().map(|&norm| Value::map([("loss", 2.0.into()), ("grad_norm", norm.into())]));
        Case::new().file("trainer_state.json", Value::map([("log_history", Value::List(entries.collect()))]))
    }

    #[test]
    fn the_limit_says_when_skipped_steps_are_a_warning() {
        let found = |norms, limit| {
            logged(norms).set("loss_scale", "dynamic").option("nan-in-log", "limit", limit).check::<NanScan>().found()
        };
        assert_eq!(found(&[1.0, f64::NAN, f64::NAN], 3), ["note nan-in-log"]);
        assert_eq!(found(&[1.0, f64::NAN, f64::NAN], 2), ["warning nan-in-log"]);
        assert!(found(&[1.0], 0).is_empty());
    }

    #[test]
    fn it_applies_only_to_a_log() {
        let applies = |case: Case| case.check::<NanScan>().inapplicable.iter().all(|(rule, _)| rule != "nan-in-log");
        assert_eq!([Case::new(), logged(&[]), logged(&[1.0])].map(applies), [false, false, true]);
    }
}
