//! Which save of a run to resume from.

use std::fs::{self, File};

use serde_json::{Value, json};

use crate::harness::{Ran, Scratch};
use crate::support::{Py, dict, tensor, weight};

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

fn resume_from(scratch: &Scratch, line: &str) -> Value {
    scratch.json(line).list("timelines")[0]["resume_from"].clone()
}

fn trainer_run(steps: &[u64]) -> Scratch {
    let scratch = Scratch::new();
    for step in steps {
        let save = format!("run/checkpoint-{step}");
        scratch.copy("healthy-run", &save).edit_json(&format!("{save}/trainer_state.json"), "global_step", *step);
    }
    scratch
}

/// A training loop's file, with its progress and its optimizer.
fn full(scratch: &Scratch, name: &str, progress: &[(&str, i64)]) {
    let optimizer = dict([("state", Py::Dict(vec![])), ("param_groups", Py::List(vec![]))]);
    let state = [("model", dict([("fc.weight", tensor(&[2], &[0.1]))])), ("optimizer", optimizer)];
    scratch.pth(name, &dict(progress.iter().map(|&(key, count)| (key, Py::Int(count))).chain(state)));
}

#[test]
fn what_resuming_does_not_need_counts_for_nothing() {
    let scratch = trainer_run(&[1, 2, 3]);
    for extra in ["predictions.pt", "analysis.pt", "merged/model.safetensors", "rng_state.pth"] {
        save(&scratch, &format!("run/checkpoint-1/{extra}"), 0.1);
    }
    save(&scratch, "run/checkpoint-3/predictions.pt", f32::NAN);
    scratch.write("run/tokenizer.json", "{").write("run/checkpoint-2/model.gguf", "GGUF");
    assert_eq!(states(&scratch.json("run")), ["1 healthy", "2 healthy", "3 healthy"]);
}

#[test]
fn what_it_needs_is_missed_in_any_save() {
    let scratch = trainer_run(&[1, 2, 3, 4, 5]);
    for gone in ["1/optimizer.pt", "3/trainer_state.json", "4/model.safetensors"] {
        fs::remove_file(scratch.path(&format!("run/checkpoint-{gone}"))).unwrap();
    }
    scratch.write("run/checkpoint-5/checkpoint-is-incomplete.txt", "");
    let wanted = ["1 incomplete", "2 healthy", "3 incomplete", "4 incomplete", "5 incomplete"];
    assert_eq!(states(&scratch.json("run")), wanted);
    assert_eq!(states(&scratch.json("run/checkpoint-3")), ["3 incomplete"]);
    scratch.run("run").says("checkpoint-3 is later and undamaged, but has no trainer_state.json");

    let scratch = trainer_run(&[1, 2]);
    fs::remove_file(scratch.path("run/checkpoint-2/optimizer.pt")).unwrap();
    scratch.pth("run/checkpoint-2/training_args.bin", &dict([("save_only_model", Py::Raw(vec![0x88]))]));
    assert_eq!(resume_from(&scratch, "run"), "run/checkpoint-2");
}

#[test]
fn accelerate_needs_its_custom_objects_and_every_model() {
    let scratch = Scratch::new();
    for folder in (0..4).map(|save| format!("run/checkpoint_{save}")) {
        for model in ["model", "model_1", "model_2"] {
            scratch.safetensors(&format!("{folder}/{model}.safetensors"), &[("w", tensor(&[2], &[0.1]))]);
        }
        for state in ["optimizer.bin", "optimizer_1.bin", "custom_checkpoint_0.pkl", "random_states_0.pkl"] {
            scratch.pth(&format!("{folder}/{state}"), &dict([("step", Py::Int(0))]));
        }
    }
    assert_eq!(resume_from(&scratch, "run"), "run/checkpoint_3");
    fs::remove_file(scratch.path("run/checkpoint_3/custom_checkpoint_0.pkl")).unwrap();
    fs::remove_file(scratch.path("run/checkpoint_2/model_2.safetensors")).unwrap();
    assert_eq!(states(&scratch.json("run")), ["0 healthy", "1 healthy", "2 incomplete", "3 incomplete"]);
    assert_eq!(states(&scratch.json("run/checkpoint_0")), ["0 healthy"]);
}

