//! `integrity` and `nan-scan`.

use ckpt_audit_sdk::Dtype;
use serde_json::json;

use crate::harness::{Scratch, audit, sample};
use crate::support::{Py, dict, tensor, weight};

const INF: f32 = f32::INFINITY;

#[test]
fn healthy_samples_are_quiet() {
    audit("@healthy.pth @formats/module.pt @healthy-run @int8-ppo/base").finds(&[]);
    audit("@lora-run @tiny-llama --base @tiny-llama --data @train.jsonl").finds(&[]);
}

#[test]
fn one_nan_is_named_with_its_place() {
    audit("@broken.pth").finds(&["error nan-scan/non-finite"]).says("model/3.weight, at [2, 11]").spares("0.weight");
}

#[test]
fn infinity_is_left_alone_only_where_it_is_meant() {
    let with = |name: &str, shape: &[u64], values: &[f32]| {
        Scratch::new().pth("a.pth", &dict([(name, tensor(shape, values))])).json("a.pth")
    };
    for (name, shape, values) in [
        ("h.0.attn_mask", &[2, 3][..], &[0.0, -INF][..]),
        ("h.0.causal", &[2, 2], &[0.5, -INF, 0.1, 0.5]),
        ("h.0.causal", &[2, 2], &[0.0, f32::MIN]),
        ("h.0.attn.masked_bias", &[], &[-1e9]),
        ("quant.min_val", &[], &[INF]),
        ("normaliser.count", &[1], &[5e7]),
        ("best_loss", &[], &[INF]),
        ("psnr", &[], &[INF]),
        ("val_metric.value", &[1], &[INF]),
        ("diffusion.sqrt_recip_alphas_cumprod", &[4], &[1.0, 2.0, 3e7, INF]),
        ("posterior_log_variance", &[4], &[-INF, -9.0, -8.0, -7.0]),
        ("bn.running_var", &[2], &[2e6]),
    ] {
        with(name, shape, values).finds(&[]);
    }
    for (name, shape, values) in [
        ("h.0.attn_mask", &[2, 3][..], &[0.0, f32::NAN][..]),
        ("mask_decoder.weight", &[2, 2], &[0.0, -INF]),
        ("mask_token", &[4], &[0.1, -INF]),
        ("logit_scale", &[], &[f32::NAN]),
        ("loss.pos_weight", &[2], &[INF]),
        ("alphas_cumprod", &[4], &[1.0, f32::NAN, f32::NAN, f32::NAN]),
        ("bn.running_var", &[2], &[INF]),
    ] {
        with(name, shape, values).finds(&["error nan-scan/non-finite"]);
    }
    with("fc.weight", &[2], &[3e7]).finds(&["warning nan-scan/huge-value"]);
    with("bn.running_var", &[2], &[-0.1]).finds(&["error nan-scan/negative-variance"]);
}

#[test]
fn packed_bits_are_not_read_as_floats() {
    let packed = [
        ("fc.weight", tensor(&[4, 1], &[f32::NAN]).to(Dtype::BF16)),
        ("fc.weight.quant_state.nf4", tensor(&[4], &[1.0]).to(Dtype::U8)),
    ];
    Scratch::new().safetensors("a.safetensors", &packed).json("a.safetensors").finds(&[]);
}

#[test]
fn paddle_spells_bfloat16_as_uint16() {
    let dtype = b"cnumpy\ndtype\n(Vu2\ntR";
    let array =
        [&b"cnumpy.core.multiarray\n_reconstruct\n)R(K\x01K\x01\x85"[..], dtype, b"\x89C\x02\xc0\x7ftb"].concat();
    let (scratch, pickle) = (Scratch::new(), [&b"\x80\x04}Vfc.weight\n"[..], &array, b"s."].concat());
    scratch.write("a.pdparams", &pickle).json("a.pdparams").finds(&["error nan-scan/non-finite"]);
    scratch.write("a.pkl", &pickle).json("a.pkl").finds(&[]);
}

