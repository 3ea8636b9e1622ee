use ckpt_audit_sdk::text::{count, list};
use ckpt_audit_sdk::{File, Finding, Report, Result, Rule, RuleOption, Run, Value};

pub const RULE: Rule = Rule::new(
    "nan-in-log",
    "trainer_state.json shows a NaN loss",
    "A NaN training or evaluation loss is a warning, which names the first such step. Trainer logs a NaN loss as \
     0, so a loss of 0 with a NaN gradient norm counts too.\n\n\
     A non-finite gradient norm beside a real loss is a step that the loss scaler skipped. That is routine, and a \
     note. It is a warning when the log ends with at least `limit` such steps in a row.\n\n\
     Resume from a checkpoint before that step, once its cause is fixed.",
)
.options(&[&LIMIT])
.symptom();

const LIMIT: RuleOption<f64> =
    RuleOption::new("limit", "How many skipped steps at the end of the log are a warning", 20.0);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let states: Vec<_> = run.files().iter().filter(|file| file.name() == "trainer_state.json").collect();
    if states.is_empty() {
        report.inapplicable(&RULE, "no trainer_state.json");
    } else if states.iter().all(|file| file.metadata.get("log_history").items().is_empty()) {
        report.inapplicable(&RULE, "trainer_state.json logs no step");
    }
    let limit = run.option(&RULE, &LIMIT);
    states.iter().filter_map(|file| judge(file, limit)).for_each(|finding| report.add(finding));
    Ok(())
}

fn figure(entry: &Value, key: &str) -> Option<f64> {
    entry.get(key).as_f64().or_else(|| entry.get(key).as_str()?.parse().ok())
}

fn is_non_finite(entry: &Value, key: &str) -> bool {
    figure(entry, key).is_some_and(|figure| !figure.is_finite())
}

fn judge(file: &File, limit: f64) -> Option<Finding> {
    let log = file.metadata.get("log_history").items();
    let steps: Vec<_> = log.iter().filter(|entry| entry.has("loss")).collect();
    let is_hidden = |entry: &Value| figure(entry, "loss") == Some(0.0) && is_non_finite(entry, "grad_norm");
    let warn = |message: String, entry: &Value, fix: &str| {
        Some(Finding::warning(&RULE, message).file(file).fix(fix).evidence("first_step", entry.get("step").clone()))
    };

    if let Some(at) = steps.iter().position(|entry| is_non_finite(entry, "loss") || is_hidden(entry)) {
        let how = if is_hidden(steps[at]) { ", where Trainer logged it as 0 beside a NaN gradient norm" } else { "" };
        let before =
            steps[..at].last().map(|entry| format!("; step {} was the last with a real loss", entry.get("step")));
        let message =
            format!("the loss is first NaN at step {}{how}{}", steps[at].get("step"), before.unwrap_or_default());
        return warn(message, steps[at], "fix the cause, then resume from a checkpoint before that step");
    }
    let still_skipping = steps.iter().rev().take_while(|entry| is_non_finite(entry, "grad_norm")).count();
    if still_skipping > 0 && still_skipping as f64 >= limit {
        let first = steps[steps.len() - still_skipping];
        let message = format!(
            "no gradient norm has been finite since step {}, so the model has stopped learning",
            first.get("step")
        );
        return warn(message, first, "train in bfloat16, or find the overflow in the backward pass");
    }
    if let Some(entry) = log.iter().find(|entry| is_non_finite(entry, "eval_loss")) {
        let message = format!(
            "the evaluation loss is first NaN at step {}, though the training loss is finite",
            entry.get("step")
        );
        return warn(message, entry, "check the evaluation set with --data: a batch with no label gives 0/0");
    }
    let skipped: Vec<_> =
        steps.iter().filter(|entry| is_non_finite(entry, "grad_norm")).map(|entry| entry.get("step")).collect();
    let message = format!(
        "{} had a non-finite gradient norm and a finite loss: {}",
        count(skipped.len(), "logged step"),
        list(&skipped, 5)
    );
    (!skipped.is_empty())
        .then(|| Finding::note(&RULE, message).file(file).fix("nothing, if a loss scaler is on: it skips such steps"))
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
        let found = |norms, limit| logged(norms).option("nan-in-log", "limit", limit).check::<NanScan>().found();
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