#[test]
fn the_stored_step_outranks_the_name() {
    let scratch = Scratch::new();
    for (name, step) in [("epoch=0.ckpt", 40), ("epoch=1.ckpt", 80), ("last.ckpt", 95), ("best-epoch=0.ckpt", 20)] {
        full(&scratch, &format!("pl/{name}"), &[("global_step", step)]);
    }
    full(&scratch, "pl/pretrained.ckpt", &[("global_step", 5000)]);
    assert_eq!(states(&scratch.json("pl")), ["20 healthy", "40 healthy", "80 healthy", "95 healthy"]);
    assert_eq!(resume_from(&scratch, "pl"), "pl/last.ckpt");
    assert_eq!(resume_from(scratch.write("pl/last.ckpt", ""), "pl"), "pl/epoch=1.ckpt");

    for (name, epoch, step) in [("ring_0.pt", 2, 10), ("ring_1.pt", 1, 90)] {
        full(&scratch, &format!("ring/{name}"), &[("epoch", epoch), ("step", step)]);
    }
    assert_eq!(resume_from(&scratch, "ring"), "ring/ring_0.pt");
    (1..=2).for_each(|number| full(&scratch, &format!("planned/net_{number}.pt"), &[("steps", 1000)]));
    assert_eq!(states(&scratch.json("planned")), ["1 healthy", "2 healthy"]);
}

#[test]
fn names_are_ordered_by_the_one_number_in_which_they_differ() {
    for pattern in ["model_#.pth", "00#.pt", "G_#.pth", "#/model.pt", "resnet50_256px_#.pth", "#_net_G.pth"] {
        let scratch = Scratch::new();
        for (step, value) in [("3", 0.1), ("20", 0.1), ("31", f32::NAN)] {
            save(&scratch, &format!("run/{}", pattern.replace('#', step)), value);
        }
        assert_eq!(states(&scratch.json("run")), ["3 healthy", "20 healthy", "31 damaged"], "{pattern}");
    }
    for pattern in ["fold#.pth", "model_rank_#.pt", "version_#/last.ckpt", "llama-#b.pt", "consolidated.0#.pth"] {
        let scratch = Scratch::new();
        ["1", "2"].iter().for_each(|number| save(&scratch, &pattern.replace('#', number), 0.1));
        assert!(scratch.json(".").list("timelines").is_empty(), "{pattern}");
    }
    let scratch = Scratch::new();
    [18, 50].iter().for_each(|&size| _ = scratch.pth(&format!("resnet{size}.pth"), &dict([("w", weight(&[size]))])));
    assert!(scratch.json(".").list("timelines").is_empty());
}

