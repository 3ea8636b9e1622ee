//! Saves of model-parallel ranks. The samples were written by Megatron Core, DeepSpeed and PyTorch themselves.

use std::fs;
use std::io::Write;
use std::path::Path;

use ckpt_audit_formats::Encoding;
use serde_json::Value;

use crate::harness::{Scratch, sample};
use crate::stacks::stack;
use crate::support::{Py, Tensor, dict, tensor, weight};

const SAMPLES: [&str; 7] = ["autotp", "pipeline", "experts", "dtensors", "chunks", "hub-shards", "megatron"];
const DIFFER: &str = "error integrity/replicas-differ";

fn copy_of(name: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.copy(&stack(name), "save");
    scratch
}

/// Changes one float32 element as the trainer might have, with the checksums to match.
fn set(path: &Path, name: &str, element: u64, value: f32) {
    let file = ckpt_audit_formats::open(path);
    let view = file.tensors.iter().find(|tensor| tensor.name == name).expect(name).view.as_ref().unwrap();
    let mut bytes = fs::read(path).unwrap();
    let mut zip = zip::ZipWriter::new(fs::File::create(path).unwrap());
    for (index, blob) in file.blobs.iter().enumerate() {
        let Encoding::Plain { start } = blob.encoding else { unreachable!() };
        let own = &mut bytes[start as usize..][..blob.len as usize];
        if index == view.blob {
            own[4 * (view.offset + element) as usize..][..4].copy_from_slice(&value.to_le_bytes());
        }
        zip.start_file(
            &blob.name,
            zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored),
        )
        .unwrap();
        zip.write_all(own).unwrap();
    }
    zip.finish().unwrap();
}

fn shapes(scratch: &Scratch) -> Vec<String> {
    let describe = |it: &Value| format!("{} {}", it["name"].as_str().unwrap(), it["shape"]);
    scratch.json("inspect save").list("tensors").iter().map(describe).collect()
}

#[test]
fn whole_tensors_have_the_values_that_the_libraries_gather() {
    for name in SAMPLES {
        let scratch = copy_of(name);
        let ran = scratch.json("save");
        assert_eq!(ran.finds(&[]).spares("\"read\"").list("checkpoints").len(), 1, "{name}");
        let gathered = ckpt_audit_formats::open(&sample(&stack(&format!("{name}.safetensors")))).tensors.len();
        let compared = scratch.json(&format!("diff save @{}.safetensors", stack(name))).list("tensors");
        assert_eq!(compared.iter().filter(|it| it["status"] == "unchanged").count(), gathered, "{name}");
        for row in scratch.json("inspect save").list("tensors") {
            assert!(row["nan"] == 0 && !row["name"].as_str().unwrap().contains("rank_"), "{row}");
            let is_moment = row["role"].as_str().unwrap().ends_with("moment");
            assert!(!is_moment || row["parameter"].as_str().is_some_and(|it| !it.starts_with('#')), "{row}");
        }
    }
}

#[test]
fn a_nan_is_named_by_its_place_in_the_whole() {
    for (name, file, stored, element, place) in [
        // The second stage's first layer, and the first row of the second half of the second rank's slice.
        (
            "megatron",
            "iter_0000001/mp_rank_01_001/model_optim_rng.pt",
            "model/decoder.layers.0.mlp.linear_fc1.weight",
            50,
            "layers.1.mlp.linear_fc1.weight, at [18, 2]",
        ),
        (
            "autotp",
            "global_step2/mp_rank_01_model_states.pt",
            "module/model.layers.0.mlp.down_proj.weight",
            7,
            "down_proj.weight, at [1, 7]",
        ),
        (
            "experts",
            "global_step2/zero_pp_rank_3_mp_rank_00_optim_states.pt",
            "optimizer_state_dict/base_optimizer_state/state/1/exp_avg",
            6,
            "experts.3.weight, at [1, 1]; on rank 3",
        ),
        ("dtensors", "model_world_size_4_rank_1.pt", "0.weight", 0, "0.weight, at [4, 0]; on rank 1"),
    ] {
        let scratch = copy_of(name);
        set(&scratch.path(&format!("save/{file}")), stored, element, f32::NAN);
        scratch.json("save").finds(&["error nan-scan/non-finite"]).says(place);
    }
}

#[test]
fn copies_that_must_be_equal_are_compared() {
    for (name, file, stored, whole) in [
        (
            "megatron",
            "iter_0000001/mp_rank_01_001/model_optim_rng.pt",
            "model/decoder.layers.0.input_layernorm.weight",
            "layers.1.input_layernorm",
        ),
        (
            "megatron",
            "iter_0000001/mp_rank_01_000/model_optim_rng.pt",
            "model/decoder.layers.0.mlp.linear_fc2.bias",
            "layers.0.mlp.linear_fc2.bias",
        ),
        (
            "megatron",
            "iter_0000001/mp_rank_00_001/model_optim_rng.pt",
            "model/output_layer.weight",
            "word_embeddings.weight",
        ),
        ("autotp", "global_step2/mp_rank_01_model_states.pt", "module/model.embed_tokens.weight", "embed_tokens"),
        (
            "pipeline",
            "global_step2/zero_pp_rank_0_mp_rank_01_optim_states.pt",
            "optimizer_state_dict/single_partition_of_fp32_groups/0",
            "0.weight/master_param",
        ),
        ("dtensors", "model_world_size_4_rank_3.pt", "2.bias", "2.bias"),
    ] {
        let (scratch, file) = (copy_of(name), format!("save/{file}"));
        set(&scratch.path(&file), stored, 1, 0.123);
        scratch.json("save").finds(&[DIFFER]).says(whole).says("differ in 1 of");
        set(&scratch.path(&file), stored, 1, f32::NAN);
        scratch.json("save").finds(&[DIFFER, "error nan-scan/non-finite"]);
    }
}

