//! Exit code 0 means that everything was read, and was whole.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::json;

use crate::harness::{Scratch, sample};
use crate::support::{Py, dict, tensor, weight};

const INCOMPLETE: &str = "error integrity/incomplete-save";
const TRUNCATED: &str = "error integrity/truncated";

fn model() -> Scratch {
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "m").copy("healthy-run", "m").write("m/model.safetensors.index.json", index());
    scratch
}

fn index() -> String {
    json!({"weight_map": {"lm_head.weight": "model.safetensors"}}).to_string()
}

fn cut(scratch: &Scratch, name: &str) {
    let bytes = fs::read(scratch.path(name)).unwrap();
    scratch.write(name, &bytes[..bytes.len() / 2 - 1]);
}

#[test]
fn something_else_in_place_of_a_side_file_is_noticed() {
    model().json("m").finds(&[]);
    let names =
        ["config", "generation_config", "tokenizer", "tokenizer_config", "trainer_state", "model.safetensors.index"];
    for name in names.map(|name| format!("m/{name}.json")) {
        let (scratch, path) = (model(), |scratch: &Scratch| scratch.path(&name));
        cut(&scratch, &name);
        scratch.json("m").finds(&[TRUNCATED]).says(&name);
        scratch.write(&name, "version https://git-lfs.github.com/spec/v1\n");
        scratch.json("m").finds(&["error integrity/not-a-checkpoint"]).says("git lfs pull");

        fs::remove_file(path(&scratch)).unwrap();
        symlink("gone", path(&scratch)).unwrap();
        scratch.run("m").fails(&format!("{name}: it links to a file that is gone"));
        fs::remove_file(path(&scratch)).unwrap();
        assert!(Command::new("mkfifo").arg(path(&scratch)).status().unwrap().success());
        scratch.run("m").fails(&format!("{name}: it is not a regular file"));
        fs::remove_file(path(&scratch)).unwrap();
        fs::create_dir(path(&scratch)).unwrap();
        scratch.run("m").fails(&format!("{name}: it is a folder"));
    }
}

#[test]
fn side_files_are_checked_wherever_they_lie() {
    let scratch = Scratch::new();
    scratch.safetensors("pipe/unet/diffusion_pytorch_model.safetensors", &[("w", weight(&[4]))]);
    scratch.write("pipe/tokenizer/vocab.json", "{\"a\": 1}").write("pipe/tokenizer/merges.txt", "");
    scratch.json("pipe").finds(&[]);
    scratch.write("pipe/tokenizer/vocab.json", "{\"a\": 1,\0\0\0\0\0\0\0\0").json("pipe").finds(&[TRUNCATED]);

    scratch.pth("loop/net.pth", &dict([("w", weight(&[4]))])).write("loop/config.json", "{\"a\": ");
    for line in ["loop", "loop/net.pth"] {
        scratch.json(line).finds(&[TRUNCATED]);
    }
    scratch.write("loop/config.json", "{\n// its own dialect\n}").json("loop").finds(&[]).says("not valid JSON");

    let pieces = b"\x0a\x03\x0a\x01a\x0a\x03\x0a\x01b\x12\x02\x18\x01";
    for (length, wanted) in [(14, &[][..]), (10, &[TRUNCATED]), (8, &[TRUNCATED]), (0, &[TRUNCATED])] {
        scratch.write("loop/tokenizer.model", &pieces[..length]).json("loop").finds(wanted);
    }
}

#[test]
fn weights_that_are_not_read_fail_the_check() {
    for (name, contents) in [
        ("m/extra/ggml-model.bin", &b"lmgg\0\0\0\0\0\0"[..]),
        ("m/vae.onnx", b"x"),
        ("m/weights.h5", b"\x89HDF\r\n\x1a\n"),
        ("m/weights.bin", &[7; 64]),
    ] {
        model().write(name, contents).json("m").says("\"tensors\": 84").fails(name);
    }
    let scratch = model();
    symlink("gone", scratch.path("m/weights.bin")).unwrap();
    scratch.run("m").fails("links to a file that is gone");
    model().write("m/vae.onnx", "x").json("m/model.safetensors").finds(&[]);
}

