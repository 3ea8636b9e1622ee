//! What a replay shows, and what it leaves open, in sentences.

use ckpt_audit_engine::replayed::{CapturedStep, Fix, Phase, Run};
use ckpt_audit_engine::{Engine, Replayed};
use ckpt_audit_sdk::text::{count, grouped, list};

/// How many keys a sentence names. JSON has them all.
const MOST_NAMED: usize = 20;

fn left_to_suspect(replayed: &Replayed, run: &Run) -> String {
    let others = match replayed.caveats.is_empty() {
        true if replayed.engine == Some(Engine::Torch) => "later steps, dropout, and training's own code or device",
        true => "later steps, dropout, and training's own kernels or device",
        false => "later steps, dropout, and what replay assumed or did not apply",
    };
    let size = |key| run.settings.get(key).as_u64().unwrap_or(1);
    let steps = replayed.total_rows.div_ceil(size("batch_size") * size("grad_accum"));
    if let Some(steps) = replayed.steps_to_next_save.filter(|&steps| steps > run.steps.len() as u64) {
        format!("Left to suspect: the steps up to the run's next save, which --steps {steps} takes as the run did.")
    } else if (run.rows.len() as u64) < replayed.total_rows {
        let is_more = steps > run.steps.len() as u64 && replayed.first_step.is_none();
        let all = if is_more { format!(", or all with --steps {steps}") } else { String::new() };
        let alone = if replayed.engine == Some(Engine::Torch) { "" } else { ", each by itself with --rows all" };
        format!("Left to suspect: other rows (--rows longest{alone}{all}), {others}.")
    } else if replayed.report.findings.iter().any(|finding| finding.is_alarm()) {
        format!("Left to suspect: the findings above, {others}.")
    } else if !replayed.caveats.is_empty() || replayed.engine != Some(Engine::Native) {
        format!("Every row replays finite and nothing was found. Left to suspect: {others}.")
    } else {
        "Every row replays finite and nothing was found, so if training's loss is NaN within these steps, the training \
         device and its kernels are what is left to suspect. On that machine, --engine both names the first module at \
         which PyTorch's differ. A later NaN may need more --steps, or dropout."
            .to_owned()
    }
}

pub fn conclusion(replayed: &Replayed, run: &Run) -> Vec<String> {
    let mut lines = match &replayed.captured {
        Some(captured) => captured_conclusion(replayed, captured, run, &run.device.to_uppercase()),
        None => match &replayed.each_row {
            Some(all) => super::each_row::sentences(all, replayed.total_rows, run),
            None => trained_conclusion(replayed, run),
        },
    };
    if let Some(divergence) = &run.divergence {
        let of = if replayed.captured.is_some() { "the step's own rows" } else { "the first step's rows" };
        lines.insert(0, format!("The run diverges: on {of}, {divergence}."));
    }
    let caveats = &replayed.caveats;
    for (lead, names, advice) in [
        ("Assumed", &caveats.assumed, " If training differs, say so with --set."),
        ("Left out", &caveats.left_out, ""),
        ("Unknown keys, not applied", &caveats.unknown_keys, ""),
    ] {
        lines.extend((!names.is_empty()).then(|| format!("{lead}: {}.{advice}", list(names, MOST_NAMED))));
    }
    lines
}

fn highest_rate(fix: &Fix) -> Option<String> {
    let rate = fix.change.get("lr");
    fix.is_highest_rate
        .then(|| format!("The rate is too high. The highest that held is {rate}; a longer run may need less."))
}

fn trained_conclusion(replayed: &Replayed, run: &Run) -> Vec<String> {
    let extent = |run: &Run| {
        let rows = format!("{} of {}", grouped(run.rows.len() as u64), count(replayed.total_rows, "row"));
        format!("{} on {rows}, on {}", count(run.steps.len(), "step"), run.device.to_uppercase())
    };
    let mut lines = Vec::new();
    if run.is_sound() {
        lines.push(format!("The run stayed finite for {}.", extent(run)));
    }
    lines.extend(replayed.comparison.iter().flat_map(super::comparison::sentences));
    if run.is_sound() && replayed.comparison.as_ref().is_none_or(|it| it.parted.is_none()) {
        lines.push(left_to_suspect(replayed, run));
    }
    match replayed.confirmed() {
        Some(fix @ Fix { run, how_to_apply, .. }) => {
            lines.extend(highest_rate(fix));
            let lead = if how_to_apply.is_empty() { "" } else { " In your trainer:" };
            lines.push(format!("Confirmed for {}.{lead}", extent(run)));
            lines.extend(how_to_apply.iter().map(|line| format!("- {line}")));
        }
        None if replayed.fixes.is_empty() && (run.is_sound() || !replayed.report.errors.is_empty()) => {}
        None => lines.push("No fix is confirmed. Try another with --fix KEY=VALUE.".to_owned()),
    }
    lines
}

fn live_conclusion(replayed: &Replayed, captured: &CapturedStep, run: &Run) -> Vec<String> {
    let extent = match captured.replayed.contains(&Phase::Optimizer) {
        true => "on the whole step, in the training process",
        false => "on the forward pass, by the model's output, in the process that ran it",
    };
    match replayed.confirmed() {
        Some(fix @ Fix { how_to_apply, .. }) => {
            let lead = format!("Confirmed {extent}.{}", if how_to_apply.is_empty() { "" } else { " In your trainer:" });
            highest_rate(fix)
                .into_iter()
                .chain([lead])
                .chain(how_to_apply.iter().map(|line| format!("- {line}")))
                .collect()
        }
        None if run.is_sound() && replayed.fixes.is_empty() && replayed.untried.is_empty() => {
            vec!["The step stayed finite.".to_owned()]
        }
        None => {
            vec!["No fix is confirmed. ckpt_audit.replay tries edited code or another setting on the batch.".into()]
        }
    }
}

fn captured_conclusion(replayed: &Replayed, captured: &CapturedStep, run: &Run, device: &str) -> Vec<String> {
    if captured.replayed.contains(&Phase::Forward) {
        return live_conclusion(replayed, captured, run);
    } else if let Some(advice) = &captured.advice {
        let why = "No fix was tried while the process lived, and its folder does not hold what that takes.";
        return vec![why.to_owned(), format!("Next, {advice}.")];
    }
    let mut lines = vec![format!("Only the optimizer phase was replayed, from the recorded gradients, on {device}.")];
    match replayed.confirmed() {
        Some(Fix { how_to_apply, .. }) => {
            let lead = if how_to_apply.is_empty() { "" } else { " In your trainer:" };
            lines.push(format!("The fix is confirmed for that phase.{lead}"));
            lines.extend(how_to_apply.iter().map(|line| format!("- {line}")));
            lines.push("Then capture again, to check the forward and backward passes under it.".to_owned());
        }
        None if run.first_non_finite.is_none() && replayed.fixes.is_empty() && replayed.untried.is_empty() => {
            lines.push("The step stayed finite. To catch a later one, use `audit run` or ckpt_audit.watch.".to_owned());
        }
        None if replayed.fixes.is_empty() => lines.push("No fix is confirmed.".to_owned()),
        None => lines.push("No fix is confirmed. Try another with --fix KEY=VALUE.".to_owned()),
    }
    lines
}
