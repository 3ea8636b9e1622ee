//! A planted fault is blamed on the module that made it.

use super::fixture::Fixture;
use crate::{Fault, Phase};

const DOWN: &str = "model.layers.1.mlp.down_proj";

fn place(fault: &Fault) -> (usize, Phase, &str) {
    (fault.step, fault.phase, &fault.site)
}

pub fn overflowing_mlp() -> Fixture {
    Fixture::open("llama").alter("model.layers.1.mlp.up_proj.weight", 1e3, 0.0).alter(
        &format!("{DOWN}.weight"),
        1e3,
        0.0,
    )
}

pub fn overflowing_scores() -> Fixture {
    let bias = |name| format!("model.layers.1.self_attn.{name}.bias");
    let fixture = Fixture::open("qwen2").alter(&bias("q_proj"), 1.0, 200.0).alter(&bias("k_proj"), 1.0, 200.0);
    fixture.set(r#""dtype": "float16", "attention": "eager", "optimizer": "sgd""#)
}

pub fn with_empty_row(row: usize) -> Fixture {
    let mut fixture = Fixture::open("llama").set(r#""batch_size": 1"#);
    fixture.rows[row - 1].sequences[0].labels.fill(-100);
    fixture
}

#[test]
fn an_activation_that_outgrows_float16_is_named_with_what_led_up_to_it() {
    for setting in [r#""dtype": "float16""#, r#""autocast": "float16""#] {
        let fault = overflowing_mlp().set(setting).fault();
        assert_eq!(place(&fault), (0, Phase::Forward, DOWN));
        assert!(fault.cause.ends_with("float16 ends at 65,504"), "{}", fault.cause);
        let before = fault.lead_up.last().unwrap();
        assert!(before.site == "model.layers.1.mlp" && before.peak.0 > 100.0, "{before:?}");
    }
}

#[test]
fn a_finite_run_names_the_module_nearest_to_overflow() {
    let run = Fixture::open("llama").alter(&format!("{DOWN}.weight"), 1e3, 0.0).set(r#""autocast": "float16""#);
    let nearest = &run.baseline().unwrap().closest_to_overflow[0];
    assert_eq!((nearest.site.as_str(), nearest.dtype), (DOWN, "float16"));
    assert_eq!(nearest.share_of_range.0, nearest.peak.0 / 65504.0);
}

#[test]
fn eager_scores_overflow_where_sdpa_does_not() {
    assert_eq!(place(&overflowing_scores().fault()), (0, Phase::Forward, "model.layers.1.self_attn"));
    assert!(overflowing_scores().set(r#""attention": "sdpa""#).baseline().unwrap().steps[0].loss.0.is_finite());
}

#[test]
fn float16_adam_divides_by_zero_even_at_a_rate_of_zero() {
    let run = Fixture::open("llama").set(r#""dtype": "float16", "eps": 1e-8, "lr": 0"#).baseline().unwrap();
    let json = serde_json::to_value(&run).unwrap();
    assert!(json["steps"][0]["loss"].is_f64() && json["steps"][1]["loss"] == "nan" && json["loss_after"] == "nan");
    let fault = run.first_non_finite.unwrap();
    assert_eq!(place(&fault), (0, Phase::Optimizer, "model.embed_tokens.weight"));
    assert!(fault.cause.contains("divide by zero"), "{}", fault.cause);
}

#[test]
fn a_fixed_scale_overflows_the_backward_pass_and_a_dynamic_one_backs_off() {
    let scaled = |scale: &str| overflowing_gradients().set(&format!(r#""loss_scale": {scale}"#));
    assert_eq!(scaled("65536").fault().phase, Phase::Backward);
    let run = scaled(r#""dynamic""#).baseline().unwrap();
    assert!(run.first_non_finite.is_none());
    let scale = run.steps[0].loss_scale.unwrap().0;
    let fault = scaled(&(2.0 * scale).to_string()).fault();
    assert_eq!((fault.step, fault.phase), (0, Phase::Backward));
}

fn overflowing_gradients() -> Fixture {
    Fixture::open("llama").alter("lm_head.weight", 50.0, 0.0).set(r#""autocast": "float16""#)
}

#[test]
fn gradients_that_underflow_and_updates_that_round_away_are_counted() {
    let step = |settings| Fixture::open("llama").set(settings).baseline().unwrap().steps.remove(0);
    let sound = step("");
    assert_eq!((sound.gradients_underflowed, sound.second_moments_lost), (0.0, 0.0));
    assert!(sound.updates_rounded_away < 0.01);
    let vanished = step(r#""autocast": "float16", "loss_scale": 1e-9"#);
    assert_eq!((vanished.grad_norm.0, vanished.gradients_underflowed), (0.0, 1.0));
    assert!(step(r#""dtype": "bfloat16", "lr": 1e-5"#).updates_rounded_away > 0.95);
}

#[test]
fn an_empty_batch_is_a_fault_of_the_loss_unless_its_step_has_other_labels() {
    let fault = with_empty_row(2).fault();
    assert_eq!((place(&fault), fault.rows.as_slice()), ((1, Phase::Loss, "loss"), &[2][..]));
    let run = with_empty_row(2).set(r#""loss_reduction": "step""#).baseline().unwrap();
    assert!(run.steps[1].loss.0.is_nan() && run.steps[1].grad_norm.0 == 0.0);
    assert_eq!(place(&run.first_non_finite.unwrap()), (1, Phase::Loss, "loss"));
    let shared = with_empty_row(2).set(r#""loss_reduction": "step", "grad_accum": 2"#).baseline().unwrap();
    assert!(shared.first_non_finite.is_none());
    let clamped = with_empty_row(2).set(r#""loss_reduction": "step", "framework": "trl""#).baseline().unwrap();
    assert_eq!((clamped.steps[1].loss.0, clamped.steps[1].grad_norm.0), (0.0, 0.0));
    assert_eq!(with_empty_row(2).set(r#""drop_empty": true"#).baseline().unwrap().rows, [1, 3]);
}

#[test]
fn a_weight_that_is_already_nan_is_not_blamed_on_the_arithmetic() {
    let fault = Fixture::open("llama").alter(&format!("{DOWN}.weight"), f32::NAN, 0.0).fault();
    assert_eq!(place(&fault), (0, Phase::Forward, DOWN));
    assert!(fault.cause.contains("down_proj.weight is already NaN"), "{}", fault.cause);
}

#[test]
fn masked_tokens_on_the_left_do_not_change_the_loss() {
    let mut padded = Fixture::open("llama");
    for sequence in padded.rows.iter_mut().flat_map(|row| &mut row.sequences) {
        sequence.attention_mask = Some([vec![0; 2], vec![1; sequence.input_ids.len()]].concat());
        sequence.input_ids.splice(..0, [7, 7]);
        sequence.labels.splice(..0, [-100, -100]);
    }
    assert!((padded.baseline().unwrap().steps[0].loss.0 - padded.losses[0]).abs() < 1e-5);
}
