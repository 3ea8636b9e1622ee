use ckpt_audit_sdk::Dtype;
use serde_json::Value;

use crate::harness::{Ran, Scratch, audit, sample};
use crate::support::{Py, dict, tensor, weight};

fn statuses(ran: &Ran) -> Vec<String> {
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    let line = |it: &Value| format!("{} {}", it["name"].as_str().unwrap(), it["status"].as_str().unwrap());
    let mut lines: Vec<_> = ran.list("tensors").iter().map(line).collect();
    lines.sort();
    lines
}

fn entry(ran: &Ran, name: &str) -> Value {
    ran.list("tensors").into_iter().find(|it| it["name"] == name).unwrap()
}

#[test]
fn every_kind_of_difference_is_told_across_formats() {
    let scratch = Scratch::new();
    let same = |name| (name, weight(&[3, 3]));
    let before = [
        same("module.kept"),
        same("module.gone"),
        same("module.grown"),
        same("module.cast"),
        ("module.moved", tensor(&[2], &[3.0, 4.0])),
    ];
    scratch.pth("a.pth", &dict([("model", dict(before))]));
    let after = [
        same("kept"),
        same("new"),
        ("grown", weight(&[4, 3])),
        ("cast", weight(&[3, 3]).to(Dtype::BF16)),
        ("moved", tensor(&[2], &[3.0, 6.5])),
    ];
    scratch.safetensors("b.safetensors", &after);

    let ran = scratch.json("diff a.pth b.safetensors");
    let wanted =
        ["cast retyped", "grown reshaped", "kept unchanged", "model/module.gone removed", "moved changed", "new added"];
    assert_eq!(statuses(&ran), wanted);
    let moved = entry(&ran, "moved");
    assert_eq!(
        ["changed", "distance", "relative", "max_change"].map(|key| moved[key].as_f64().unwrap()),
        [1.0, 2.5, 0.5, 2.5]
    );
    assert!((1e-4..4e-3).contains(&entry(&ran, "cast")["relative"].as_f64().unwrap()));
    scratch.run("diff a.pth b.safetensors").says("cast (float32 to bfloat16)").says("grown ([3, 3] to [4, 3])");
}

#[test]
fn distances_hold_over_many_chunks_at_any_magnitude_and_around_nan() {
    let scratch = Scratch::new();
    let long = |pattern: &[f32]| tensor(&[300_003], pattern);
    scratch.safetensors(
        "a.safetensors",
        &[("tiny", long(&[1e-30])), ("nan", long(&[1.0, f32::NAN, 1.0])), ("zero", long(&[0.0]))],
    );
    let after = [("tiny", long(&[2e-30])), ("nan", long(&[2.0, f32::NAN, f32::INFINITY])), ("zero", long(&[1.0]))];
    let ran = scratch.safetensors("b.safetensors", &after).json("diff a.safetensors b.safetensors");

    assert!((entry(&ran, "tiny")["relative"].as_f64().unwrap() - 1.0).abs() < 1e-9);
    let nan = entry(&ran, "nan");
    assert_eq!(
        [&nan["changed"], &nan["before"]["non_finite"], &nan["after"]["non_finite"]],
        [200_002, 100_001, 200_002]
    );
    assert_eq!(nan["distance"], 100_001f64.sqrt());
    assert_eq!(entry(&ran, "zero")["relative"], Value::Null);
    let table = scratch.run("diff a.safetensors b.safetensors").stdout;
    let ranked: Vec<_> = table.lines().rev().take(3).map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!(ranked, ["tiny", "zero", "nan"]);
}

#[test]
fn values_are_compared_and_not_their_layout() {
    let scratch = Scratch::new();
    let transposed = Py::View(tensor(&[6], &[1.0, 4.0, 2.0, 5.0, 3.0, 6.0]), 0, vec![2, 3], vec![1, 2]);
    let average = Py::from(weight(&[2, 3]));
    scratch.pth(
        "a.ckpt",
        &dict([("state_dict", dict([("net.fc.weight", transposed)])), ("ema", dict([("other", average)]))]),
    );
    scratch.safetensors("b.safetensors", &[("fc.weight", tensor(&[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]))]);
    assert_eq!(statuses(&scratch.json("diff a.ckpt b.safetensors")), ["ema/other removed", "fc.weight unchanged"]);
}

#[test]
fn every_dtype_and_protocol_equals_itself() {
    for line in [
        "@formats/dtypes.pth @formats/dtypes.pth",
        "@formats/protocol-2.pth @formats/protocol-5.pth",
        "@healthy-run @healthy-run",
    ] {
        Scratch::new().run(&format!("diff {line}")).says("No difference in");
    }
}

#[test]
fn optimizer_state_is_matched_by_its_parameter() {
    let ran = audit("diff @healthy-run @half-adamw/checkpoint-3");
    let moment = ran.list("tensors").into_iter().find(|it| it["role"] == "first-moment").unwrap();
    assert!(moment["status"] == "retyped" && moment["parameter"].as_str().unwrap().starts_with("model."), "{moment}");
}

#[test]
fn a_damaged_or_ambiguous_side_is_refused() {
    let scratch = Scratch::new();
    let whole = std::fs::read(sample("healthy.pth")).unwrap();
    scratch
        .write("cut.pth", &whole[..whole.len() / 2])
        .run("diff @healthy.pth cut.pth")
        .fails("`audit cut.pth` says more");
    scratch.run("diff @healthy.pth @healthy.pth --device cuda").fails("--device cpu");
    scratch.run("diff absent.pth @healthy.pth").fails("absent.pth");
    scratch.copy("healthy-run", "run/checkpoint-1").copy("healthy-run", "run/checkpoint-2");
    scratch.run("diff run @healthy-run").fails("several checkpoints");
    scratch.run("diff @healthy.pth @broken.pth --format sarif").fails("table or json");
}