#[test]
fn a_rank_of_another_step_is_named() {
    let scratch = copy_of("zero2");
    let file = scratch.path("save/global_step2/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt");
    set(&file, "optimizer_state_dict/base_optimizer_state/state/0/step", 0, 7.0);
    scratch.json("save").finds(&[DIFFER]).says("and 7 on bf16_zero_pp_rank_2");
}

#[test]
fn a_lost_or_cut_file_is_named() {
    for (name, file, called) in [
        ("megatron", "iter_0000001/mp_rank_01_001/model_optim_rng.pt", "mp_rank_01_001/model_optim_rng.pt"),
        ("autotp", "global_step2/mp_rank_01_model_states.pt", "mp_rank_01_model_states.pt"),
        ("pipeline", "global_step2/layer_03-model_states.pt", "layer_03-model_states.pt"),
        ("pipeline", "global_step2/layer_00-model_states.pt", "tied_modules.embed"),
        ("experts", "global_step2/layer_0_expert_2_mp_rank_00_model_states.pt", "layer_0_expert_2"),
        ("dtensors", "model_world_size_4_rank_3.pt", "model_world_size_4_rank_3.pt"),
        ("chunks", "__2_0.distcp", "__2_0.distcp"),
        ("hub-shards", "shard-00002-model-00001-of-00001.safetensors", "shard-00002"),
    ] {
        let (scratch, file) = (copy_of(name), format!("save/{file}"));
        let bytes = fs::read(scratch.path(&file)).unwrap();
        let ran = scratch.write(&file, &bytes[..bytes.len() - 9]).json("save");
        assert_eq!(ran.says("integrity/truncated").spares("replicas-differ").code, 1, "{file}");
        fs::remove_file(scratch.path(&file)).unwrap();
        scratch.json("save").finds(&["error integrity/missing-shard"]).says(called);
    }
}

#[test]
fn a_rank_that_is_named_alone_is_checked_alone() {
    copy_of("megatron").json("save/iter_0000001/mp_rank_01_000").finds(&[]);
    copy_of("megatron").json("save/iter_0000001/mp_rank_01_000/model_optim_rng.pt").finds(&[]);
    copy_of("dtensors").json("save/model_world_size_4_rank_2.pt").finds(&[]);
    copy_of("hub-shards").json("save/shard-00004-model-00001-of-00001.safetensors").finds(&[]);
}

fn write_rank(scratch: &Scratch, folder: &str, sizes: [i64; 3], mut saved: Vec<(&str, Py)>) {
    let names = ["tensor", "pipeline", "expert"].map(|kind| format!("{kind}_model_parallel_size"));
    saved.push(("args", Py::Object("argparse\nNamespace", dict(names.iter().zip(sizes.map(Py::Int))).into())));
    scratch.pth(&format!("save/{folder}/model_optim_rng.pt"), &dict(saved));
}

fn filled(shape: &[u64], value: f32) -> Tensor {
    tensor(shape, &[value, -value])
}

#[test]
fn interleaved_stages_nested_models_and_experts_are_numbered_as_in_the_whole() {
    let scratch = Scratch::new();
    for stage in [0, 1] {
        let chunk = |turn: u64| {
            dict([(
                "language_model",
                dict([("encoder", dict([("layers.0.fc.bias", weight(&[2 * turn + stage + 1]))]))]),
            )])
        };
        write_rank(
            &scratch,
            &format!("mp_rank_00_00{stage}"),
            [1, 2, 1],
            vec![("model0", chunk(0)), ("model1", chunk(1))],
        );
    }
    let layer = |at: u64| format!("model/language_model.encoder.layers.{at}.fc.bias [{}]", at + 1);
    assert_eq!(shapes(&scratch), [0, 2, 1, 3].map(layer));

    let scratch = Scratch::new();
    for rank in [0, 1] {
        let own =
            ["mlp.experts.local_experts.0.linear_fc1.weight", "mlp.experts.linear_fc2.weight0", "mlp.experts.weight1"];
        let model = own
            .map(|name| (name, filled(&[2, 2], 0.1 + rank as f32)))
            .into_iter()
            .chain([("mlp.router.weight", weight(&[2, 2]))]);
        write_rank(&scratch, &format!("mp_rank_00_00{rank}"), [1, 1, 2], vec![("model", dict(model))]);
    }
    scratch.json("save").finds(&[]);
    let listed = shapes(&scratch).join(" ");
    assert_eq!(listed.matches("router").count(), 1);
    ["local_experts.1.", "linear_fc2.weight1", "experts.rank1.weight1"]
        .iter()
        .for_each(|it| assert!(listed.contains(it), "{listed}"));
}

#[test]
fn what_may_differ_is_listed_by_rank_and_a_step_may_not() {
    let scratch = Scratch::new();
    let write = |rank: u64, iteration: i64| {
        let own =
            ["mixer.norm.weight", "odd.weight", "bn.running_mean"].map(|name| (name, filled(&[4], 1.0 + rank as f32)));
        write_rank(
            &scratch,
            &format!("mp_rank_0{rank}"),
            [2, 1, 1],
            vec![("model", dict(own)), ("iteration", Py::Int(iteration))],
        );
    };
    (0..2).for_each(|rank| write(rank, 100));
    scratch.json("save").finds(&[]);
    assert_eq!(shapes(&scratch)[2..4], ["model/odd.weight [4]", "mp_rank_01/model/odd.weight [4]"]);
    write(1, 200);
    scratch.json("save").finds(&[DIFFER]).says("iteration is 100 on mp_rank_00, and 200 on mp_rank_01");
}
