//! Every tensor's gradient and update, against PyTorch's.

use ckpt_audit_compute::{Precision, Tensor};

use super::fixture::{Fixture, on_each_device};
use crate::batch::Batches;
use crate::models::{Model, settings_for};
use crate::network::Network;
use crate::optimizers::Stepper;
use crate::parameters::Parameters;
use crate::settings::{LossScale, Settings};
use crate::trainer::Trainer;
use crate::watch::Watch;
use crate::{Number, Places, SavedState, Step};

fn norm(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

fn assert_near(what: &str, got: &Tensor, wanted: &[f32], tolerance: f64) {
    assert_eq!(got.count(), wanted.len(), "{what}");
    let error = norm(got.to_vec().unwrap().into_iter().zip(wanted).map(|(got, wanted)| got - wanted));
    let size = norm(wanted.iter().copied());
    // The floor is for gradients that are 0 in theory and rounding noise in practice.
    assert!(error <= tolerance * size + 1e-7, "{what}: off by {error:e} of {size:e}");
}

/// Sums are ordered differently here, so results may be a few roundings apart in the narrowest dtype in use.
fn tolerance(settings: &Settings) -> f64 {
    match settings.autocast.or(settings.dtype) {
        Some(Precision::F16) => 4.0 * 2f64.powi(-10),
        Some(Precision::BF16) => 4.0 * 2f64.powi(-7),
        _ => 2e-5,
    }
}

fn load<'a>(fixture: &'a Fixture, model: &'a Model, settings: &Settings) -> Parameters<'a> {
    let from = (&fixture.bytes as _, &fixture.places.first);
    Parameters::load(&model.parameters, from, settings, &|_, _| {}).unwrap()
}

/// Either as a small model is run, or as one is that only just fits.
fn check_training(name: &str, is_tight: bool) {
    let mut fixture = Fixture::open(name);
    if !is_tight {
        fixture.places = Places::only(fixture.places.first.device.clone());
    }
    let settings = &settings_for(&fixture.subject, &fixture.recipe, &fixture.rows).unwrap();
    let model = Model::new(&fixture.subject, &fixture.bytes, settings).unwrap();
    let batches =
        Batches::new((&fixture.rows, &fixture.course), settings, model.architecture.sizes(), Some(0)).unwrap();
    let parameters = &load(&fixture, &model, settings);
    let has_room = !is_tight && parameters.device().is_gpu();
    parameters.place.resident.plan(&model.parameters, if has_room { u64::MAX } else { 0 });
    let network = Network { architecture: &*model.architecture, parameters, settings, recomputes: is_tight };
    let mut trainer = Trainer::new(network, (&batches, &fixture.course), fixture.steps, &|_, _, _| {}).unwrap();
    let tolerance = tolerance(settings);

    let (_, gradients) = trainer.gradients(&batches.of_step(0).unwrap(), "").unwrap();
    assert_eq!(gradients.iter().flatten().count(), fixture.count("gradient0/"));
    for (id, _) in parameters.trainable() {
        let name = &model.parameters[id].name;
        let gradient = gradients[id].as_ref().unwrap();
        // The softmax cancels this bias, so all that either side has for it is the rounding of larger terms.
        if let Some(attention) = name.strip_suffix("key.bias") {
            let usual = norm(fixture.values("gradient0", &format!("{attention}key.weight")).into_iter());
            assert!(norm(gradient.to_vec().unwrap().into_iter()) < tolerance * usual, "{name}");
            continue;
        }
        assert_near(name, gradient, &fixture.values("gradient0", name), tolerance);
    }
    for (index, wanted) in fixture.losses.iter().enumerate() {
        let loss = trainer.step(index).unwrap().loss.0;
        assert!((loss / wanted - 1.0).abs() < tolerance, "step {index}: loss {loss}, not {wanted}");
    }
    // In half precision one different rounding changes an update outright, so `check_optimizer` covers those.
    if settings.dtype.is_none() {
        for (id, now) in parameters.trainable() {
            let name = &model.parameters[id].name;
            assert_near(name, now, &fixture.values("after", name), tolerance);
        }
    }
}

/// Given PyTorch's own gradients, the optimizer must give PyTorch's weights: in half precision, bit for bit.
fn check_optimizer(name: &str) {
    let fixture = Fixture::open(name);
    let settings = &settings_for(&fixture.subject, &fixture.recipe, &fixture.rows).unwrap();
    let model = Model::new(&fixture.subject, &fixture.bytes, settings).unwrap();
    let parameters = &load(&fixture, &model, settings);
    let mut stepper = Stepper::new(settings, parameters);
    let scale = if let LossScale::Fixed(scale) = settings.loss_scale { scale } else { 1.0 };
    for index in 0..fixture.steps {
        let group = format!("gradient{index}");
        let gradient = |it: &crate::parameters::Parameter| {
            parameters.device().tensor(&fixture.values(&group, &it.name), &it.shape, Precision::F32).unwrap()
        };
        let gradients = model.parameters.iter().map(|it| it.trains.then(|| gradient(it))).collect();
        let mut step = Step { grad_norm: Number(stepper.norm(&gradients, scale).unwrap()), ..Step::default() };
        stepper.step((gradients, scale), settings.lr, &mut step, &mut Watch::default()).unwrap();
    }
    for (id, now) in parameters.trainable() {
        let name = &model.parameters[id].name;
        let tolerance = if parameters.optimizer_precision(id) == Precision::F32 { 1e-6 } else { 0.0 };
        assert_near(name, now, &fixture.values("after", name), tolerance);
    }
}

macro_rules! matches_pytorch {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            let name = stringify!($name).replace('_', "-");
            on_each_device(|| {
                check_optimizer(&name);
                check_training(&name, false);
                check_training(&name, true);
            });
        }
    )*};
}

