//! Which save of a run to resume from.

use serde_json::Value;

use crate::harness::{Ran, Scratch};
use crate::support::{dict, tensor};

fn states(ran: &Ran) -> Vec<String> {
    let state = |save: &Value| format!("{} {}", save["step"], save["state"].as_str().unwrap());
    ran.list("timelines")[0]["saves"].as_array().unwrap().iter().map(state).collect()
}

fn save(scratch: &Scratch, name: &str, value: f32) {
    scratch.pth(name, &dict([("fc.weight", tensor(&[2], &[value]))]));
}

#[test]
fn saves_are_ordered_by_step_and_the_last_healthy_one_is_named() {
    let scratch = Scratch::new();
    for (step, value) in [(1000, f32::NAN), (90, 0.1), (200, 0.2), (300, 1e9), (1100, f32::NAN)] {
        save(&scratch, &format!("run/checkpoint-{step}/pytorch_model.bin"), value);
    }
    let ran = scratch.json("run");
    assert_eq!(states(&ran), ["90 healthy", "200 healthy", "300 suspect", "1000 damaged", "1100 damaged"]);
    let timeline = &ran.list("timelines")[0];
    assert_eq!([&timeline["first_damaged"], &timeline["resume_from"]], ["run/checkpoint-300", "run/checkpoint-200"]);
    assert_eq!((ran.code, ran.list("findings").len()), (1, 3));

    let table = scratch.run("run");
    table.says("Damage first appears at step 300. Resume from run/checkpoint-200").says("also in checkpoint-1100");
    assert_eq!(table.stdout.matches("NaN values in").count(), 1);
    assert_eq!(states(&scratch.json("run/checkpoint-1000 run/checkpoint-90")), ["90 healthy", "1000 damaged"]);
}

#[test]
fn single_files_are_saves_too_and_each_series_has_its_own_timeline() {
    let scratch = Scratch::new();
    for (name, value) in [("epoch=9-step=50.ckpt", 0.1), ("epoch=10-step=100.ckpt", f32::NAN), ("ema_step_7.pt", 0.1)] {
        save(&scratch, &format!("run/{name}"), value);
    }
    let timelines = scratch.json("run").list("timelines");
    let advice: Vec<_> = timelines.iter().map(|timeline| &timeline["resume_from"]).collect();
    assert_eq!(advice, ["run/ema_step_7.pt", "run/epoch=9-step=50.ckpt"]);
    assert!(scratch.json("@healthy.pth @broken.pth").list("timelines").is_empty());
}

#[test]
fn a_save_that_was_cut_off_is_passed_over() {
    let scratch = Scratch::new();
    (1..=4).for_each(|step| _ = scratch.copy("healthy-run", &format!("run/checkpoint-{step}")));
    std::fs::remove_file(scratch.path("run/checkpoint-2/optimizer.pt")).unwrap();
    std::fs::remove_file(scratch.path("run/checkpoint-3/optimizer.pt")).unwrap();
    scratch.write("run/checkpoint-4/model.safetensors", "");
    assert_eq!(states(&scratch.json("run")), ["1 healthy", "2 incomplete", "3 incomplete", "4 damaged"]);
    scratch.run("run").says("no optimizer.pt").says("Resume from run/checkpoint-1");
}

#[test]
fn a_fault_of_the_recipe_or_the_data_damages_no_save() {
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "run/checkpoint-1").copy("tiny-llama", "run/checkpoint-2");
    scratch.write("rows.jsonl", r#"{"input_ids": [1, 99999, 2]}"#);
    let line = "run --data rows.jsonl --set dtype=float16 --set optimizer=adamw";
    assert_eq!(states(&scratch.json(line)), ["1 healthy", "2 healthy"]);
    scratch.run(line).says("the last healthy save, after fixing dtype-mismatch/fp16-adam, label-mask/out-of-range");
}

#[test]
fn with_no_healthy_save_none_is_advised() {
    let scratch = Scratch::new();
    (1..=6).for_each(|step| save(&scratch, &format!("ckpt_{step:02}.pth"), f32::INFINITY));
    assert_eq!(scratch.json(".").list("timelines")[0]["resume_from"], Value::Null);
    scratch.run(".").says("4 more").says("No save is healthy").spares("Resume from");
}
