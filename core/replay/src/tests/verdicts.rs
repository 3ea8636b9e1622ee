//! Finite is not fixed.

use super::diagnosis::{overflowing_mlp, overflowing_scores, with_empty_row};
use super::fixture::{Fixture, assignments};
use crate::Verdict::{Confirmed, Diverges, Drifts, Fails};

fn half_adam() -> Fixture {
    let mut fixture = Fixture::open("llama").set(r#""dtype": "float16", "eps": 1e-8, "lr": 3e-5"#);
    fixture.steps = 1;
    fixture
}

#[test]
fn the_usual_cures_for_float16_adam_get_their_verdicts() {
    for (change, verdict, reason) in [
        (r#""lr": 1e-7"#, Fails, "step 0, optimizer"),
        (r#""eps": 1e-6"#, Drifts, "too large"),
        (r#""dtype": "bfloat16""#, Drifts, "rounded away"),
        (r#""dtype": "float32""#, Confirmed, "1.00x, cosine 1.00"),
        (r#""dtype": "float32", "autocast": "float16", "loss_scale": "dynamic""#, Confirmed, "1.00x"),
        (r#""master_weights": true"#, Confirmed, "1.00x"),
    ] {
        let fix = half_adam().fix(change);
        assert!(fix.verdict == verdict && fix.reason.contains(reason), "{change}: {:?}, {}", fix.verdict, fix.reason);
    }
}

#[test]
fn a_good_first_step_that_loses_its_second_moments_drifts() {
    let fix = half_adam().set(r#""lr": 1e-2"#).fix(r#""fused": true"#);
    assert!(fix.verdict == Drifts && fix.update_cosine.unwrap().0 > 0.99 && fix.reason.contains("second moments"));
}

#[test]
fn a_change_that_learns_nothing_is_never_confirmed() {
    assert_eq!(half_adam().fix(r#""dtype": "float32", "lr": 0"#).verdict, Drifts);
    // Here weight decay alone moves the weights, and does so exactly as in the reference.
    let mut empty = with_empty_row(1);
    empty.steps = 1;
    assert_eq!(empty.fix(r#""loss_reduction": "step", "framework": "trl""#).verdict, Drifts);
}

#[test]
fn a_change_that_only_puts_off_the_bad_row_fails() {
    let mut fixture = with_empty_row(3).set(r#""grad_accum": 3"#);
    fixture.steps = 1;
    let fix = fixture.fix(r#""grad_accum": 1"#);
    assert_eq!((fix.verdict, fix.run.first_non_finite.unwrap().step), (Fails, 2));
}

#[test]
fn a_new_lora_is_judged_over_two_steps_with_its_halves_apart() {
    let lora = || half_adam().set(r#""lora_r": 2, "trainable_dtype": "float16""#);
    assert!(lora().fault().site.contains("lora_A"));
    let fix = lora().fix(r#""dtype": "bfloat16", "trainable_dtype": "bfloat16""#);
    assert!(fix.verdict == Drifts && fix.reason.starts_with("lora_A"), "{}", fix.reason);
    let fix = lora().fix(r#""trainable_dtype": "float32", "loss_scale": "dynamic""#);
    assert_eq!((fix.verdict, fix.run.steps.len(), fix.run.trainable_tensors), (Confirmed, 1, 8));
}

#[test]
fn the_search_goes_from_cheap_to_dear_and_stops_when_confirmed() {
    let search = half_adam().search(&[assignments(r#""supervise": "all""#), assignments(r#""dtype": "bfloat16""#)]);
    let tried: Vec<_> = search.fixes.iter().map(|fix| format!("{}: {}", fix.change, fix.verdict.name())).collect();
    assert_eq!(tried, ["dtype=bfloat16: drifts", "eps=1e-6: drifts", "dtype=float32 autocast=bfloat16: confirmed"]);
    assert_eq!(search.fixes[2].run.training_bytes, 2 * search.fixes[0].run.training_bytes);
    assert_eq!(search.untried[0].0.to_string(), "supervise=all");
}

#[test]
fn a_faithful_update_under_which_the_loss_runs_away_diverges() {
    for name in ["llama", "lora", "bert", "t5", "uie", "dpo", "kto", "orpo"] {
        for steps in [1, 3] {
            let mut fixture = Fixture::open(name).set(r#""lr": 1e-3"#);
            fixture.steps = steps;
            assert!(fixture.baseline().unwrap().is_sound(), "{name}");
            assert_eq!(fixture.fix(r#""lr": 30"#).verdict, Diverges, "{name}, {steps} steps");
        }
    }
}

#[test]
fn a_harder_row_or_a_rate_that_nobody_gave_is_no_divergence() {
    let mut fixture = Fixture::open("llama").set(r#""batch_size": 1, "lr": 1e-4"#).alter("lm_head.weight", 30.0, 0.0);
    fixture.rows.iter_mut().for_each(|row| row.sequences[0].labels.iter_mut().rev().skip(1).for_each(|it| *it = -100));
    let losses: Vec<_> = fixture.replay().survey().unwrap().1.iter().map(|row| row.loss.0).collect();
    fixture.rows.sort_by(|a, b| losses[a.number as usize - 1].total_cmp(&losses[b.number as usize - 1]));
    fixture.steps = 4;
    let run = fixture.baseline().unwrap();
    assert!(run.loss_after.0 > 1.5 * run.steps[0].loss.0 && run.divergence.is_none(), "{losses:?}");

    let mut fixture = Fixture::open("llama").set(r#""optimizer": "sgd""#).alter("model.norm.weight", 1e3, 0.0);
    fixture = fixture.alter("lm_head.weight", 1e-3, 0.0).set(r#""lr": 1e-3"#);
    assert!(fixture.baseline().unwrap().divergence.is_some());
    assert!(fixture.set(r#""lr": null"#).baseline().unwrap().divergence.is_none());
}

#[test]
fn the_search_ends_with_the_highest_rate_that_held() {
    let fixture = Fixture::open("llama").set(r#""lr": 50"#).alter("model.norm.weight", 30.0, 0.0).alter(
        "lm_head.weight",
        0.01,
        0.0,
    );
    let fixes = fixture.search(&[]).fixes;
    let (best, others) = fixes.split_last().unwrap();
    let rate = best.change.get("lr").as_f64().unwrap();
    assert!(best.verdict == Confirmed && best.is_highest_rate && best.run.loss_after.0 < best.run.steps[0].loss.0);
    assert!(fixture.fix(&format!(r#""lr": {}"#, 3.4 * rate)).run.has_risen);
    for key in ["lr", "warmup", "max_grad_norm"] {
        assert!(others.iter().any(|fix| fix.verdict == Diverges && !fix.change.get(key).is_null()), "{key}");
    }
}

#[test]
fn a_nan_that_a_high_rate_leads_to_is_not_cured_by_a_wider_dtype() {
    let mut fixture = Fixture::open("lora").set(r#""autocast": "float16", "lr": 30"#);
    fixture.steps = 4;
    assert!(fixture.fault().step > 0);
    let fixes = fixture.search(&[]).fixes;
    assert!(fixes.iter().any(|fix| fix.verdict == Diverges && fix.change.get("lr").is_null()));
    let best = fixes.last().unwrap();
    assert!(best.verdict == Confirmed && best.change.0.len() == 1 && best.is_highest_rate, "{}", best.change);
}

#[test]
fn the_search_cures_each_kind_of_fault() {
    for (fixture, first_tried) in [
        (overflowing_mlp().set(r#""autocast": "float16""#), "autocast=bfloat16"),
        (overflowing_scores(), "attention=sdpa"),
        (Fixture::open("llama").set(r#""autocast": "float16", "loss_scale": 1e9"#), "loss_scale=dynamic"),
        (Fixture::open("kto-pair").set(r#""batch_size": 2"#), "order=balanced"),
        (with_empty_row(2), "drop_empty=true"),
    ] {
        let fixes = fixture.search(&[]).fixes;
        assert_eq!(fixes[0].change.to_string(), first_tried);
        assert_eq!(fixes.last().unwrap().verdict, Confirmed, "after {first_tried}");
    }
}
