use ckpt_audit_engine::Replayed;
use ckpt_audit_engine::replayed::{Magnitude, Phase, Run};
use ckpt_audit_sdk::text::{bytes, number, percent};
use maud::{Markup, html};

use super::plot::{Axis, FLOAT16_LEAST_NORMAL, FLOAT16_MAX, Plot};
use crate::render::replay::{breaks, conclusion, loss, outcome, rankings};

/// The page's class and headline.
pub fn verdict(replayed: &Replayed) -> (&'static str, &'static str) {
    let is_finite = replayed.baseline.as_ref().is_some_and(|run| run.first_non_finite.is_none());
    let is_confirmed = replayed.confirmed().is_some();
    match (replayed.has_passed(), is_confirmed) {
        _ if replayed.comparison.as_ref().is_some_and(|it| it.parted.is_some()) => ("error", "The engines part"),
        (false, _) if replayed.baseline.as_ref().is_some_and(|run| run.divergence.is_some()) => match is_confirmed {
            true => ("error", "The run diverges, and a fix is confirmed"),
            false => ("error", "The run diverges, and no fix is confirmed"),
        },
        (true, true) => ("good", "The fix is confirmed"),
        (true, false) => ("good", "The run stays finite"),
        (false, true) => ("error", "The run breaks, and a fix is confirmed"),
        (false, false) if is_finite => ("error", "The fix is not confirmed"),
        (false, false) => ("error", "The run breaks, and no fix is confirmed"),
    }
}

pub fn headlines(replayed: &Replayed) -> Vec<String> {
    breaks(replayed).into_iter().chain(replayed.confirmed().map(|fix| format!("Use {}.", fix.change))).collect()
}

pub fn section(replayed: &Replayed) -> Markup {
    let Some(run) = &replayed.baseline else { return html! {} };
    html! {
        section #replay {
            h2 { "Replay" }
            p.quiet { code { (run.settings) } }
            @for note in &run.notes { p.quiet { (note) } }
            @for (title, rows) in rankings(replayed) {
                table {
                    tr { @for heading in &title { th { (heading) } } }
                    @for row in rows { tr { @for figure in row { td { (figure) } } } }
                }
            }
            table hidden[run.steps.is_empty()] {
                tr { th.figure { "step" } th.figure { "loss" } th.figure { "gradient norm" } th {} }
                @for (index, step) in run.steps.iter().enumerate() {
                    tr {
                        td.figure { (replayed.number_of(index)) } td.figure { (step.loss.known().map(loss).unwrap_or_default()) }
                        td.figure { (step.grad_norm.known().map(number).unwrap_or_default()) }
                        td { (outcome(index, step, run.first_non_finite.as_ref())) }
                    }
                }
            }
            .plots { (ranges(run, Phase::Forward, "Outputs, forward")) (ranges(run, Phase::Backward, "Gradients, backward")) }
            @if !(replayed.fixes.is_empty() && replayed.untried.is_empty()) { (fixes(replayed)) }
            @for line in conclusion(replayed, run) {
                @if let Some(item) = line.strip_prefix("- ") { ul { li { (item) } } } @else { p { (line) } }
            }
        }
    }
}

fn fixes(replayed: &Replayed) -> Markup {
    html! {
        table #fixes {
            tr { th { "change" } th { "verdict" } th.figure { "memory" } th { "update against float32" } }
            @for fix in &replayed.fixes {
                tr {
                    td { code { (fix.change) } }
                    td class=(fix.verdict.name()) { span.badge { (fix.verdict.name()) } }
                    td.figure { (bytes(fix.run.training_bytes)) }
                    td { (fix.reason) }
                }
            }
            @for untried in &replayed.untried {
                tr { td { code { (untried.change) } } td { "not run" } td {} td { (untried.reason) } }
            }
        }
    }
}

fn ranges(run: &Run, phase: Phase, title: &str) -> Markup {
    let seen: Vec<_> = run.ranges.iter().filter(|seen| seen.phase == phase).collect();
    let height = |seen: &Magnitude| if seen.peak.0.is_nan() { f64::INFINITY } else { seen.peak.0 };
    let Some(highest) = seen.iter().rev().max_by(|a, b| height(a).total_cmp(&height(b))) else { return html! {} };
    let plot = Plot {
        x: Axis::linear([0.0, seen.len() as f64 + 1.0]),
        y: Axis::logarithmic(seen.iter().map(|seen| seen.peak.0).chain([FLOAT16_LEAST_NORMAL, 4.0 * FLOAT16_MAX])),
    };
    let radius = if seen.len() > 150 { 1.8 } else { 3.0 };
    let marks = html! {
        @for (at, seen) in seen.iter().enumerate() {
            circle.outside[height(seen) > FLOAT16_MAX] cx=(plot.x(at as f64 + 1.0)) cy=(plot.y(height(seen))) r=(radius) {
                title { (seen.site) " " (seen.what) ": " (number(seen.peak.0)) " in " (seen.dtype) }
            }
        }
        (plot.limit(FLOAT16_MAX, "float16 ends"))
        (plot.limit(FLOAT16_LEAST_NORMAL, "float16's least normal"))
    };
    let peak = match highest.peak.0 {
        peak if peak.is_finite() => format!("{}, {} of float16's range", number(peak), percent(peak / FLOAT16_MAX)),
        peak => number(peak),
    };
    plot.figure(
        title,
        "in the order of execution",
        marks,
        &format!("Highest: {} {}, at {peak}.", highest.site, highest.what),
    )
}
