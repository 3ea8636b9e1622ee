//! What Python measured, as a run.

use ckpt_audit_sdk::Value;

use crate::judge::{Group, Level, Outcome, Reference, Sums, Trend};
use crate::{Caveats, Fault, Number, Phase, Run, Step};

/// A number of strict JSON, in which those that are not finite are words.
pub fn figure(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.parse().ok())
}

pub fn outcome(answer: &Value) -> Outcome {
    let steps: Vec<_> = answer.get("steps").items().iter().map(step).collect();
    let words = |key| answer.get(key).items().iter().map(Value::to_string).collect();
    let trend = trend(answer, &steps);
    let run = Run {
        steps: steps.clone(),
        divergence: trend.as_ref().and_then(Trend::divergence),
        has_risen: trend.as_ref().is_some_and(Trend::has_risen),
        loss_after: number(answer.get("loss_after")),
        first_non_finite: Some(answer.get("fault")).filter(|fault| !fault.is_null()).map(fault),
        rows: numbers(answer.get("rows")),
        device: answer.get("device").as_str().unwrap_or_default().to_owned(),
        notes: words("notes"),
        caveats: Caveats { left_out: words("left_out"), ..Caveats::default() },
        ..Run::default()
    };
    Outcome { run, steps, reference: reference(answer.get("reference")) }
}

fn trend(answer: &Value, steps: &[Step]) -> Option<Trend> {
    // A live step does not count its labels, and its one update is on the very rows that are measured.
    let labels = answer.get("labels").as_u64().map_or(usize::MAX, |count| count as usize);
    let level = |value: &Value| figure(value).map(|loss| Level::of(loss, labels));
    let again = level(answer.get("loss_again")).filter(|_| answer.get("fault").is_null())?;
    let latest = match steps {
        [_, .., last] => level(answer.get("loss_after")).into_iter().chain([Level::of(last.loss.0, labels)]).collect(),
        _ => vec![again],
    };
    Some(Trend { first: Level::of(steps.first()?.loss.known()?, labels), latest, again: Some(again) })
}

fn number(value: &Value) -> Number {
    figure(value).map_or(Number::UNKNOWN, Number)
}

fn numbers(list: &Value) -> Vec<u64> {
    list.items().iter().filter_map(Value::as_u64).collect()
}

fn step(figures: &Value) -> Step {
    let share = |key| figure(figures.get(key)).unwrap_or(0.0);
    Step {
        loss: number(figures.get("loss")),
        grad_norm: number(figures.get("grad_norm")),
        loss_scale: figure(figures.get("loss_scale")).map(Number),
        updates_rounded_away: share("updates_rounded_away"),
        second_moments_lost: share("second_moments_lost"),
        weights_non_finite: share("weights_non_finite"),
        ..Step::default()
    }
}

fn fault(found: &Value) -> Fault {
    let origin = found.get("origin");
    let word = |key| origin.get(key).as_str().filter(|word| !word.is_empty()).map(str::to_owned);
    let phase = Phase::named(found.get("phase").as_str().unwrap_or_default()).unwrap_or(Phase::Loss);
    let module = word("module").or(word("class")).filter(|_| phase != Phase::Loss);
    let cause = match (word("op"), phase) {
        (Some(op), _) => format!("{op} made NaN or infinity"),
        (None, Phase::Optimizer) => "the update made weights NaN or infinite, from finite gradients".to_owned(),
        (None, _) => "it was not finite, and was when it was run again".to_owned(),
    };
    Fault {
        step: found.get("step").as_u64().unwrap_or(0) as usize,
        phase,
        site: module.unwrap_or_else(|| found.get("site").to_string()),
        cause,
        rows: numbers(origin.get("rows")),
        are_rows_to_blame: false,
        lead_up: Vec::new(),
        op: word("op"),
        source: word("source"),
    }
}

fn reference(found: &Value) -> Reference {
    let group = |(name, sums): &(String, Value)| {
        let group = match name.as_str() {
            "lora_A" => Group::LoraA,
            "lora_B" => Group::LoraB,
            _ => Group::Others,
        };
        (group, [0, 1, 2].map(|at| sums.items().get(at).and_then(figure).unwrap_or(f64::NAN)))
    };
    Reference {
        is_finite: found.get("is_finite").as_bool() == Some(true),
        has_gradient: found.get("has_gradient").as_bool() == Some(true),
        sums: Sums(found.get("sums").entries().iter().map(group).collect()),
    }
}
