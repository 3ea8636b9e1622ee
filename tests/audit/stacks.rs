//! Checkpoints of rank files. The samples were written by DeepSpeed and PyTorch themselves.

use std::fs;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::{Checkpoint, ElementReader, RankSet, Stack, StoredTensor};
use ckpt_audit_sdk::Dtype;
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::json;

use crate::damage::seeded;
use crate::harness::{Scratch, sample};
use crate::support::stacks::{Chunk, Zero, sizes, write_distributed};
use crate::support::{Py, Tensor, dict, tensor, weight};

const SAMPLES: [&str; 4] = ["zero2/global_step2", "zero3/global_step2", "fsdp/step_1", "grid/step_1"];
const ZERO_RANK_1: &str = "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt";

/// The path of a sample of `tests/support/stacks`, as [`sample`] takes it.
pub fn stack(name: &str) -> String {
    format!("../tests/support/stacks/{name}")
}

pub fn bytes_of(file: &Checkpoint, tensor: &StoredTensor) -> Vec<u8> {
    let mut bytes = vec![0; tensor.numel() as usize * tensor.dtype.size()];
    ElementReader::new(file, tensor).unwrap().read(0, &mut bytes).unwrap();
    bytes
}

fn copy_of(name: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy(&stack(name), "save");
    scratch
}

fn joined(folder: &Path) -> Checkpoint {
    let files: Vec<PathBuf> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let stack = Stack::of(&files[0]).unwrap();
    RankSet { stack, folder: folder.to_owned(), files, is_whole_folder: true }.open().remove(0)
}

fn two_layers() -> Vec<(String, Tensor)> {
    vec![("a.weight".to_owned(), weight(&[3, 5]).to(Dtype::F16)), ("b.weight".to_owned(), weight(&[7]).to(Dtype::F16))]
}

fn healthy(_kind: &str, _rank: u64, length: u64) -> Tensor {
    tensor(&[length], &[0.25, 0.5])
}

#[test]
fn whole_tensors_have_the_values_and_statistics_that_the_libraries_gather() {
    for name in SAMPLES {
        let gathered = stack(&format!("{}.safetensors", name.split_once('/').unwrap().0));
        let (want, got) = (ckpt_audit_formats::open(&sample(&gathered)), joined(&sample(&stack(name))));
        let listed = Scratch::new().json(&format!("inspect @{}", stack(name))).list("tensors");
        let rows = Scratch::new().json(&format!("inspect @{gathered}")).list("tensors");
        assert!(rows.len() >= 3);
        for (wanted, row) in want.tensors.iter().zip(rows) {
            let found = got.tensors.iter().find(|found| found.name == wanted.name).expect(&wanted.name);
            assert_eq!((found.dtype, &found.shape), (wanted.dtype, &wanted.shape), "{name} {}", wanted.name);
            assert_eq!(bytes_of(&got, found), bytes_of(&want, wanted), "{name} {}", wanted.name);
            let ours = listed.iter().find(|ours| ours["name"] == row["name"]).unwrap();
            ["nan", "zeros", "min", "max"].iter().for_each(|key| assert_eq!(ours[key], row[key], "{ours}"));
            for key in ["mean", "rms"] {
                let error = (ours[key].as_f64().unwrap() - row[key].as_f64().unwrap()).abs();
                assert!(error <= 1e-6 * row["rms"].as_f64().unwrap(), "{ours} {row}");
            }
        }
        Scratch::new().json(&format!("@{}", stack(name))).finds(&[]).spares("\"read\"");
    }
}

#[test]
fn state_is_linked_to_its_parameter_and_nothing_is_listed_twice() {
    for (name, count) in [(SAMPLES[0], 15), (SAMPLES[1], 11), (SAMPLES[2], 15)] {
        let listed = copy_of(name).json("inspect save").list("tensors");
        let moment = listed.iter().find(|row| row["name"] == "optimizer/state/proj.bias/exp_avg_sq").unwrap();
        assert_eq!((&moment["role"], &moment["parameter"]), (&json!("second-moment"), &json!("proj.bias")));
        assert_eq!(listed.len(), count, "{name}");
    }
}

#[test]
fn the_saved_config_and_optimizer_feed_the_recipe() {
    copy_of(SAMPLES[1]).run("save").says("dtype=bfloat16, master_weights=true, optimizer=adamw, lr=0.002, eps=1e-7");
    copy_of(SAMPLES[2]).run("save").says("lr=0.002, eps=1e-7");
}

