//! Captured steps, from the samples. `tests/python` makes many more with PyTorch.

use serde_json::{Value, json};

use crate::harness::{Ran, Scratch, audit};

const FIRST: &str = "error nan-scan/first-non-finite";
const MANIFEST: &str = "step/captured-step.json";

fn copy_of(sample: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy(sample, "step");
    scratch
}

#[track_caller]
fn exits(ran: Ran, code: i32) -> Value {
    assert_eq!(ran.code, code, "{}{}", ran.stdout, ran.stderr);
    ran.report()
}

#[test]
fn a_healthy_step_is_quiet_and_replays_as_pytorch_took_it() {
    let checked = audit("@captured-healthy");
    assert_eq!(checked.finds(&[]).list("findings"), [] as [Value; 0]);
    checked.spares("no --data");

    let report = exits(audit("replay @captured-healthy"), 0);
    let agreement = &report["captured"]["agreement"];
    assert_eq!((&agreement["compared"], &agreement["matching"]), (&json!(384), &json!(384)));
    assert_eq!(report["baseline"]["loss_after"], Value::Null);
    Scratch::new().run("replay @captured-healthy").says("Only the optimizer phase was replayed");
}

#[test]
fn the_limit_on_a_replayed_batch_does_not_apply() {
    exits(audit("replay @captured-healthy --set batch_size=65536 --set grad_accum=32"), 0);
}

#[test]
fn settings_that_were_observed_can_be_overridden() {
    audit("@captured-healthy --set dtype=float16").says("fp16-adam").spares("\"severity\": \"note\"");
    let report = exits(audit("replay @captured-healthy --set optimizer=sgd --set lr=1e-12"), 0);
    assert_eq!(report["captured"]["agreement"], Value::Null);
    assert!(report["baseline"]["steps"][0]["updates_rounded_away"].as_f64().unwrap() > 0.9);
    assert_eq!(exits(audit("replay @captured-healthy --fix eps=1"), 1)["fixes"][0]["verdict"], "drifts");
    assert_eq!(exits(audit("replay @captured-healthy --fix max_grad_norm=0.1"), 0)["fixes"][0]["verdict"], "confirmed");
}

#[test]
fn a_float16_adapter_is_diagnosed_and_cured() {
    audit("@captured-lora").finds(&["error dtype-mismatch/fp16-adam", FIRST, "warning dtype-mismatch/lost-updates"]);
    let report = exits(audit("replay @captured-lora"), 1);
    assert_eq!(report["baseline"]["first_non_finite"]["site"], "mix.lora_A.weight");
    let agreement = &report["captured"]["agreement"];
    assert_eq!(agreement["identical"], 32);
    assert!(
        agreement["non_finite_replayed"] == agreement["non_finite_recorded"] && agreement["non_finite_recorded"] != 0
    );
    let fix = report["fixes"].as_array().unwrap().last().unwrap();
    assert_eq!((&fix["verdict"], &fix["change"]["trainable_dtype"]), (&json!("confirmed"), &json!("float32")));

    let rounded = exits(audit("replay @captured-lora --fix trainable_dtype=bfloat16"), 1);
    assert!(rounded["fixes"][0]["reason"].as_str().unwrap().starts_with("lora_A: "));
    assert_eq!(exits(audit("replay @captured-lora --fix dtype=float32"), 1)["fixes"][0]["verdict"], "fails");
    assert_eq!(exits(audit("replay @captured-lora --fix loss_scale=dynamic"), 1)["fixes"], json!([]));
}

#[test]
fn a_forward_fault_is_named_and_not_replayed() {
    audit("@captured-norm").finds(&[FIRST]).says("norm (Norm) took finite inputs");
    let report = exits(audit("replay @captured-norm"), 1);
    let fault = &report["baseline"]["first_non_finite"];
    assert_eq!((&fault["phase"], &fault["site"]), (&json!("forward"), &json!("norm")));
    assert_eq!(fault["lead_up"].as_array().unwrap().last().unwrap()["site"], "mix");
    Scratch::new().run("replay @captured-norm").says("capture again: load the model with dtype=torch.bfloat16");
}

