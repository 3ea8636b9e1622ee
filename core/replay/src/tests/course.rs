//! Going on from a save, and finding the rows that break a step.

use super::fixture::{Fixture, on_each_device};
use crate::{Course, Phase, Scaler, Verdict};

/// Only the third row has the token whose embedding overflows float16.
fn with_hot_row() -> Fixture {
    let mut fixture = Fixture::open("llama").set(r#""dtype": "float16", "lora_r": 2, "lr": 1e-3"#);
    for row in &mut fixture.rows {
        row.sequences[0].input_ids.iter_mut().for_each(|id| *id = (*id).min(17));
    }
    fixture.rows[2].sequences[0].input_ids[1] = 18;
    let name = "model.embed_tokens.weight";
    let values =
        fixture.values("weight", name).into_iter().enumerate().map(|(at, it)| if at / 8 == 18 { 1e5 } else { it });
    let stored = fixture.store(name, values);
    fixture.subject.weights.iter_mut().find(|weight| weight.name == name).unwrap().stored = stored;
    fixture
}

#[test]
fn the_rows_that_are_enough_are_named_and_dropping_them_is_tried_beside_the_cure() {
    let fixture = with_hot_row();
    assert_eq!(fixture.fault().rows, [3]);
    let fixes = fixture.search(&[]).fixes;
    let confirmed = fixes.iter().filter(|fix| fix.verdict == Verdict::Confirmed).map(|fix| fix.change.to_string());
    assert_eq!(confirmed.collect::<Vec<_>>(), ["drop_rows=3", "dtype=bfloat16"]);
}

#[test]
fn a_fault_that_every_row_makes_is_not_put_on_any() {
    let fixture = super::diagnosis::overflowing_scores();
    assert_eq!(fixture.fault().rows, [1, 2, 3, 4]);
    assert!(fixture.search(&[]).fixes.iter().all(|fix| fix.change.get("drop_rows").is_null()));
}

#[test]
fn each_row_has_the_figures_of_a_step_on_it_alone() {
    on_each_device(|| {
        let mut fixture = with_hot_row();
        fixture.rows[3].sequences[0].labels.fill(-100);
        let (run, rows) = fixture.replay().survey().unwrap();
        let faults: Vec<_> = rows.iter().map(|row| row.first_non_finite.as_ref().map(|fault| fault.phase)).collect();
        assert_eq!(
            (faults, run.first_non_finite.unwrap().rows),
            (vec![None, None, Some(Phase::Forward), None], vec![3])
        );
        assert_eq!(rows[3].loss.known(), None);

        fixture.rows.remove(0);
        let step = &fixture.set(r#""batch_size": 1"#).baseline().unwrap().steps[0];
        assert_eq!((rows[1].loss, rows[1].grad_norm), (step.loss, step.grad_norm));
    });
}

#[test]
fn a_runs_own_scaler_skips_a_step_halves_once_and_holds_the_schedule_back() {
    let mut fixture = Fixture::open("llama").set(r#""autocast": "float16", "loss_scale": "dynamic", "lr": 1e-4"#);
    let scaled = |scale, growth_interval| Some(Scaler { scale, finite_steps: 0, growth_interval });
    fixture.course.scaler = scaled(2f64.powi(30), 2000);
    let fitting = fixture.baseline().unwrap().steps[0].loss_scale.unwrap().0;

    fixture.course = Course { processes: Some(1), rates: vec![1.0, 0.5, 0.25], scaler: scaled(4.0 * fitting, 2) };
    fixture.steps = 5;
    let run = fixture.baseline().unwrap();
    let steps = run.steps.iter().map(|it| (it.is_skipped, it.loss_scale.unwrap().0 / fitting, it.lr.unwrap().0 / 1e-4));
    let wanted = [(true, 4.0, 1.0), (true, 2.0, 1.0), (false, 1.0, 1.0), (false, 1.0, 0.5), (true, 2.0, 0.25)];
    assert_eq!(steps.collect::<Vec<_>>(), wanted);
    assert!(run.is_sound() && run.steps[2].loss == run.steps[0].loss);
    assert!(run.notes.iter().any(|note| note.starts_with("the loss scale starts from the saved")));
}

#[test]
fn saved_master_copies_keep_what_the_half_weights_lost() {
    let settings = r#""dtype": "bfloat16", "master_weights": true, "lr": 1e-3"#;
    let wanted = Fixture::open("llama").set(r#""autocast": "bfloat16", "lr": 1e-3"#).baseline().unwrap().loss_after.0;
    let mut fixture = Fixture::open("llama").set(settings);
    let name = "lm_head.weight";
    let master = fixture.subject.weights.iter().find(|weight| weight.name == name).unwrap().stored.clone();
    fixture = fixture.alter(name, 0.0, 0.0);
    let without = fixture.baseline().unwrap().loss_after.0;
    fixture.subject.weights.iter_mut().find(|weight| weight.name == name).unwrap().state.master = Some(master);
    let with = fixture.baseline().unwrap().loss_after.0;
    assert!((with - wanted).abs() < 0.02 && (without - wanted).abs() > 0.1, "{with}, {without}, {wanted}");
}
