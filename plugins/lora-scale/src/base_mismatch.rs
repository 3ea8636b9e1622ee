use ckpt_audit_sdk::text::count;
use ckpt_audit_sdk::{Finding, Report, Result, Role, Rule, Run};

use crate::adapter::{Adapter, Module, names, tensors};
use crate::base::{Base, fits};

pub const RULE: Rule = Rule::new(
    "base-mismatch",
    "The adapter's keys or shapes do not fit its base",
    "PEFT matches saved tensors to modules by name, and skips those that match nothing. An adapter that was saved \
     through torch.compile, DDP or FSDP keeps the wrapper's prefix, so it loads as nothing. One that was trained \
     on another model has other names or shapes.\n\n\
     Each of these is an error. Names and shapes are compared only when the base is at hand: in the checkpoint, \
     given with --base, or named by adapter_config.json and on disk.\n\n\
     Unwrap the model before saving, or strip the prefix from the keys. Otherwise use the base that it was trained \
     on.",
);

const WRAPPERS: &[&str] = &["_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."];
const PREFIXES: &[(&str, &str)] = &[
    ("module.", "module."),
    ("base_model.model.module.", "module."),
    ("base_model.model.base_model.model.", "base_model.model."),
];

fn wrapper_of(module: &Module) -> Option<&'static str> {
    let prefix = PREFIXES.iter().find(|(start, _)| module.name.starts_with(start)).map(|(_, extra)| *extra);
    WRAPPERS.iter().copied().find(|wrapper| module.name.contains(wrapper)).or(prefix)
}

pub fn check(run: &Run, adapter: &Adapter, report: &mut Report) -> Result<()> {
    let mut add = |message: String, fix: &str, modules: &[&Module]| {
        let finding = Finding::error(&RULE, message).fix(fix).evidence("modules", modules.len());
        report.add(finding.tensors(tensors(modules.iter().copied())));
    };
    // A whole training checkpoint is loaded back into the same wrappers.
    let is_for_peft = adapter.config.is_some();
    let (wrapped, plain): (Vec<_>, Vec<_>) =
        adapter.modules.iter().partition(|module| is_for_peft && wrapper_of(module).is_some());
    if let Some(wrapper) = wrapped.first().and_then(|module| wrapper_of(module)) {
        let message = format!(
            "the keys of {} keep a wrapper's extra {wrapper:?}, so PEFT matches none of them and loads nothing",
            count(wrapped.len(), "module")
        );
        add(message, &format!("strip {wrapper:?} from the keys, and unwrap the model before saving"), &wrapped);
    }

    let base = Base::find(run);
    let fix = "use the base model that the adapter was trained on";
    let absent: Vec<_> = plain.iter().copied().filter(|module| base.weight_of(module).is_none()).collect();
    // Other layouts adapt several models in one file, of which the base is only one.
    let should_match = (is_for_peft || absent.len() == plain.len()) && !adapter.stacks_experts();
    let unchecked = base.lack().filter(|_| !absent.is_empty());
    if should_match && !absent.is_empty() && unchecked.is_none() {
        add(format!("the base model has no module {}", names(absent.iter().copied())), fix, &absent);
    }

    let shapes = plain
        .iter()
        .filter(|module| module.rank().is_some())
        .filter_map(|&module| Some((module, module.pair()?, base.weight_of(module)?)));
    let misfits: Vec<_> =
        shapes.filter(|(_, (a, b), weight)| weight.role == Role::Weight && !fits(a, b, weight)).collect();
    if let Some((_, (a, b), weight)) = misfits.first() {
        let modules: Vec<_> = misfits.iter().map(|(module, ..)| *module).collect();
        let product = [&b.shape[..1], &a.shape[1..]].concat();
        add(
            format!(
                "B·A is {product:?} where the base weight is {:?}, in {}",
                weight.shape,
                names(modules.iter().copied())
            ),
            fix,
            &modules,
        );
    }
    if let Some(reason) = unchecked {
        report.skip(&RULE, reason);
    }
    Ok(())
}