#[test]
fn a_step_is_one_checkpoint_however_it_is_named() {
    let scratch = copy_of("captured-norm");
    scratch.copy("captured-healthy", "run/rank-0").copy("captured-lora", "run/rank-1");
    for line in ["step", "step/", "step/captured-step.json", "step/batch.safetensors step/frozen.safetensors"] {
        assert_eq!(scratch.json(line).finds(&[FIRST]).list("checkpoints").len(), 1);
    }
    assert_eq!(scratch.json("run").list("checkpoints").len(), 2);
    scratch.json("replay run").fails("name one of run/rank-0, run/rank-1");
    scratch.json("inspect step/batch.safetensors").says("0/input_ids");
    scratch.json("inspect run/rank-0").says("\"parameter\": \"head.bias\"");
}

#[test]
fn a_newer_version_is_refused() {
    let scratch = copy_of("captured-healthy");
    scratch.edit_json(MANIFEST, "added_later", true).json("step").finds(&[]);
    scratch.edit_json(MANIFEST, "version", 2);
    for command in ["step", "replay step", "inspect step"] {
        scratch.json(command).fails("version 2, and this audit reads up to 1; upgrade audit");
    }
}

#[test]
fn a_damaged_step_is_a_finding_and_is_not_replayed() {
    let cases: [(&str, Option<&str>, &str); 4] = [
        ("gradients.safetensors", None, "missing-shard"),
        ("rows.jsonl", None, "missing-shard"),
        ("weights.safetensors", Some(""), "truncated"),
        ("captured-step.json", Some("{}"), "malformed"),
    ];
    for (file, contents, rule) in cases {
        let scratch = copy_of("captured-healthy");
        let path = scratch.path(&format!("step/{file}"));
        contents.map_or_else(|| std::fs::remove_file(&path), |contents| std::fs::write(&path, contents)).unwrap();
        scratch.json("step").finds(&[&format!("error integrity/{rule}")]);
        scratch.json("replay step").fails("capture again");
    }
    audit("replay @captured-healthy --steps 2").fails("leave out --steps");
}

#[test]
fn no_value_in_the_manifest_causes_a_panic() {
    let odd = [json!(null), json!(-1), json!(1e308), json!(u64::MAX >> 1), json!("nan"), json!([[]])];
    let places = [
        "/optimizer",
        "/optimizer/param_groups",
        "/optimizer/param_groups/0/lr",
        "/optimizer/param_groups/0/params/0",
        "/optimizer/gradient_scale",
        "/optimizer/non_finite_after/mix.lora_A.weight",
        "/recipe/dtype",
        "/frozen/tensors",
        "/losses/0",
        "/calls/1/depth",
        "/calls/1/outputs/0/nan",
        "/calls/1/outputs/0/shape",
    ];
    let scratch = copy_of("captured-lora");
    let original: Value = serde_json::from_slice(&std::fs::read(scratch.path(MANIFEST)).unwrap()).unwrap();
    for (place, value) in places.iter().flat_map(|place| odd.iter().map(move |value| (place, value))) {
        let mut manifest = original.clone();
        *manifest.pointer_mut(place).unwrap() = value.clone();
        let ran = scratch.write(MANIFEST, manifest.to_string()).run("replay step");
        assert!(ran.code <= 2 && !ran.stderr.contains("plugin"), "{place} = {value}: {}", ran.stderr);
    }
}

#[test]
fn what_only_a_live_run_can_show_points_to_it() {
    const LINE: &str = "put `audit run --";
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "model").edit_json("model/config.json", "model_type", "chatglm");
    scratch.run("replay model --data @train.jsonl").fails(LINE);
    scratch.run("replay @healthy.pth --data @train.jsonl").fails(LINE);
    scratch.run("model --set lr=1e-4").says(LINE);
}

#[test]
fn a_float16_norm_that_overflows_to_zeros_is_named() {
    let step = |input: f64, output: f64| {
        let range = |max| json!([{"dtype": "float16", "shape": [8], "min": 0, "max": max, "nan": 0, "pos_inf": 0, "neg_inf": 0}]);
        let call = json!({"phase": "forward", "module": "ln", "class": "RMSNorm", "depth": 1, "inputs": range(input), "outputs": range(output)});
        copy_of("captured-norm").edit_json(MANIFEST, "calls", json!([call])).json("step")
    };
    step(300.0, 0.0).finds(&["warning dtype-mismatch/zeroed-norm"]).says("ln took float16 values up to 300");
    step(300.0, 2.5).finds(&[]);
    step(3.0, 0.0).finds(&[]);
}
