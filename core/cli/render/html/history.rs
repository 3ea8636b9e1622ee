use std::collections::BTreeSet;

use ckpt_audit_engine::figures::Logged;
use ckpt_audit_sdk::text::{count, number};
use maud::{Markup, html};

use super::plot::{Axis, BOTTOM, Plot, TOP};

/// A series whose ends are further apart than this factor gets a logarithmic axis.
const WIDE: f64 = 100.0;

pub fn draw(history: &[Logged]) -> Markup {
    let losses: Vec<_> = history.iter().map(|entry| (entry.step, entry.loss)).collect();
    let norms: Vec<_> = history.iter().filter_map(|entry| Some((entry.step, entry.grad_norm?))).collect();
    html! {
        (chart("Loss", &losses))
        @if !norms.is_empty() { (chart("Gradient norm", &norms)) }
    }
}

fn chart(title: &str, series: &[(f64, f64)]) -> Markup {
    let (finite, broken): (Vec<(f64, f64)>, Vec<_>) = series.iter().partition(|(_, value)| value.is_finite());
    let values = || finite.iter().map(|(_, value)| *value);
    let (least, most) = (values().fold(f64::MAX, f64::min), values().fold(0.0, f64::max));
    let plot = Plot {
        x: Axis::linear(series.iter().map(|(step, _)| *step).chain([0.0])),
        y: if least > 0.0 && most > WIDE * least {
            Axis::logarithmic(values())
        } else {
            Axis::linear(values().chain([0.0, most * 1.1]))
        },
    };
    // Steps that share a column of the picture are drawn as their two extremes, so a long log stays small and keeps its spikes.
    let column = |step: f64| plot.x(step).round() as i32;
    let extremes = finite.chunk_by(|a, b| column(a.0) == column(b.0)).flat_map(|steps| {
        let heights = || steps.iter().map(|(_, value)| plot.y(*value));
        [heights().fold(TOP, f64::max), heights().fold(BOTTOM, f64::min)]
            .map(|y| format!("{},{y} ", column(steps[0].0)))
    });
    let marks = html! {
        @for x in broken.iter().map(|(step, _)| column(*step)).collect::<BTreeSet<_>>() {
            line.broken x1=(x) x2=(x) y1=(TOP) y2=(BOTTOM) {}
        }
        polyline points=(extremes.collect::<String>()) {}
        @if let Some((step, value)) = finite.last() { circle cx=(column(*step)) cy=(plot.y(*value)) r="3" {} }
    };
    let last =
        finite.last().map(|(step, value)| format!("The last finite value is {}, at step {step}. ", number(*value)));
    let first_broken = broken
        .first()
        .map(|(step, _)| format!("Not finite at {}, from step {step}.", count(broken.len(), "logged step")));
    plot.figure(title, "step", marks, &last.into_iter().chain(first_broken).collect::<String>())
}
