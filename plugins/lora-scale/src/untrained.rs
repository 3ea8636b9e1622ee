use ckpt_audit_sdk::text::{count, is_lora};
use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run, Tensor, Value};

use crate::adapter::{Adapter, Module, names};

pub const RULE: Rule = Rule::new(
    "untrained",
    "Every B matrix is still zero",
    "B starts at zero (for an embedding, A does), and the first real step moves it. If it is still zero the \
     adapter changes nothing: it was frozen, left out of the optimizer, or cut off from the loss.\n\n\
     It is a warning when every module is zero. When only some are, as unused experts or a vision tower on text \
     data are, it is a note. The rule is silent when the run is known to be at its start: the saved step is 0, \
     only rates of 0 were used, or these are starting weights with a recipe and no training state. A captured \
     step is at its start when it is forward only, or when its optimizer holds the adapter and has taken at most one \
     step.\n\n\
     Check print_trainable_parameters(), and create the optimizer after adding the adapter.",
);

pub fn check<'a>(run: &Run, adapter: &Adapter<'a>, report: &mut Report) -> Result<()> {
    let starts_at_zero = |module: &Module<'a>| if module.is_embedding { module.a } else { module.b };
    if adapter.modules.iter().filter_map(starts_at_zero).all(|tensor| tensor.stats.is_none()) {
        report.inapplicable(&RULE, "no B matrix has values");
    }
    let is_zero = |module: &&Module<'a>| starts_at_zero(module).is_some_and(Tensor::is_all_zero);
    let zero: Vec<_> = adapter.modules.iter().filter(is_zero).collect();
    if zero.is_empty() || is_at_start(run) {
        return Ok(());
    }
    let finding = if zero.len() == adapter.modules.len() {
        Finding::warning(
            &RULE,
            format!("B is all zero in every one of {}, so the adapter changes nothing", count(zero.len(), "module")),
        )
        .fix("unless it is new, check that the LoRA parameters require grad and are given to the optimizer")
    } else {
        Finding::note(&RULE, format!("B is all zero in {}, which no gradient reached", names(zero.iter().copied())))
            .fix("if these modules should learn, check that the data and the loss pass through them")
    };
    report.add(finding.evidence("modules", zero.len()).tensors(zero.into_iter().filter_map(starts_at_zero)));
    Ok(())
}

fn is_at_start(run: &Run) -> bool {
    let log = run.file_named("trainer_state.json").map_or(&[][..], |file| file.metadata.get("log_history").items());
    let recorded = run
        .files()
        .iter()
        .flat_map(|file| ["global_step", "step", "iteration"].map(|key| run.number(file.metadata.get(key))));
    let of_optimizer = run
        .subjects()
        .filter(|t| t.position.is_some() && t.key() == "step")
        .map(|t| run.number(&Value::Tensor(t.index)));
    let step = recorded.chain(of_optimizer).flatten().reduce(f64::max);
    if run.captured_step().is_some() {
        // A captured step shows whether the optimizer holds the adapter at all.
        let mut trained = run.plan().trainables.iter().filter_map(|trainable| trainable.weight);
        let trains = trained.any(|weight| is_lora(run.tensors()[weight].key()));
        return !run.recipe().training || trains && step.is_none_or(|step| step <= 1.0);
    }
    match step {
        Some(0.0) => true,
        // A warm-up's first rate is 0.
        Some(1.0) => {
            log.iter().all(|entry| entry.get("learning_rate").as_f64().is_none_or(|rate| rate == 0.0))
                && run.file_named("trainer_state.json").is_some()
        }
        Some(_) => false,
        None => {
            run.recipe().training
                && run.file_named("training_args.bin").is_none()
                && run.subjects().all(|tensor| tensor.position.is_none())
        }
    }
}
