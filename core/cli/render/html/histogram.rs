use ckpt_audit_engine::figures::Histogram;
use ckpt_audit_sdk::text::{count, grouped, number, percent};
use maud::{Markup, html};

use super::plot::{Axis, BOTTOM, FLOAT16_LEAST, FLOAT16_LEAST_NORMAL, FLOAT16_MAX, Plot, TOP, tenths};

/// The powers of two that have a bar. The first and the last also hold all that lies beyond them.
const LOWEST: i32 = -49;
const HIGHEST: i32 = 28;

pub fn draw(title: &str, histogram: &Histogram) -> Markup {
    let bar = |power: i32| {
        let (first, last) =
            (if power == LOWEST { i32::MIN } else { power }, if power == HIGHEST { i32::MAX } else { power });
        (power, histogram.count(first..=last))
    };
    let bars: Vec<_> = (LOWEST..=HIGHEST).map(bar).filter(|(_, values)| *values > 0).collect();
    if bars.is_empty() {
        return html! { figure { h3 { (title) } figcaption { (caption(histogram)) } } };
    }
    let plot = Plot {
        x: Axis::logarithmic([LOWEST, HIGHEST + 1].map(|power| 2f64.powi(power))),
        y: Axis::counts(bars.iter().map(|(_, values)| *values).max().unwrap_or(1)),
    };
    let limits = [
        (FLOAT16_LEAST, "least", "end"),
        (FLOAT16_LEAST_NORMAL, "least normal", "start"),
        (FLOAT16_MAX, "65,504", "middle"),
    ];
    let marks = html! {
        @for (power, values) in bars {
            @let (from, to) = (2f64.powi(power), 2f64.powi(power + 1));
            rect.bar.outside[to <= FLOAT16_LEAST || from > FLOAT16_MAX]
                x=(plot.x(from)) width=(tenths(plot.x(to) - plot.x(from) - 0.6))
                y=(plot.y(values as f64)) height=(tenths(BOTTOM - plot.y(values as f64))) {
                title {
                    (count(values, "value"))
                    @if power > LOWEST { " from " (number(from)) }
                    @if power < HIGHEST { " below " (number(to)) }
                }
            }
        }
        @for (limit, label, anchor) in limits {
            line.limit x1=(plot.x(limit)) x2=(plot.x(limit)) y1=(TOP - 2.0) y2=(BOTTOM) {}
            text.limit x=(plot.x(limit)) y=(TOP - 6.0) text-anchor=(anchor) { (label) }
        }
    };
    plot.figure(title, "magnitude", marks, &caption(histogram))
}

fn caption(histogram: &Histogram) -> String {
    let amount = |values: u64| match values as f64 / histogram.total() as f64 {
        ..1e-3 => grouped(values),
        share => percent(share),
    };
    let facts = [
        ("NaN or infinite", histogram.non_finite),
        ("Zero", histogram.zeros),
        ("Would become 0 in float16", histogram.underflow_float16),
        ("Would overflow float16", histogram.overflow_float16),
    ];
    let facts = facts.into_iter().filter(|(_, values)| *values > 0);
    let facts: String = facts.map(|(what, values)| format!(" {what}: {}.", amount(values))).collect();
    format!("{}.{facts}", count(histogram.total(), "value"))
}
