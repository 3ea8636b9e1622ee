//! Axes and a frame for the page's charts.

use ckpt_audit_sdk::text::number;
use maud::{Markup, html};

pub const FLOAT16_MAX: f64 = 65504.0;
/// Below this float16 loses precision, and below the next it has only 0.
pub const FLOAT16_LEAST_NORMAL: f64 = 1.0 / 16384.0;
pub const FLOAT16_LEAST: f64 = FLOAT16_LEAST_NORMAL / 1024.0;

const LEFT: f64 = 52.0;
const RIGHT: f64 = 506.0;
pub const TOP: f64 = 18.0;
pub const BOTTOM: f64 = 170.0;
const MOST_TICKS: f64 = 6.0;

/// On a logarithmic axis the ends are powers of ten.
#[derive(Clone, Copy)]
pub struct Axis {
    low: f64,
    high: f64,
    is_logarithmic: bool,
}

impl Axis {
    /// An axis that holds every finite value.
    pub fn linear(values: impl IntoIterator<Item = f64>) -> Self {
        let finite = values.into_iter().filter(|value| value.is_finite()).map(|value| (value, value));
        let (low, high) = finite.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
        let margin = if high > low { 0.0 } else { (high.abs() / 10.0).max(0.5) };
        Self { low: low - margin, high: high + margin, is_logarithmic: false }
    }

    /// An axis that holds every finite value above 0.
    pub fn logarithmic(values: impl IntoIterator<Item = f64>) -> Self {
        let Self { low, high, .. } = Self::linear(values.into_iter().map(f64::log10));
        Self { low: low.floor(), high: high.ceil(), is_logarithmic: true }
    }

    /// A logarithmic axis that starts below 1, so that a single outlier has a bar.
    pub fn counts(most: u64) -> Self {
        Self { low: -0.5, high: (most.max(10) as f64).log10().ceil(), is_logarithmic: true }
    }

    /// From 0 to 1. What lies outside is put at the nearer end.
    fn share(self, value: f64) -> f64 {
        let value = if self.is_logarithmic { value.log10() } else { value };
        let share = (value - self.low) / (self.high - self.low);
        if share.is_nan() { 0.0 } else { share.clamp(0.0, 1.0) }
    }

    fn ticks(self) -> impl Iterator<Item = f64> {
        let least = (self.high - self.low) / MOST_TICKS;
        let power = 10f64.powf(least.log10().floor());
        let step = [1.0, 2.0, 5.0].map(|it| it * power).into_iter().find(|step| *step >= least).unwrap_or(10.0 * power);
        let step = if self.is_logarithmic { step.max(1.0) } else { step };
        let ticks = (0..=MOST_TICKS as u32).map(move |at| ((self.low / step).ceil() + f64::from(at)) * step);
        ticks
            .filter(move |tick| *tick <= self.high)
            .map(move |tick| if self.is_logarithmic { 10f64.powf(tick) } else { tick })
    }
}

pub struct Plot {
    pub x: Axis,
    pub y: Axis,
}

impl Plot {
    pub fn x(&self, value: f64) -> f64 {
        tenths(LEFT + (RIGHT - LEFT) * self.x.share(value))
    }

    pub fn y(&self, value: f64) -> f64 {
        tenths(BOTTOM - (BOTTOM - TOP) * self.y.share(value))
    }

    /// A dashed line across the plot.
    pub fn limit(&self, value: f64, label: &str) -> Markup {
        html! {
            line.limit x1=(LEFT) x2=(RIGHT) y1=(self.y(value)) y2=(self.y(value)) {}
            text.limit x=(LEFT + 4.0) y=(self.y(value) - 4.0) { (label) }
        }
    }

    pub fn figure(&self, title: &str, across: &str, marks: Markup, caption: &str) -> Markup {
        html! {
            figure {
                h3 { (title) }
                svg viewBox="0 0 520 204" role="img" aria-label=(title) {
                    @for tick in self.y.ticks() {
                        line.grid x1=(LEFT) x2=(RIGHT) y1=(self.y(tick)) y2=(self.y(tick)) {}
                        text x=(LEFT - 6.0) y=(self.y(tick) + 4.0) text-anchor="end" { (number(tick)) }
                    }
                    @for tick in self.x.ticks() {
                        text x=(self.x(tick)) y=(BOTTOM + 15.0) text-anchor="middle" { (number(tick)) }
                    }
                    text x=((LEFT + RIGHT) / 2.0) y=(BOTTOM + 30.0) text-anchor="middle" { (across) }
                    (marks)
                }
                figcaption { (caption) }
            }
        }
    }
}

pub fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}