#[test]
fn a_hub_export_and_other_data_are_only_listed() {
    let scratch = model();
    for name in ["tf_model.h5", "flax_model.msgpack", "rust_model.ot", "onnx/model_q4.onnx", "64.tflite", "train.h5"] {
        scratch.write(&format!("m/{name}"), [7; 64]);
    }
    scratch.write("m/openvino/openvino_model.bin", [7; 64]).json("m").finds(&[]);
    scratch.run("m").says("tf_model.h5: HDF5 files are not read").says("in what was read");
}

#[test]
fn weights_under_any_name_are_read() {
    for (name, from) in [("m/weights", "broken.pth"), ("m/old.pth.bak", "broken.pth")] {
        model().write(name, fs::read(sample(from)).unwrap()).json("m").finds(&["error nan-scan/non-finite"]);
    }
    let scratch = model();
    scratch.safetensors("m/extra", &[("w", weight(&[64]))]).json("m").finds(&[]).says("m/extra");
    cut(&scratch, "m/extra");
    scratch.json("m").finds(&[TRUNCATED]);
}

#[test]
fn a_save_with_no_weights_is_an_error() {
    let scratch = Scratch::new();
    scratch.copy("healthy-run", "m");
    fs::remove_file(scratch.path("m/model.safetensors")).unwrap();
    scratch.json("m").finds(&[INCOMPLETE]).says("optimizer.pt");
    scratch.json("m/optimizer.pt").finds(&[]);
    fs::remove_file(scratch.path("m/optimizer.pt")).unwrap();
    scratch.json("m").finds(&[INCOMPLETE]);
    // A run's folder keeps such files above its saves.
    scratch.copy("healthy-run", "m/checkpoint-3").write("m/samples/step_3/a.txt", "").json("m").finds(&[]);
    scratch.path("m/checkpoint-6/nothing");
    scratch.json("m").finds(&[INCOMPLETE]).says("m/checkpoint-6");

    let state = dict([(0, dict([("exp_avg", tensor(&[2], &[0.1]))]))]);
    scratch.pth("a.pt", &dict([("model", Py::Dict(vec![])), ("state", state)])).json("a.pt").finds(&[INCOMPLETE]);
}

#[test]
fn every_file_of_a_captured_step_is_whole() {
    for file in sample("captured-healthy").read_dir().unwrap() {
        let (scratch, name) = (Scratch::new(), format!("step/{}", file.unwrap().file_name().display()));
        cut(scratch.copy("captured-healthy", "step"), &name);
        scratch.json("step").finds(&[TRUNCATED]).says(&name);
    }
}

#[test]
fn a_long_log_keeps_its_faults_and_too_many_values_are_refused() {
    let scratch = model();
    let mut log = std::io::BufWriter::new(File::create(scratch.path("m/trainer_state.json")).unwrap());
    write!(log, "{{\"log_history\": [").unwrap();
    for step in 1..800_000 {
        let loss = if step == 123_457 { "NaN" } else { "2.5" };
        write!(log, "{{\"step\": {step}, \"loss\": {loss}}},").unwrap();
    }
    write!(log, "{{}}]}}").unwrap();
    drop(log);
    scratch.json("m").finds(&["warning nan-scan/nan-in-log"]).says("at step 123457; step 123456 was the last");
    scratch.write("m/trainer_state.json", format!("[{}0]", "0,".repeat(2_000_000)));
    scratch.run("m").fails("past the limit of 2,000,000");
}

mod zeros {
    use ckpt_audit_sdk::Dtype;

    use super::*;
    use crate::support::Tensor;

    const ZEROED: &str = "error integrity/zeroed";

    fn zero(shape: &[u64]) -> Tensor {
        tensor(shape, &[0.0])
    }

    /// A matrix of 64 rows of 48, with zeros wherever `is_zero` says of a row and a column.
    fn matrix(is_zero: impl Fn(usize, usize) -> bool) -> Tensor {
        let values: Vec<_> = (0..64 * 48).map(|at| if is_zero(at / 48, at % 48) { 0.0 } else { 0.02 }).collect();
        tensor(&[64, 48], &values)
    }

