use ckpt_audit_sdk::text::fold_names;
use ckpt_audit_sdk::{Finding, Loading, Report, Result, Rule, Run, Value};

use crate::adapter::{Adapter, lack_of_base};

pub const RULE: Rule = Rule::new(
    "missing-head",
    "A classifier's adapter has no head, and neither has its base",
    "A classifier or reward model gets a new, random head, which trains with the adapter. If it was not saved, each \
     load draws another, and the scores are noise.\n\n\
     It is an error when adapter_config.json gives a classification or question-answering task, and neither the \
     adapter nor its base holds that task's head.\n\n\
     Name the head in modules_to_save, and save with the PEFT model's own save_pretrained.",
);

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    let settings = adapter.config.map_or(&Value::Null, |file| &file.metadata);
    let task = settings.get("task_type").as_str().or(settings.get("auto_mapping").get("base_model_class").as_str());
    let task = task.unwrap_or_default();
    let has_head = ["_CLS", "_ANS", "Classification", "QuestionAnswering"].iter().any(|end| task.ends_with(end));
    let missing = run.plan().adapter.missing.iter().filter(|parameter| parameter.loading == Loading::Missing);
    let names: Vec<_> = missing.map(|parameter| parameter.name.as_str()).collect();
    match (adapter.config, lack_of_base(run)) {
        _ if !has_head => report.inapplicable(&RULE, "the adapter's task needs no new head"),
        (_, Some(reason)) => report.skip(&RULE, reason),
        (Some(config), _) if !names.is_empty() => {
            let message = format!(
                "it was trained as {task}, and neither the adapter nor its base has {}, so it loads as random",
                fold_names(&names)
            );
            let fix = "name the head in modules_to_save, and save with the PEFT model's own save_pretrained";
            report.add(Finding::error(&RULE, message).fix(fix).file(config).evidence("missing", names));
        }
        _ => {}
    }
    Ok(())
}
