//! What replay cannot do faithfully, it refuses by name.

use ckpt_audit_sdk::{Dtype, Value};

use super::fixture::{Fixture, assignments};

#[track_caller]
fn assert_refused(fixture: Fixture, words: &str) {
    let message = fixture.baseline().unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn configs() {
    for (entries, words) in [
        (r#""model_type": "mamba""#, "architecture mamba"),
        (r#""architectures": ["LlamaForTokenClassification"]"#, "LlamaForTokenClassification"),
        (r#""hidden_act": "xielu""#, "hidden_act=xielu"),
        (r#""rope_scaling": {"type": "mrope"}"#, "rope_type=mrope"),
        (r#""partial_rotary_factor": 0.5"#, "partial_rotary_factor=0.5"),
        (r#""quantization_config": {"quant_method": "gptq"}"#, "gptq"),
        (r#""num_attention_heads": 0"#, "num_attention_heads is 0"),
        (r#""num_key_value_heads": 3"#, "cannot share 3 key heads"),
        (r#""num_hidden_layers": 3"#, "model.layers.2.self_attn.q_proj.weight"),
        (r#""intermediate_size": 13"#, "is [12, 8] where config.json calls for [13, 8]"),
    ] {
        assert_refused(Fixture::open("llama").configure(entries), words);
    }
}

#[test]
fn settings() {
    for (entries, words) in [
        (r#""optimizer": "lamb""#, "optimizer=lamb"),
        (r#""loss_type": ["hinge"]"#, "it takes nll, dft under loss=causal-lm"),
        (r#""loss": "dpo", "loss_weights": [1, 2]"#, "one number for each loss_type"),
        (r#""quantize": "gptq""#, "quantize=gptq"),
        (r#""loss": "span""#, "no head of llama for loss=span"),
        (r#""lr": -1"#, "lr=-1"),
        (r#""batch_size": 4000000000"#, "rows a step"),
        (r#""lora_targets": ["qkv"]"#, "lora_targets=qkv"),
        (r#""lora_targets": ["embed_tokens"], "lora_dora": true"#, "DoRA on an embedding"),
        (r#""master_weights": true, "master_dtype": "bfloat16""#, "master_dtype=bfloat16"),
        (r#""loss": "dpo""#, "row 1 does not fit the loss"),
    ] {
        assert_refused(Fixture::open("llama").set(entries), words);
    }
}

#[test]
fn rows() {
    let altered = |name, alter: fn(&mut crate::Sequence)| {
        let mut fixture = Fixture::open(name);
        alter(&mut fixture.rows[2].sequences[0]);
        fixture
    };
    assert_refused(altered("llama", |it| it.input_ids[1] = 19), "row 3 holds 19");
    assert_refused(altered("llama", |it| it.labels[1] = -1), "row 3 holds -1");
    assert_refused(altered("chatglm", |it| it.input_ids[4] = 1), "row 3 lacks [gMASK] (18) or <sop> (17)");
    let mut from_one = Fixture::open("bert");
    from_one.rows[1].target = Some(3.0);
    assert_refused(from_one, "row 2 has the label 3, and the classes are 0 to 2");
    assert_refused(altered("llama", |it| it.labels.push(1)), "row 3 has 8 ids and 9 labels");
    let long = |it: &mut crate::Sequence| (it.input_ids, it.labels) = (vec![1; 70_000], vec![1; 70_000]);
    assert_refused(altered("llama", long), "row 3 has 70000 tokens for a context of");
    let many = altered("llama", long).set(r#""max_length": 8192, "grad_accum": 5000"#);
    assert_refused(many, "a step would hold over 33,554,432 tokens");
    assert_refused(altered("gpt2", |it| (it.input_ids, it.labels) = (vec![1; 17], vec![1; 17])), "max_length=16");
}

#[test]
fn weights_and_adapters() {
    let mut quantized = Fixture::open("llama");
    quantized.subject.weights[0].stored.dtype = Dtype::I8;
    assert_refused(quantized, "is int8");

    let altered = |alter: fn(&mut crate::Adapter)| {
        let mut fixture = Fixture::open("lora-gpt2");
        alter(fixture.subject.adapter.as_mut().unwrap());
        fixture
    };
    assert_refused(altered(|it| it.config = Value::Map(assignments(r#""use_dora": true"#).0)), "use_dora=true");
    assert_refused(altered(|it| drop(it.weights.pop())), "only one of");
    assert_refused(altered(|it| it.weights.clear()), "no LoRA tensors");
    let renamed =
        |it: &mut crate::Adapter| it.weights.iter_mut().for_each(|it| it.name = it.name.replace("h.1", "h.7"));
    assert_refused(altered(renamed), "no place in the model");
}

#[test]
fn a_run_that_would_not_fit_in_memory() {
    let mut fixture = Fixture::open("llama");
    fixture.places.first.memory = Some(1_000_000);
    assert_refused(fixture, "1 MB is available");
}

#[test]
fn weights_that_the_config_leaves_out_are_noted() {
    let notes = Fixture::open("llama").configure(r#""num_hidden_layers": 1"#).baseline().unwrap().notes;
    assert!(notes[0].contains("model.layers.1."), "{notes:?}");
}