#[test]
fn files_with_one_number_are_one_save() {
    let scratch = Scratch::new();
    for name in ["G_1000", "D_1000", "G_2000", "D_2000", "G_3000", "G_4000"] {
        save(&scratch, &format!("gan/{name}.pth"), 0.1);
    }
    save(&scratch, "gan/D_3000.pth", f32::NAN);
    let ran = scratch.json("gan");
    assert_eq!(states(&ran), ["1000 healthy", "2000 healthy", "3000 damaged", "4000 incomplete"]);
    assert_eq!(ran.list("timelines")[0]["saves"][1]["parts"], json!(["gan/G_2000.pth", "gan/D_2000.pth"]));
    scratch.run("gan").says("no D_4000.pth").says("Resume from gan/G_2000.pth");

    (1..=4).for_each(|step| save(&scratch, &format!("loop/model_{step}.pt"), 0.1));
    for (step, value) in [(1, 0.1), (2, 0.1), (3, f32::NAN)] {
        scratch.pth(&format!("loop/optimizer_{step}.pt"), &dict([("exp_avg", tensor(&[2], &[value]))]));
    }
    assert_eq!(states(&scratch.json("loop")), ["1 healthy", "2 healthy", "3 damaged", "4 incomplete"]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_save_that_is_being_written_is_not_damaged() {
    let scratch = trainer_run(&[1, 2]);
    let writer = File::options().write(true).open(scratch.path("run/checkpoint-2/optimizer.pt")).unwrap();
    writer.set_len(1000).unwrap();
    let ran = scratch.json("run");
    assert_eq!(states(&ran), ["1 healthy", "2 unread"]);
    ran.spares("integrity/").fails("optimizer.pt: it is being written");
    drop(writer);
    assert_eq!(states(&scratch.json("run")), ["1 healthy", "2 damaged"]);
}

#[test]
fn only_a_fault_that_lasts_to_the_end_of_the_log_damages_a_save() {
    let state = |log: &[(&str, &str)], has_scaler: bool| {
        let scratch = trainer_run(&[1]);
        let entry = |(loss, norm): &(&str, &str)| json!({"loss": loss, "grad_norm": norm, "eval_loss": "nan"});
        scratch.edit_json("run/checkpoint-1/trainer_state.json", "log_history", Vec::from_iter(log.iter().map(entry)));
        let ran = scratch.json(if has_scaler { "run --set loss_scale=dynamic" } else { "run" });
        format!("{} {}", ran.list("findings")[0]["severity"].as_str().unwrap(), states(&ran)[0])
    };
    assert_eq!(state(&[("2", "1")], false), "note 1 healthy");
    assert_eq!(state(&[("2", "1"), ("2", "nan")], true), "note 1 healthy");
    assert_eq!(state(&[("2", "1"), ("2", "nan")], false), "warning 1 suspect");
    assert_eq!(state(&[("2", "nan"), ("2", "1")], false), "note 1 healthy");
    assert_eq!(state(&[("0", "nan"), ("2", "1")], true), "warning 1 healthy");
    assert_eq!(state(&[("0", "nan"), ("2", "1"), ("0", "nan")], true), "warning 1 suspect");
}

#[test]
fn latest_stops_at_the_first_healthy_save_and_still_knows_what_the_others_had() {
    let scratch = trainer_run(&[9, 10, 200, 1000]);
    scratch.write("run/checkpoint-9/model.safetensors", "").write("run/checkpoint-9/weights.onnx", "x");
    let ran = scratch.json("run --latest");
    assert_eq!((states(&ran), ran.code, ran.list("checkpoints").len()), (vec!["1000 healthy".to_owned()], 0, 1));
    scratch.run("run --latest").says("Resume from run/checkpoint-1000").says("3 earlier saves");

    save(&scratch, "run/checkpoint-1000/optimizer.pt", f32::NAN);
    fs::remove_file(scratch.path("run/checkpoint-200/optimizer.pt")).unwrap();
    let ran = scratch.json("run --latest");
    assert_eq!(states(&ran), ["10 healthy", "200 incomplete", "1000 damaged"]);
    assert_eq!((ran.code, &ran.list("timelines")[0]["resume_from"]), (1, &json!("run/checkpoint-10")));
    scratch.json("@broken.pth --latest").finds(&["error nan-scan/non-finite"]);
}

#[test]
fn latest_sees_lost_tensors_and_a_leap_of_the_weights() {
    let run = |last: &[(&str, f32)]| {
        let scratch = Scratch::new();
        for step in 1..=5 {
            let usual = [("layers.0.weight", 1.0), ("layers.1.weight", 2.0)]
                .map(|(name, size)| (name, size + 0.001 * step as f32));
            let weights = if step < 5 { &usual[..] } else { last }.iter();
            let saved = dict(weights.map(|(name, size)| (name, tensor(&[4, 4], &[0.02 * size, -0.02 * size]))));
            scratch.pth(&format!("run/step_{step}00.pt"), &saved);
        }
        let (latest, all) = (states(&scratch.json("run --latest")), states(&scratch.json("run")));
        assert_eq!(latest, all[3..]);
        latest
    };
    assert_eq!(run(&[("layers.0.weight", 1.005)]), ["400 healthy", "500 incomplete"]);
    assert_ne!(run(&[("layers.0.weight", 40.0), ("layers.1.weight", 40.0)])[1], "500 healthy");
}
