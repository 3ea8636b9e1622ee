use std::os::unix::fs::symlink;

use serde_json::json;

use crate::harness::{Ran, Scratch, audit, sample};
use crate::support::{Py, dict, tensor, weight};

fn sharded() -> Scratch {
    let scratch = Scratch::new();
    let map = json!({"a.weight": "model-00001-of-00002.safetensors", "b.weight": "model-00002-of-00002.safetensors"});
    scratch.write("m/model.safetensors.index.json", json!({"weight_map": map}).to_string());
    scratch.safetensors("m/model-00001-of-00002.safetensors", &[("a.weight", weight(&[4]))]);
    scratch.safetensors("m/model-00002-of-00002.safetensors", &[("b.weight", weight(&[4]))]);
    scratch
}

#[test]
fn shards_are_one_checkpoint_by_folder_or_by_index() {
    for path in ["m", "m/model.safetensors.index.json"] {
        let checkpoints = sharded().json(path).finds(&[]).list("checkpoints");
        assert_eq!((checkpoints.len(), &checkpoints[0]["tensors"]), (1, &json!(2)));
    }
    sharded().json("m/model-00001-of-00002.safetensors").finds(&[]);
}

#[test]
fn a_missing_shard_or_index_is_named() {
    for gone in ["model-00002-of-00002.safetensors", "model.safetensors.index.json"] {
        let scratch = sharded();
        std::fs::remove_file(scratch.path(&format!("m/{gone}"))).unwrap();
        scratch.json("m").finds(&["error integrity/missing-shard"]).says(&format!("lacks {gone}"));
    }
}

#[test]
fn an_index_must_be_true_and_stay_in_its_folder() {
    let with = |map| sharded().edit_json("m/model.safetensors.index.json", "weight_map", map).json("m");
    with(json!({"c.weight": "model-00001-of-00002.safetensors"}))
        .finds(&["error integrity/malformed"])
        .says("lacks: c.weight");
    with(json!({"a.weight": "../other.safetensors"}))
        .finds(&["error integrity/malformed"])
        .says("not a file inside its folder");
}

#[test]
fn the_cache_is_followed_through_its_links_and_supplies_a_base() {
    let (scratch, repository) = (Scratch::new(), "hub/models--lab--tiny");
    scratch.write(&format!("{repository}/refs/main"), "abc\n").copy("lora-run", "adapter");
    for (blob, name) in ["config.json", "model.safetensors"].iter().enumerate() {
        std::fs::copy(sample("tiny-llama").join(name), scratch.path(&format!("{repository}/blobs/{blob}"))).unwrap();
        symlink(format!("../../blobs/{blob}"), scratch.path(&format!("{repository}/snapshots/abc/{name}"))).unwrap();
    }
    symlink("..", scratch.path(&format!("{repository}/snapshots/loop"))).unwrap();
    scratch.json(repository).finds(&[]).says("\"tensors\": 21");
    scratch.edit_json("adapter/adapter_config.json", "base_model_name_or_path", "lab/tiny");
    Ran::of(scratch.command("adapter --format json").env("HF_HUB_CACHE", scratch.path("hub")))
        .finds(&[])
        .says("snapshots/abc");

    std::fs::remove_file(scratch.path(&format!("{repository}/blobs/1"))).unwrap();
    scratch.run(repository).fails("links to a file that is gone");
}

#[test]
fn saves_are_checked_apart_and_in_order() {
    let scratch = Scratch::new();
    scratch.copy("healthy-run", "run/checkpoint-9").copy("half-adamw/checkpoint-3", "run/checkpoint-10");
    scratch.pth("run/training_args.bin", &dict([("seed", Py::Int(1))]));
    let ran = scratch.json("run");
    let paths: Vec<_> = ran.list("checkpoints").iter().map(|checkpoint| checkpoint["path"].clone()).collect();
    assert_eq!(paths, ["run/checkpoint-9", "run/checkpoint-10"]);
    assert!(
        ran.code == 1
            && ran.list("findings").iter().all(|finding| finding["file"].as_str().unwrap().contains("checkpoint-10"))
    );
}

#[test]
fn other_files_are_named_as_unread_and_raise_no_alarm() {
    let scratch = Scratch::new();
    scratch
        .pth("m/a.pt", &dict([("w", tensor(&[2], &[1.0]))]))
        .write("m/train.bin", [7, 1, 9].repeat(99))
        .write("m/train.h5", "x");
    scratch
        .write("m/.git/broken.pth", "")
        .json("m")
        .finds(&[])
        .says("train.bin: it is in no known format")
        .says("HDF5 files are not read");
    scratch.run("m/train.bin").fails("not a checkpoint");
    scratch.write("only/model.ggml", "lmgg").run("only").fails("GGML");
}

#[test]
fn a_bad_path_does_not_hide_the_findings_of_the_next() {
    audit("absent.pth @broken.pth").says("nan-scan/non-finite").fails("absent.pth");
}