#[test]
fn the_log_tells_a_nan_loss_from_a_skipped_step() {
    let with = |log: &str| {
        Scratch::new()
            .copy("healthy-run", "m")
            .write("m/trainer_state.json", format!("{{\"log_history\": [{log}]}}"))
            .json("m")
    };
    with(r#"{"step": 5, "loss": 2.1}, {"step": 10, "loss": 0.0, "grad_norm": NaN}"#)
        .finds(&["warning nan-scan/nan-in-log"])
        .says("step 10");
    with(r#"{"step": 5, "loss": 2.1, "grad_norm": Infinity}, {"step": 10, "loss": 0.0, "grad_norm": 0.0}"#)
        .finds(&[])
        .says("nan-in-log");
}

#[test]
fn a_flipped_bit_is_traced_to_its_tensor() {
    let scratch = Scratch::new();
    scratch.pth("a.pth", &dict([("first", tensor(&[4], &[1.0])), ("second", tensor(&[3 << 20], &[0.5]))]));
    let mut bytes = std::fs::read(scratch.path("a.pth")).unwrap();
    let late = bytes.windows(4).rposition(|element| element == 0.5f32.to_le_bytes()).unwrap();
    bytes[late] ^= 1;
    scratch.write("a.pth", bytes).json("a.pth").finds(&["error integrity/checksum"]).says("bytes of second changed");
}

#[test]
fn what_is_no_checkpoint_is_called_what_it_is() {
    let with = |contents: &[u8]| Scratch::new().write("model.safetensors", contents).json("model.safetensors");
    with(b"version https://git-lfs.github.com/spec/v1\n")
        .finds(&["error integrity/not-a-checkpoint"])
        .says("git lfs pull");
    with(b"\n<!DOCTYPE html><html>").finds(&["error integrity/not-a-checkpoint"]).says("HTML");
    with(&[0; 4096]).finds(&["error integrity/not-a-checkpoint"]).says("zeros");
    let whole = std::fs::read(sample("tiny-llama/model.safetensors")).unwrap();
    with(&whole[..whole.len() - 100]).finds(&["error integrity/truncated"]).says("100 bytes");
    with(&[&whole[..], b"x"].concat()).finds(&["error integrity/malformed"]);
    Scratch::new().pth("a.pth", &dict([("epoch", Py::Int(3))])).json("a.pth").finds(&["error integrity/no-tensors"]);
}

#[test]
fn a_pickle_that_calls_out_is_reported_and_never_run() {
    let scratch = Scratch::new();
    for call in [
        &b"cposix\nsystem\n(Vtouch ran\ntR"[..],
        b"(Vtouch ran\nios\nsystem\n",
        b"V\\u006fs\nVsystem\n\x93(Vtouch ran\ntR",
    ] {
        scratch.pth("a.pth", &dict([("hook", Py::Raw(call.to_vec())), ("w", weight(&[2]).into())]));
        scratch.json("a.pth").finds(&["error integrity/unsafe-pickle"]).says("touch ran");
    }
    assert!(!scratch.path("ran").exists());
    scratch
        .write("b.pth", b"\x80\x02cposix\nsystem\n(Vtrue\ntR\xff")
        .json("b.pth")
        .says("unsafe-pickle")
        .says("malformed");
}

#[test]
fn weights_are_held_against_their_config() {
    let with =
        |key: &str, value| Scratch::new().copy("tiny-llama", "m").edit_json("m/config.json", key, value).json("m");
    with("vocab_size", json!(97)).finds(&["error integrity/config-mismatch"]).says("vocab_size = 97");
    with("num_key_value_heads", json!(4)).finds(&["error integrity/config-mismatch"]).says("k_proj").spares("q_proj");
    with("num_hidden_layers", json!(3)).finds(&["error integrity/config-mismatch"]).says("lack model.layers.2.");
    with("tie_word_embeddings", json!(true)).finds(&["warning integrity/tied-weights"]);
}

#[test]
fn placeholders_are_healthy_only_in_a_rank_file() {
    let (scratch, hollow) = (Scratch::new(), dict([("fc.weight", weight(&[0]))]));
    scratch.pth("pytorch_model.bin", &hollow).json("pytorch_model.bin").finds(&["error integrity/placeholder-tensor"]);
    scratch.pth("zero_pp_rank_0_model_states.pt", &hollow).json("zero_pp_rank_0_model_states.pt").finds(&[]);
    scratch
        .pth("a.pt", &dict([("q_proj.weight", weight(&[64]))]))
        .json("a.pt")
        .finds(&["error integrity/placeholder-tensor"])
        .says("flat");
}