#[test]
fn a_changed_value_is_named_by_parameter_rank_and_file() {
    for (name, file) in [(SAMPLES[0], ZERO_RANK_1), (SAMPLES[1], ZERO_RANK_1), (SAMPLES[2], "__1_0.distcp")] {
        let scratch = copy_of(name);
        let whole = joined(&scratch.path("save"));
        let moment = whole.tensors.iter().find(|t| t.name == "optimizer/state/proj.bias/exp_avg").unwrap();
        let value = &bytes_of(&whole, moment)[12..16];
        let mut bytes = fs::read(scratch.path(&format!("save/{file}"))).unwrap();
        let at = bytes.windows(4).position(|window| window == value).unwrap();
        bytes[at..at + 4].copy_from_slice(&f32::NAN.to_le_bytes());
        let ran = scratch.write(&format!("save/{file}"), bytes).json("save");
        ran.finds(&["error integrity/checksum", "error nan-scan/non-finite"]);
        let findings = ran.list("findings");
        let nan = findings.iter().find(|finding| finding["rule"] == "nan-scan/non-finite").unwrap();
        assert_eq!(nan["message"], "1 NaN value in exp_avg of proj.bias, at [3]; on rank 1");
        assert_eq!((&nan["file"], &nan["evidence"]["ranks"]), (&json!(format!("save/{file}")), &json!([1])));
        assert!(findings[0]["message"].as_str().unwrap().contains("exp_avg of proj.bias"), "{}", findings[0]);
    }
}

#[test]
fn each_lost_or_cut_file_is_the_one_finding() {
    for name in SAMPLES {
        for file in sample(&stack(name)).read_dir().unwrap().map(|entry| entry.unwrap().file_name()) {
            let (scratch, file) = (copy_of(name), file.to_str().unwrap());
            let path = scratch.path(&format!("save/{file}"));
            let bytes = fs::read(&path).unwrap();
            fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
            scratch.json("save").finds(&["error integrity/truncated"]).says(file).spares("meta device");
            fs::remove_file(path).unwrap();
            scratch.json("save").finds(&["error integrity/missing-shard"]).says(&format!("lacks {file}"));
        }
    }
}

#[test]
fn a_pointer_in_place_of_a_rank_is_named_as_one() {
    for (name, file) in [(SAMPLES[0], ZERO_RANK_1), (SAMPLES[2], "__1_0.distcp"), (SAMPLES[2], ".metadata")] {
        let scratch = copy_of(name);
        scratch.write(&format!("save/{file}"), "version https://git-lfs.github.com/spec/v1\n");
        scratch.json("save").finds(&["error integrity/not-a-checkpoint"]).says("Git LFS");
    }
}

#[test]
fn a_lost_rank_does_not_hide_a_nan_in_another() {
    let scratch = Scratch::new();
    let flat = |kind: &str, rank, length| match (kind, rank) {
        ("master", 2) => tensor(&[length], &[f32::NAN, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]),
        _ => healthy(kind, rank, length),
    };
    Zero::new(3, 3, two_layers()).write(&scratch.path("save"), flat);
    fs::remove_file(scratch.path("save/zero_pp_rank_0_mp_rank_00_optim_states.pt")).unwrap();
    let ran = scratch.json("save");
    ran.finds(&["error integrity/missing-shard", "error nan-scan/non-finite"]);
    ran.says("at least 1 NaN or infinite value in module/a.weight; on rank 2");
}

#[test]
fn deleted_optimizer_files_matter_only_when_they_hold_the_weights() {
    for (stage, wanted) in [(2, &[][..]), (3, &["error integrity/missing-shard"])] {
        let scratch = Scratch::new();
        let mut job = Zero::new(stage, 1, two_layers());
        job.in_model.push(("ds_config", dict([("zero_optimization", dict([("stage", Py::Int(stage as i64))]))])));
        job.write(&scratch.path("save"), healthy);
        fs::remove_file(scratch.path("save/zero_pp_rank_0_mp_rank_00_optim_states.pt")).unwrap();
        scratch.json("save").finds(wanted);
    }
}

#[test]
fn float16_under_zero_is_healthy_until_its_scale_collapses() {
    for (scale, wanted) in [(1024.0, &[][..]), (1.0, &["error optimizer-state/loss-scale-collapsed"])] {
        let (scratch, mut job) = (Scratch::new(), Zero::new(2, 2, two_layers()));
        let scaler = dict([("cur_scale", Py::Float(scale)), ("scale_window", Py::Int(1000))]);
        job.in_optimizer
            .push(("loss_scaler", Py::Object("deepspeed.runtime.fp16.loss_scaler\nDynamicLossScaler", scaler.into())));
        job.in_model.push(("ds_config", dict([("fp16", dict([("enabled", Py::Raw(vec![0x88]))]))])));
        job.write(&scratch.path("save"), healthy);
        scratch.json("save").finds(wanted);
    }
}

