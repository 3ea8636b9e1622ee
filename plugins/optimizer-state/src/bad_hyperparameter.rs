use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run, Source, Value};

pub const RULE: Rule = Rule::new(
    "bad-hyperparameter",
    "A non-finite or impossible lr, eps, beta or weight decay",
    "Optimizers check their arguments when they are built, and never again: a scheduler can write NaN or a negative \
     rate into a parameter group, and load_state_dict takes whatever was saved. The rate and the weight decay must be \
     finite and not negative, eps must be above 0 for Adam, and each beta must be at least 0 and below 1. A saved \
     rate of 0 is healthy.\n\n\
     Correct the value, and check the scheduler's step counts.",
);

/// A cosine schedule can end a rounding error below zero.
const ROUNDING: f64 = 1e-12;

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    for file in run.files() {
        let mut first = None;
        file.metadata.walk(&mut |_, node| {
            for (index, group) in node.get("param_groups").items().iter().enumerate() {
                let fault = group.entries().iter().find_map(|(key, value)| fault(run, key, value, group.has("betas")));
                first = first.take().or(fault.map(|fault| (index, fault)));
            }
        });
        if let Some((group, (key, value, needs))) = first {
            let message = format!("parameter group {group} has {key} = {}, which must be {needs}", Value::from(value));
            let fix = format!("set {key} again after loading the optimizer, and check the scheduler that wrote it");
            report.add(Finding::error(&RULE, message).fix(fix).file(file).evidence(key, value));
        }
    }

    let is_adam = run.recipe().value("optimizer").as_str().is_some_and(|name| name.contains("adam"));
    for setting in run.recipe().settings.iter().filter(|setting| setting.source > Source::Checkpoint) {
        if let Some((key, value, needs)) = fault(run, &setting.key, &setting.value, is_adam) {
            let message = format!("{key} = {} ({}), but it must be {needs}", setting.value, setting.cite());
            report.add(Finding::error(&RULE, message).fix(format!("correct {key} there")).evidence(key, value));
        }
    }
    Ok(())
}

/// The key, its impossible value and what is needed instead.
fn fault<'a>(run: &Run, key: &'a str, value: &Value, is_adam: bool) -> Option<(&'a str, f64, &'static str)> {
    let (allowed, needs) = match key {
        "eps" if is_adam => (f64::MIN_POSITIVE..f64::INFINITY, "finite and above 0"),
        "lr" | "initial_lr" | "eps" | "weight_decay" | "momentum" => {
            (-ROUNDING..f64::INFINITY, "finite and not negative")
        }
        "betas" => (0.0..1.0, "at least 0 and below 1"),
        _ => return None,
    };
    let mut numbers = value.items().iter().chain([value]).filter_map(|value| run.number(value));
    numbers.find(|number| !allowed.contains(number)).map(|number| (key, number, needs))
}
