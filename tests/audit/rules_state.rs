use ckpt_audit_sdk::Dtype;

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

/// The state dict of one parameter, with the keys that a library saves beside `lr` and `weight_decay`.
fn saved(options: &str, betas: &[f64], eps: Option<f64>, state: &str) -> Py {
    let mut group = vec![("lr", 1e-3.into()), ("weight_decay", 0.0.into()), ("params", Py::List(vec![Py::Int(0)]))];
    group.extend(options.split_whitespace().map(|option| (option, 0.0.into())));
    group.extend((!betas.is_empty()).then(|| ("betas", Py::List(betas.iter().map(|&beta| beta.into()).collect()))));
    group.extend(eps.map(|eps| ("eps", eps.into())));
    let state = dict(state.split_whitespace().map(|key| (key, tensor(&[10, 10], &[1e-3]))));
    dict([("state", dict([(0, state)])), ("param_groups", Py::List(vec![dict(group)]))])
}

fn setting(ran: &Ran, key: &str) -> serde_json::Value {
    let recipe = ran.list("checkpoints")[0]["recipe"].as_array().unwrap().clone();
    recipe.into_iter().find(|entry| entry["key"] == key).map(|entry| entry["value"].clone()).unwrap_or_default()
}

#[test]
fn the_kind_comes_from_the_keys_and_one_that_is_not_implemented_is_refused() {
    let (two, eps, moments) = (&[0.9, 0.999][..], Some(1e-8), "exp_avg exp_avg_sq");
    for (kind, optimizer) in [
        ("nadam", saved("momentum_decay differentiable", two, eps, moments)),
        ("radam", saved("maximize differentiable", two, eps, moments)),
        ("lamb", saved("bias_correction grad_averaging", two, eps, moments)),
        ("prodigy", saved("d d_coef", two, eps, "s p0 exp_avg exp_avg_sq")),
        ("schedule-free", saved("weight_lr_power", two, eps, "z exp_avg_sq")),
        ("galore", saved("rank update_proj_gap", two, eps, moments)),
        ("adam-variant", saved("", two, eps, "exp_avg exp_avg_sq slow_buffer")),
        ("lion", saved("", two, None, "exp_avg")),
        // bitsandbytes'
        ("lion", saved("", two, Some(0.0), "state1")),
        ("lion", saved("", two, Some(0.0), "")),
        ("sgd", saved("", &[0.9, 0.0], Some(0.0), "state1")),
        ("rmsprop", saved("", &[0.99, 0.0], eps, "state1")),
        ("adamw-32bit", saved("", two, eps, "state1 state2")),
        ("lamb", saved("", two, eps, "state1 state2 unorm_vec")),
        ("ademamix", saved("", &[0.9, 0.999, 0.9999], eps, "state1 state2")),
    ] {
        assert_eq!(setting(with(optimizer.clone()).finds(&[]), "optimizer"), kind);
        let scratch = Scratch::new();
        scratch.copy("tiny-llama", "run").pth("run/optimizer.pt", &optimizer).write("a.yaml", "optim: adamw_torch");
        let replayed = scratch.run("replay run --data @train.jsonl --config a.yaml");
        if kind == "lion" { _ = replayed.says("stayed finite") } else { replayed.fails(kind) }
    }
}

#[test]
fn another_optimizers_state_is_set_aside_when_one_is_chosen() {
    let scratch = Scratch::new();
    let nadam = saved("momentum_decay", &[0.9, 0.999], Some(1e-8), "exp_avg exp_avg_sq");
    scratch.copy("tiny-llama", "run").pth("run/optimizer.pt", &nadam);
    scratch.run("replay run --data @train.jsonl --set optimizer=adamw").says("starts afresh").says("stayed finite");
}

#[test]
fn each_of_several_optimizers_is_judged_by_its_own_kind() {
    let of = |state| saved("", &[0.9, 0.99], Some(0.0), state);
    let ran = with(Py::List(vec![of("state1"), of("state1 state2")]));
    ran.finds(&["error optimizer-state/bad-hyperparameter"]).says("group 0 of optimizer/1 has eps = 0");
}

#[test]
fn masters_in_half_precision_are_seen() {
    for (dtype, wanted) in [(Dtype::BF16, "bfloat16".into()), (Dtype::F32, serde_json::Value::Null)] {
        let ran = with(dict([("master_params", Py::List(vec![weight(&[10, 10]).to(dtype).into()]))]));
        assert_eq!(setting(&ran, "master_dtype"), wanted);
    }
}

#[test]
fn an_unresolved_rate_is_not_checked() {
    let scratch = Scratch::new();
    scratch.write("a.sh", "python train.py --learning_rate $RATE --weight_decay 0.1");
    scratch.run("@healthy.pth --config a.sh --require optimizer-state/bad-hyperparameter").fails("--set lr=VALUE");
}