#[test]
fn rules_that_read_values_read_them_across_ranks() {
    let scratch = Scratch::new();
    let flat =
        |kind: &str, rank, length| tensor(&[length], &[if (kind, rank) == ("exp_avg_sq", 2) { 0.0 } else { 0.5 }]);
    Zero::new(2, 3, two_layers()).write(&scratch.path("save"), flat);
    scratch.json("save").finds(&["error optimizer-state/second-moment-lost"]).says("b.weight").spares("a.weight");
}

#[test]
fn padding_is_no_part_of_a_parameter() {
    let (scratch, mut job) = (Scratch::new(), Zero::new(2, 2, two_layers()));
    job.in_optimizer.push(("param_alignment_paddings", Py::List(vec![sizes(&[1, 0])])));
    let flat = |_: &str, rank: u64, length: u64| {
        let value = |at: u64| if at == 15 || at == 23 { f32::NAN } else { at as f32 + 1.0 };
        tensor(&[length], &(rank * length..(rank + 1) * length).map(value).collect::<Vec<_>>())
    };
    job.write(&scratch.path("save"), flat);
    scratch.json("save").finds(&[]);
    let last = scratch.json("inspect save").list("tensors").pop().unwrap();
    assert_eq!((&last["min"], &last["max"]), (&json!(17.0), &json!(23.0)));
}

#[test]
fn partitions_that_fit_no_shapes_are_still_checked() {
    let scratch = Scratch::new();
    Zero::new(3, 2, two_layers())
        .write(&scratch.path("save"), |_, rank, _| tensor(&[3], &[[1.0, f32::NAN][rank as usize]]));
    scratch
        .json("save")
        .finds(&["error nan-scan/non-finite"])
        .says("on rank 1")
        .says("could not be cut into parameters");
}

#[test]
fn a_rank_of_another_job_is_named() {
    let (scratch, file) = (Scratch::new(), "zero_pp_rank_1_mp_rank_00_optim_states.pt");
    Zero::new(2, 2, two_layers()).write(&scratch.path("save"), healthy);
    Zero::new(2, 4, two_layers()).write(&scratch.path("other"), healthy);
    fs::copy(scratch.path(&format!("other/{file}")), scratch.path(&format!("save/{file}"))).unwrap();
    scratch.json("save").finds(&["error integrity/malformed"]).says("a job of 4 ranks");
}

#[test]
fn model_parallel_ranks_that_hold_the_same_are_one_model() {
    let (scratch, mut job) = (Scratch::new(), Zero::new(2, 2, two_layers()));
    job.in_model.push(("mp_world_size", Py::Int(2)));
    job.write(&scratch.path("save"), healthy);
    scratch.json("save").finds(&["error integrity/missing-shard"]).says("mp_rank_01_model_states.pt");
    Zero { slice: 1, ..job }.write(&scratch.path("save"), healthy);
    scratch.json("save").finds(&[]);
    let last = scratch.json("inspect save").list("tensors").pop().unwrap();
    assert_eq!(last["name"], "optimizer/state/b.weight/exp_avg_sq");
    assert_eq!(last["parameter"], "b.weight");
}

#[test]
fn named_rank_files_are_joined_only_when_all_are_there() {
    let scratch = copy_of(SAMPLES[0]);
    scratch.json(&format!("save/{ZERO_RANK_1}")).finds(&[]);
    scratch.json(&format!("inspect save/{ZERO_RANK_1}")).says("single_partition_of_fp32_groups/0");
    let all = [0, 1, 2].map(|rank| format!("save/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")).join(" ");
    scratch.json(&format!("inspect {all} save/mp_rank_00_model_states.pt")).says("proj.bias/master_param");
    assert_eq!(copy_of(SAMPLES[3]).json("inspect save/__1_0.distcp").list("tensors").len(), 3);
}

#[test]
fn one_save_is_one_checkpoint() {
    let scratch = Scratch::new();
    scratch.copy(&stack(SAMPLES[0]), "run/global_step10").copy(&stack(SAMPLES[1]), "run/global_step9");
    scratch.copy("tiny-llama", "run/checkpoint-1").copy(&stack(SAMPLES[1]), "run/checkpoint-1/global_step1");
    scratch.pth("run/checkpoint-1/rng_state_0.pth", &dict([("cpu", tensor(&[4], &[1.0]).to(Dtype::U8))]));
    scratch.copy(&stack(SAMPLES[3]), "run/checkpoint-2/pytorch_model_fsdp_0");
    scratch.copy(&stack(SAMPLES[2]), "run/checkpoint-2/optimizer_0").write("run/other/.metadata", "{}");
    let paths: Vec<_> = scratch.json("run/").list("checkpoints").iter().map(|save| save["path"].clone()).collect();
    assert_eq!(paths, ["run/checkpoint-1", "run/checkpoint-2", "run/global_step9", "run/global_step10"]);
}

