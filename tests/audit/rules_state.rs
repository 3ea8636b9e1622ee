use crate::harness::{Ran, Scratch};
use crate::support::{Py, Tensor, dict, tensor, weight};

pub fn state(exp_avg: Tensor, exp_avg_sq: Tensor) -> Py {
    dict([("step", tensor(&[], &[5.0])), ("exp_avg", exp_avg), ("exp_avg_sq", exp_avg_sq)])
}

/// AdamW's state dict, with one hyperparameter set.
pub fn adam(states: Vec<Py>, key: &str, value: f64) -> Py {
    let params = Py::List((0..states.len() as i64).map(Py::Int).collect());
    let group = dict([
        ("betas", Py::List(vec![0.9.into(), 0.999.into()])),
        ("eps", 1e-8.into()),
        (key, value.into()),
        ("params", params),
    ]);
    dict([("state", dict(states.into_iter().enumerate())), ("param_groups", Py::List(vec![group]))])
}

fn with(optimizer: Py) -> Ran {
    let model = dict([("a.weight", weight(&[10, 10])), ("b.weight", weight(&[10, 10]))]);
    Scratch::new().pth("a.pth", &dict([("model", model), ("optimizer", optimizer)])).json("a.pth")
}

fn moments(first: &[f32], second: &[f32]) -> Py {
    state(tensor(&[10, 10], first), tensor(&[10, 10], second))
}

#[test]
fn a_second_moment_may_be_zero_only_with_the_first() {
    let healthy = moments(&[0.0, 1e-3, 1e-25], &[0.0, 1e-6, 0.0]);
    with(adam(vec![healthy.clone(), healthy.clone()], "lr", 0.0)).finds(&[]);
    let ran = with(adam(vec![healthy, moments(&[0.0, 1e-3], &[1e-6, 0.0])], "lr", 1e-3));
    ran.finds(&["error optimizer-state/second-moment-lost"]).says("exp_avg_sq of b.weight").spares("a.weight");
}

#[test]
fn state_that_could_be_either_parameters_is_not_named() {
    let ran = with(adam(vec![moments(&[1e-3], &[f32::INFINITY])], "lr", 1e-3));
    ran.finds(&["error nan-scan/non-finite"]).says("exp_avg_sq of parameter #0 [10, 10]").spares(".weight");
}

#[test]
fn impossible_hyperparameters_are_errors() {
    for (key, value) in [("lr", f64::NAN), ("lr", -1e-4), ("eps", 0.0), ("weight_decay", f64::INFINITY)] {
        with(adam(Vec::new(), key, value))
            .finds(&["error optimizer-state/bad-hyperparameter"])
            .says(&format!("has {key} ="));
    }
    Scratch::new().json("@healthy.pth --set betas=0.9,1").finds(&["error optimizer-state/bad-hyperparameter"]);
}

#[test]
fn state_of_another_model_is_a_warning() {
    with(adam(vec![state(weight(&[12, 10]), tensor(&[12, 10], &[1e-6]))], "lr", 1e-3))
        .finds(&["warning optimizer-state/shape-mismatch"]);
}

#[test]
fn a_scale_has_collapsed_at_one() {
    with(dict([("scale", 2.0), ("growth_factor", 2.0)])).finds(&[]);
    with(dict([("scale", 1.0), ("growth_factor", 2.0)])).finds(&["error optimizer-state/loss-scale-collapsed"]);
}
