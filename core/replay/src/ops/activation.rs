//! Activation functions, by their names in `config.json`.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use ckpt_audit_compute::{Formula, Precision, Program, Real, formula};

use super::basic::precise_tanh;
use crate::Result;
use crate::tape::{Forward, Var};

const ROOT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f32 = 0.044715;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Relu,
    Gelu,
    /// The tanh approximation as one kernel.
    GeluTanh,
    /// The same written in Python, so that each part of it is rounded and can overflow.
    GeluNew,
    Tanh,
    Sigmoid,
}

impl Activation {
    pub const NAMES: &[(&str, Self)] = &[
        ("silu", Self::Silu),
        ("swish", Self::Silu),
        ("relu", Self::Relu),
        ("gelu", Self::Gelu),
        ("gelu_pytorch_tanh", Self::GeluTanh),
        ("gelu_new", Self::GeluNew),
    ];
}

/// The normal distribution's CDF, from Abramowitz and Stegun's formula 7.1.26 for erf.
#[inline(always)]
fn normal_cdf<R: Real>(x: R) -> R {
    let t = x.constant(1.0) / (x.abs() * (0.327_591_1 * FRAC_1_SQRT_2) + 1.0);
    let series = ((((t * 1.061_405_4 + -1.453_152) * t + 1.421_413_7) * t + -0.284_496_74) * t + 0.254_829_6) * t;
    let (tail, positive) = (series * (x * x * -0.5).exp() * 0.5, x.exceeds(x.constant(0.0)));
    positive + tail * (positive * -2.0 + 1.0)
}

#[inline(always)]
fn gelu_tanh<R: Real>(x: R, inner: Precision) -> R {
    let cubic = (((x * x).round(inner) * x).round(inner) * CUBIC).round(inner);
    ((x + cubic).round(inner) * ROOT_2_OVER_PI).round(inner).tanh().round(inner)
}

formula! { Activate { kind: Activation, inner: Precision } (x) -> [Each] {
    [match kind {
        Activation::Silu => x * x.sigmoid(),
        Activation::Relu => x * x.exceeds(x.constant(0.0)),
        Activation::Gelu => x * normal_cdf(x),
        Activation::Tanh => precise_tanh(x),
        Activation::Sigmoid => x.sigmoid(),
        Activation::GeluTanh | Activation::GeluNew => x * 0.5 * (gelu_tanh(x, inner) + 1.0).round(inner),
    }]
} }

formula! { Differentiate { kind: Activation, inner: Precision } (gradient, x) -> [Each] {
    [match kind {
        Activation::Silu => {
            let sigmoid = x.sigmoid();
            gradient * sigmoid * (x * sigmoid.one_minus() + 1.0)
        }
        Activation::Relu => gradient * x.exceeds(x.constant(0.0)),
        Activation::Gelu => gradient * (normal_cdf(x) + x * (x * x * -0.5).exp() * (0.5 * ROOT_2_OVER_PI)),
        Activation::Tanh => gradient * (x.tanh() * x.tanh()).one_minus(),
        Activation::Sigmoid => gradient * x.sigmoid() * x.sigmoid().one_minus(),
        Activation::GeluTanh | Activation::GeluNew => {
            let tanh = gelu_tanh(x, inner);
            let to_tanh = (gradient * x * 0.5).round(inner);
            let to_sum = ((to_tanh * (tanh * tanh).one_minus()).round(inner) * ROOT_2_OVER_PI).round(inner);
            let through_cube = (to_sum * CUBIC).round(inner) * ((x * x).round(inner) * 3.0).round(inner);
            (gradient * (tanh + 1.0).round(inner)).round(inner) * 0.5 + to_sum + through_cube.round(inner)
        }
    }]
} }

pub fn formulas() -> Vec<Box<dyn Program>> {
    use Activation::{Gelu, GeluNew, Relu, Sigmoid, Silu, Tanh};
    let (kinds, inner) = ([Silu, Relu, Gelu, GeluNew, Tanh, Sigmoid], Precision::F16);
    kinds
        .into_iter()
        .flat_map(|kind| [Activate { kind, inner }.program(), Differentiate { kind, inner }.program()])
        .collect()
}

impl Forward<'_> {
    pub fn activate(&mut self, site: &str, kind: Activation, x: &Var) -> Result<Var> {
        let Var { tensor: x, slot } = x.clone();
        // On a GPU, autocast runs `pow` in float32, and the rest of the Python formula follows it.
        let (inner, precision) = match (kind, self.settings.autocast) {
            (Activation::GeluNew, None) => (slot.precision, slot.precision),
            (Activation::GeluNew, Some(_)) => (Precision::F32, Precision::F32),
            _ => (Precision::F32, slot.precision),
        };
        let output = Activate { kind, inner }.of([&x]);
        self.output((site, "output"), output, precision, slot.wants_gradient(), move |back, gradient| {
            back.give(slot, Differentiate { kind, inner }.of([&gradient, &x]))
        })
    }
}
