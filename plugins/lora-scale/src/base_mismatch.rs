use std::collections::BTreeMap;

use ckpt_audit_sdk::text::{count, fold_names};
use ckpt_audit_sdk::{Finding, Fit, Loading, Report, Result, Role, Rule, Run};

use crate::adapter::{Adapter, Module, fits, lack_of_base, names, tensors};

pub const RULE: Rule = Rule::new(
    "base-mismatch",
    "The adapter would not load whole onto its base",
    "PEFT builds the modules that adapter_config.json names, fills them by name, and passes over the rest with at most \
     a warning. An adapter that was saved through torch.compile, DDP or FSDP keeps the wrapper's prefix, and one \
     whose keys were stripped lacks PEFT's own, so either loads as nothing. One that was trained on another model has \
     other names or shapes.\n\n\
     Each of these is an error. So is a saved module that target_modules does not name, a named module that was not \
     saved, and a planned adapter whose targets name no module at all. A spare target is healthy, as are the names \
     that transformers changes on loading. Names and shapes are compared only when the base is at hand: in the \
     checkpoint, given with --base, or named by adapter_config.json and on disk.\n\n\
     Unwrap the model and save it with PEFT's save_pretrained. Otherwise use the base and the config that it was \
     trained with.",
);

const OTHER_BASE: &str = "use the base model that the adapter was trained on";
const OTHER_CONFIG: &str = "use the adapter_config.json that was saved with these weights, or save the adapter again";

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    if adapter.modules.is_empty() {
        check_planned(run, report);
        return Ok(());
    }
    let mut add = |message: String, fix: &str, modules: &[&Module]| {
        let finding = Finding::error(&RULE, message).fix(fix).evidence("modules", modules.len());
        report.add(finding.tensors(tensors(modules.iter().copied())));
    };
    let mut by_cause: BTreeMap<_, Vec<_>> = BTreeMap::new();
    adapter.modules.iter().for_each(|module| by_cause.entry((module.fit, &module.detail)).or_default().push(module));
    for ((fit, detail), modules) in by_cause {
        let (amount, named) = (count(modules.len(), "module"), names(modules.iter().copied()));
        let (message, fix) = match fit {
            Fit::Wrapped => (
                format!(
                    "the keys of {amount} keep a wrapper's extra {detail:?}, so PEFT matches none of them and loads nothing"
                ),
                format!("strip {detail:?} from the keys, and unwrap the model before saving"),
            ),
            Fit::Unprefixed => (
                format!(
                    "the keys of {amount} do not begin with {detail:?}, so PEFT matches none of them and loads nothing"
                ),
                format!("make the keys begin with {detail:?}, or save with the PEFT model's own save_pretrained"),
            ),
            Fit::LeftOut => (
                format!(
                    "{detail} in adapter_config.json leaves out {named}, so PEFT does not load what was saved for them"
                ),
                OTHER_CONFIG.to_owned(),
            ),
            Fit::NoPlace => (format!("the base model has no module {named}"), OTHER_BASE.to_owned()),
            _ => continue,
        };
        add(message, &fix, &modules);
    }

    let whole = adapter.modules.iter().filter(|module| module.saved_rank().is_some());
    let shapes = whole.filter_map(|module| Some((module, module.pair()?, module.weight?)));
    let misfits: Vec<_> =
        shapes.filter(|(_, (a, b), weight)| weight.role == Role::Weight && !fits(a, b, weight)).collect();
    if let Some((_, (a, b), weight)) = misfits.first() {
        let modules: Vec<_> = misfits.iter().map(|(module, ..)| *module).collect();
        let (product, named) = ([&b.shape[..1], &a.shape[1..]].concat(), names(modules.iter().copied()));
        add(
            format!("B·A is {product:?} where the base weight is {:?}, in {named}", weight.shape),
            OTHER_BASE,
            &modules,
        );
    } else {
        check_the_rest(run, report);
    }
    if adapter.modules.iter().any(|module| module.fit == Fit::Unknown) {
        report.skip(
            &RULE,
            lack_of_base(run).unwrap_or("some modules are of another model, or in another layout, than the base"),
        );
    }
    Ok(())
}

/// What the config calls for that was not saved, and what was saved beside the matrices.
fn check_the_rest(run: &Run, report: &mut Report) {
    let adapter = &run.plan().adapter;
    let mut add = |message: String, fix: &str, tensors: Vec<_>| {
        let finding = Finding::error(&RULE, message).fix(fix).tensors(tensors);
        report.add(adapter.config.iter().fold(finding, |finding, &config| finding.file(&run.files()[config])));
    };
    if !adapter.unsaved.is_empty() {
        let named = fold_names(adapter.unsaved.iter().map(|module| &module.name));
        let message = format!("target_modules names {named}, for which nothing was saved, so they load with no update");
        add(message, &format!("{OTHER_BASE}, with its own adapter_config.json, or save the adapter again"), Vec::new());
    }
    let copies = adapter.missing.iter().filter(|parameter| parameter.loading != Loading::Missing);
    if let copies @ [_, ..] = &copies.map(|parameter| &parameter.name).collect::<Vec<_>>()[..] {
        let message = format!("modules_to_save names {}, which the adapter lacks, so PEFT stops", fold_names(copies));
        add(message, OTHER_CONFIG, Vec::new());
    }
    if !adapter.strays.is_empty() {
        let strays: Vec<_> = adapter.strays.iter().map(|stray| &run.tensors()[stray.tensor]).collect();
        let named = fold_names(strays.iter().map(|tensor| tensor.plain_key()));
        let message = format!("the base model has no place for {named}, so PEFT does not load it");
        add(message, &format!("{OTHER_BASE}, and name a head of your own in modules_to_save"), strays);
    }
}

fn check_planned(run: &Run, report: &mut Report) {
    let recipe = run.recipe();
    match run.plan().adapter.planned.as_ref().map(|planned| planned.fit) {
        Some(_) if !report.needs(&RULE, recipe, &["lora_targets"]) => {}
        Some(Fit::Fits) => {}
        Some(Fit::NoPlace) => {
            let (targets, cause) = (recipe.value("lora_targets"), recipe.cite("lora_targets"));
            let message =
                format!("the targets {targets} ({cause}) name no module of this model, so no adapter can be made");
            let finding = Finding::error(&RULE, message).fix("name modules that this model has, or all linear layers");
            report.add(finding.change("lora_targets", vec!["all-linear"]));
        }
        _ => report.inapplicable(&RULE, "no LoRA tensors, and no planned targets on a whole model"),
    }
}
