//! Replay on what bitsandbytes saves. Its quantization on loading is tested in `core/replay`.

use ckpt_audit_sdk::Dtype;
use serde_json::{Value, json};

use crate::harness::{Scratch, audit, sample};
use crate::support::tensor;

#[test]
fn a_step_on_each_layout_is_that_of_bitsandbytes() {
    let expected: Value = serde_json::from_slice(&std::fs::read(sample("quantized/expected.json")).unwrap()).unwrap();
    for (layout, wanted) in expected.as_object().unwrap() {
        let ran = audit(&format!("replay @lora-run --base @quantized/{layout} --data @train.jsonl --set batch_size=1"));
        ran.says(&format!("14 layers of {layout} (as saved)")).says("kernels are not reproduced");
        for figure in ["loss", "grad_norm"] {
            let got = ran.report()["baseline"]["steps"][0][figure].as_f64().unwrap();
            assert!((got / wanted[figure].as_f64().unwrap() - 1.0).abs() < 2e-6, "{layout} {figure}: {got}");
        }
    }
}

#[test]
fn quantized_layers_are_frozen_unless_the_recipe_undoes_them() {
    for (settings, trainable) in
        [("", 7), ("--set quantize=none", 21), ("--set lora_r=2 --set modules_to_save=lm_head", 9)]
    {
        let ran = audit(&format!("replay @quantized/nf4 --data @train.jsonl {settings}"));
        assert_eq!(ran.report()["baseline"]["trainable_tensors"], trainable, "{settings}");
    }
}

#[test]
fn a_fix_is_measured_against_the_same_quantized_base_in_float32() {
    let scratch = Scratch::new();
    let config = json!({"load_in_4bit": true, "bnb_4bit_compute_dtype": "bfloat16"});
    scratch.copy("quantized/nf4", "base").edit_json("base/config.json", "quantization_config", config);
    let fix = &scratch.json("replay base --data @train.jsonl --set lora_r=2 --fix lr=1e-4").list("fixes")[0];
    assert!(fix["verdict"] == "confirmed" && fix["update_cosine"].as_f64() < Some(0.99999), "{fix}");
}

#[test]
fn other_layouts_and_broken_ones_are_refused_by_name() {
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "awq").edit_json(
        "awq/config.json",
        "quantization_config",
        json!({"quant_method": "awq"}),
    );
    scratch.run("replay awq --data @train.jsonl").fails("quant_method=awq");
    let codes = |shape: &[u64]| tensor(shape, &[1.0]).to(Dtype::U8);
    let four_bit = |state: &str| {
        let state = tensor(&[state.len() as u64], &Vec::from_iter(state.bytes().map(f32::from))).to(Dtype::U8);
        vec![("q.weight", codes(&[8, 1])), ("q.weight.quant_state.bitsandbytes__nf4", state)]
    };
    for (tensors, words) in [
        (vec![("q.qweight", codes(&[4, 4]))], "q.qweight is in the layout of GPTQ or AWQ"),
        (four_bit(r#"{"shape": [4, 5], "blocksize": 64}"#), "has 8 bytes for the shape [4, 5]"),
        (four_bit(r#"{"shape": [4, 4], "blocksize": 0}"#), "has no blocksize"),
        (four_bit(r#"{"shape": [4, 4], "blocksize": 64}"#), "lacks its weight.quant_map"),
        (four_bit("{"), "not JSON"),
    ] {
        scratch.copy("tiny-llama", "model").safetensors("model/model.safetensors", &tensors);
        scratch.run("replay model --data @train.jsonl").fails(words);
    }
}