matches_pytorch! {
    llama llama_tied_biased mistral qwen2 qwen3 gpt2 gpt2_options
    rope_linear rope_dynamic rope_llama3 rope_yarn rope_long
    uie lora_tied_embedding lora_nf4 lora_fp4 lora_int8
    lora lora_gpt2 sgd adam_accumulated step_reduction dpo kto kto_pair
    float16 float16_fused float16_master float16_sgd float16_gpt2 bfloat16 autocast
    float16_sdpa bfloat16_sdpa
    gemma gemma_float16 gemma_bfloat16 gemma2 gemma2_float16 gemma2_bfloat16 gemma3 gemma3_float16 gemma3_bfloat16
    phi3 phi3_float16 phi3_bfloat16 smollm3 smollm3_float16 smollm3_bfloat16
    glm glm_float16 glm_bfloat16 glm4 glm4_float16 glm4_bfloat16
    chatglm chatglm_float16 chatglm_bfloat16 chatglm3 chatglm3_float16 chatglm3_bfloat16
    mixtral mixtral_float16 mixtral_bfloat16 qwen2_moe qwen2_moe_float16 qwen2_moe_bfloat16
    qwen3_moe qwen3_moe_float16 qwen3_moe_bfloat16 t5 t5_float16 t5_bfloat16
    bert bert_float16 bert_bfloat16 roberta roberta_float16 roberta_bfloat16
    flan_t5 llama_regression head_saved_apart idle_experts router_trl
    label_smoothing dft packed ipo dpo_hinge dpo_robust dpo_mixed cpo simpo orpo
    dora dora_gpt2 pissa olora lora_embedding adafactor lion rmsprop amsgrad nesterov
}

#[test]
fn the_old_spelling_of_rope_means_the_same() {
    let old = r#""rope_parameters": null, "rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 4}"#;
    let losses = |fixture: Fixture| fixture.baseline().unwrap().loss_after;
    assert_eq!(losses(Fixture::open("rope-linear").configure(old)), losses(Fixture::open("rope-linear")));
}

#[test]
fn wrappers_prefixes_and_a_missing_first_part_do_not_hide_a_weight() {
    let wanted = Fixture::open("gpt2").baseline().unwrap().loss_after;
    for prefix in ["", "module._orig_mod.transformer."] {
        let mut fixture = Fixture::open("gpt2");
        fixture.subject.weights.iter_mut().for_each(|it| it.name = it.name.replace("transformer.", prefix));
        assert_eq!(fixture.baseline().unwrap().loss_after, wanted);
    }
}

#[test]
fn resuming_from_saved_moments_takes_the_step_that_pytorch_took_next() {
    // With all rows in each batch, the second step differs from the first only by its weights and state.
    let mut fixture = Fixture::open("llama");
    let wanted = fixture.baseline().unwrap().loss_after.0;
    for index in 0..fixture.subject.weights.len() {
        let name = fixture.subject.weights[index].name.clone();
        let (weights, gradients) = (fixture.values("weight", &name), fixture.values("gradient0", &name));
        let stepped =
            weights.iter().zip(&gradients).map(|(weight, it)| weight * (1.0 - 1e-4) - it / (it.abs() + 1e-6) * 1e-2);
        fixture.subject.weights[index].stored = fixture.store(&name, stepped);
        fixture.subject.weights[index].state = SavedState {
            tensors: vec![
                ("exp_avg", fixture.store(&name, gradients.iter().map(|it| it * 0.1))),
                ("exp_avg_sq", fixture.store(&name, gradients.iter().map(|it| it * it * 0.001))),
            ],
            step: 1,
            ..SavedState::default()
        };
    }
    fixture.steps = 1;
    let run = fixture.baseline().unwrap();
    assert!((run.steps[0].loss.0 - fixture.losses[1]).abs() < 1e-5);
    assert!((run.loss_after.0 - wanted).abs() < 1e-5);
}
