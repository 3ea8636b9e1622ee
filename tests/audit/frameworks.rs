//! What each framework does when a config does not say.

use crate::harness::{Ran, Scratch};

const HALF: &str = "@int8-ppo/base";

fn check(model: &str, config: &str) -> Ran {
    let name = if config.contains(": ") { "a.yaml" } else { "a.sh" };
    Scratch::new().write(name, config).json(&format!("{model} --config {name}"))
}

/// `wanted` is some of the recipe, as `key=value`; `key=-` is a key that it lacks.
#[track_caller]
fn gives(config: &str, wanted: &str) {
    let recipe = check("@tiny-llama", config).list("checkpoints")[0]["recipe"].as_array().unwrap().clone();
    let found = wanted.split_whitespace().map(|pair| {
        let key = pair.split_once('=').unwrap().0;
        let value =
            recipe.iter().find(|entry| entry["key"] == key).map_or("-".to_owned(), |it| it["value"].to_string());
        format!("{key}={}", value.replace('"', ""))
    });
    assert_eq!(found.collect::<Vec<_>>().join(" "), wanted, "{config}");
}

#[test]
fn each_trainer_has_its_own_rate_and_length() {
    gives("trl sft --output_dir o", "framework=trl lr=0.00002 max_length=1024 dtype=float32 autocast=bfloat16");
    gives("trl dpo --output_dir o", "loss=dpo lr=1e-6 beta=0.1");
    gives("base_model: m\ndatasets: []", "framework=axolotl dtype=bfloat16 max_length=512 long_rows=drop lora_r=-");
    gives("stage: sft\ntemplate: qwen", "framework=llama-factory max_length=2048 long_rows=shorten-prompt dtype=-");
    gives("deepspeed --module openrlhf.cli.train_dpo", "dtype=bfloat16 master_weights=true max_length=512");
    gives("swift sft --model m", "framework=ms-swift lr=0.0001 long_rows=drop");
    gives("swift sft --model m --tuner_type full", "lr=0.00001 lora_r=-");
    gives("python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo", "framework=verl loss=grpo lr=1e-6");
}

#[test]
fn lora_is_on_by_default_only_where_it_is() {
    gives("stage: sft\ntemplate: qwen", "lora_r=8 lora_alpha=16.0 lora_targets=[all-linear]");
    gives("stage: sft\ntemplate: qwen\nfinetuning_type: full", "lora_r=-");
    gives("swift sft --model m", "lora_r=8 lora_alpha=32.0");
    gives("trl sft --use_peft", "lora_r=16 lora_alpha=32.0");
    gives(
        "accelerate launch train_network.py --network_module networks.lora",
        "framework=kohya lora_r=4 lora_alpha=1.0",
    );
}

#[test]
fn a_float16_model_is_at_fault_only_where_it_trains_as_stored() {
    let (adam, scaler) = (&["error dtype-mismatch/fp16-adam"][..], &["error dtype-mismatch/scaler-on-half"][..]);
    for (config, wanted) in [
        ("python train.py --do_train", adam),
        ("python train.py --do_train --fp16", scaler),
        ("python train.py --do_train --fp16 --lora_r 8", &[]),
        ("trl sft --output_dir o", &[]),
        ("trl sft --dtype auto", adam),
        ("stage: sft\ntemplate: qwen\nfinetuning_type: full\nfp16: true", &[]),
        ("swift sft --model m", &[]),
        ("swift sft --model m --tuner_type full", scaler),
        ("deepspeed --module openrlhf.cli.train_sft", &[]),
    ] {
        check(HALF, config).finds(wanted);
    }
}

#[test]
fn half_precision_masters_lose_updates() {
    let config = |more| format!("train_micro_batch_size_per_gpu: 1\nlr: 1e-6\nbf16: {{enabled: true{more}}}");
    check("@tiny-llama", &config("")).finds(&[]);
    check("@tiny-llama", &config(", bf16_master_weights_and_grads: true"))
        .finds(&["warning dtype-mismatch/lost-updates"]);
}

#[test]
fn torchtune_trains_an_adapter_in_its_one_dtype() {
    let config = "model: {_component_: torchtune.models.llama3.lora_llama3_8b, lora_rank: 8}\ndtype: bf16";
    gives(config, "framework=torchtune dtype=bfloat16 trainable_dtype=bfloat16 autocast=-");
}