    #[track_caller]
    fn finds(tensors: &[(&str, Tensor)], wanted: &[&str]) {
        let scratch = Scratch::new();
        scratch.write("only.toml", "ignore = ['lora-scale']").safetensors("a.safetensors", tensors);
        scratch.json("a.safetensors --policy only.toml").finds(wanted);
    }

    #[test]
    fn a_tail_or_a_hole_of_any_length_is_found() {
        for name in ["tiny-llama/model.safetensors", "quantized/nf4/model.safetensors"] {
            let whole = fs::read(sample(name)).unwrap();
            let (end, scratch) = (whole.len(), Scratch::new());
            let data = end - 8 - u64::from_le_bytes(whole[..8].try_into().unwrap()) as usize;
            let tails = [20, 64, 1000, 4096, data / 2, data].map(|length| end - length..end);
            let holes = [5000, 9001, 11_111].map(|back| end - back..end - back + 4096);
            for range in tails.into_iter().chain(holes.into_iter().filter(|_| name.starts_with("tiny"))) {
                let mut bytes = whole.clone();
                bytes[range.clone()].fill(0);
                let ran = scratch.write("a.safetensors", bytes).json("a.safetensors");
                assert!(ran.code == 1 && ran.stdout.contains("integrity/zeroed"), "{name} {range:?}: {}", ran.stdout);
            }
        }
    }

    #[test]
    fn what_no_model_starts_at_zero_is_found() {
        let layer = |fill: fn(&[u64]) -> Tensor| [fill(&[8, 4]), fill(&[4, 8])];
        let ([a, b], [c, d]) = (layer(weight), layer(zero));
        let blocks = [("b.0.in.weight", a), ("b.0.out.weight", b), ("b.1.in.weight", c), ("b.1.out.weight", d)];
        finds(&blocks, &[ZEROED]);
        Scratch::new().pth("a.pth", &dict(blocks)).json("a.pth").finds(&[ZEROED]).says("saved so");
        finds(&[("embed_tokens.weight", zero(&[8, 4])), ("head.weight", weight(&[8, 4]))], &[ZEROED]);
        finds(&[("fc.weight", matrix(|row, _| row >= 32))], &[ZEROED]);
        finds(&[("wte.weight", matrix(|row, column| (row, column) > (60, 20)).to(Dtype::BF16))], &[ZEROED]);
        finds(&[("q.lora_A.weight", matrix(|row, _| row >= 60)), ("q.lora_B.weight", zero(&[48, 64]))], &[ZEROED]);
    }

    #[test]
    fn zeros_that_are_meant_pass() {
        let (full, blank) = (|| weight(&[8, 8]), || zero(&[8, 8]));
        for tensors in [
            &[("0.q.lora_A.weight", full()), ("0.q.lora_B.weight", blank())][..],
            &[("0.q.lora_B.weight", full()), ("1.q.lora_A.weight", full()), ("1.q.lora_B.weight", blank())],
            &[("fc.weight", full()), ("fc.bias", zero(&[8]))],
            &[("0.input_layernorm.weight", zero(&[8])), ("0.mlp.weight", full()), ("norm.weight", zero(&[8]))],
            &[("conv.weight", full()), ("zero_convs.0.weight", blank()), ("zero_convs.1.weight", blank())],
            &[("attn.weight", full()), ("final_layer.adaLN.1.weight", blank()), ("final_layer.linear.weight", blank())],
            &[("0.o_proj.weight", full()), ("1.k_proj.weight", full()), ("1.o_proj.weight", blank())],
            &[("wte.weight", matrix(|row, _| row == 0 || row >= 50))],
            &[("0.up_proj.weight", matrix(|row, _| row >= 60)), ("1.up_proj.weight", matrix(|row, _| row >= 60))],
            &[("pruned.weight", matrix(|row, column| (8..24).contains(&row) || column >= 40))],
            &[("sparse.weight", matrix(|row, column| row == 9 || (row * 7 + column * 13) % 5 > 0))],
            &[("causal.weight", matrix(|row, column| column > row))],
            &[("fc.weight", full()), ("state/0/exp_avg", blank()), ("state/0/exp_avg_sq", blank())],
        ] {
            finds(tensors, &[]);
        }
    }
}