#[test]
fn replay_resumes_from_the_ranks_of_a_trainer_save() {
    let (scratch, model) = (Scratch::new(), ckpt_audit_formats::open(&sample("tiny-llama/model.safetensors")));
    scratch.copy("tiny-llama", "save").pth("save/scheduler.pt", &dict([("last_epoch", Py::Int(1))]));
    let module = model.tensors.iter().map(|stored| (stored.name.clone(), weight(&stored.shape))).collect();
    Zero::new(3, 2, module)
        .write(&scratch.path("save/global_step1"), |_, _, length| tensor(&[length], &[0.01, 0.02, 0.04]));
    scratch.run("replay save --data @train.jsonl").says("21 of 21 tensors resume").says("stayed finite");
}

#[test]
fn an_index_that_lies_or_leaves_its_folder_is_refused() {
    let chunk = |file: &str, origin| Chunk { file: file.to_owned(), origin: vec![origin], values: weight(&[4]) };
    for (shape, chunks, cause) in [
        (4, vec![chunk("../outside.distcp", 0)], "not a file inside its folder"),
        (4, vec![chunk("__0_0.distcp", 1)], "lies outside its shape"),
        (1 << 60, vec![chunk("__0_0.distcp", 0)], "hold 4 elements"),
        (8, vec![chunk("__0_0.distcp", 0), chunk("__1_0.distcp", 2)], "overlap"),
    ] {
        let scratch = Scratch::new();
        write_distributed(&scratch.path("save"), &[("w".to_owned(), vec![shape], chunks)]);
        scratch.json("save").finds(&["error integrity/malformed"]).says(cause);
    }
}

#[test]
fn a_huge_world_or_shape_costs_nothing() {
    let (scratch, mut job) = (Scratch::new(), Zero::new(3, 1, two_layers()));
    job.in_optimizer.push(("partition_count", Py::Int(i64::MAX)));
    job.in_model.push(("param_shapes", Py::List(vec![dict([("w", sizes(&[1 << 31, 1 << 31]))])])));
    job.write(&scratch.path("save"), healthy);
    scratch.json("save").finds(&["error integrity/missing-shard"]);
}

proptest! {
    #![proptest_config(seeded(64))]

    /// Each element is its own index, so the values say where they came from.
    #[test]
    fn any_range_of_any_grid_of_chunks_reads_as_its_elements(
        cuts in prop::collection::vec(prop::collection::vec(1u64..4, 1..4), 0..4),
        ends: [Index; 2],
    ) {
        let shape: Vec<u64> = cuts.iter().map(|sizes| sizes.iter().sum()).collect();
        // Each box as its origin, its sizes and its elements.
        let mut boxes = vec![(vec![], vec![], vec![0])];
        for (sizes, &whole) in cuts.iter().zip(&shape) {
            let pieces = (0..sizes.len()).map(|at| (sizes[..at].iter().sum::<u64>(), sizes[at]));
            let extend = |(origin, outer, places): &(Vec<u64>, Vec<u64>, Vec<u64>), (start, size): (u64, u64)| {
                let places = places.iter().flat_map(|place| (start..start + size).map(move |at| place * whole + at));
                ([origin, &[start][..]].concat(), [outer, &[size][..]].concat(), places.collect())
            };
            boxes = boxes.iter().flat_map(|outer| pieces.clone().map(move |piece| extend(outer, piece))).collect();
        }
        let chunks = boxes.into_iter().enumerate().map(|(rank, (origin, sizes, places))| Chunk {
            file: format!("__{}_0.distcp", rank % 3),
            origin,
            values: tensor(&sizes, &places.iter().map(|&place| place as f32).collect::<Vec<_>>()),
        });
        let scratch = Scratch::new();
        write_distributed(&scratch.path("save"), &[("w".to_owned(), shape.clone(), chunks.collect())]);

        let whole = joined(&scratch.path("save"));
        let [a, b] = ends.map(|end| end.index(shape.iter().product::<u64>() as usize + 1));
        let mut bytes = vec![0xff; a.abs_diff(b) * 4];
        ElementReader::new(&whole, &whole.tensors[0]).unwrap().read(a.min(b) as u64, &mut bytes).unwrap();
        prop_assert_eq!(bytes, (a.min(b)..a.max(b)).flat_map(|at| (at as f32).to_le_bytes()).collect::<Vec<_>>());
    }
}
