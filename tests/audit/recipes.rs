use crate::harness::{Scratch, audit};

/// The settings that a checkpoint's recipe has beyond defaults, as `key=value@line`.
fn understood(scratch: &Scratch, line: &str) -> String {
    let ran = scratch.json(&format!("@tiny-llama {line}"));
    let recipe = ran.list("checkpoints")[0]["recipe"].as_array().unwrap().clone();
    let given = recipe.iter().filter(|entry| {
        entry["source"] != "default" && (entry["source"] != "framework" || entry["key"] == "framework")
    });
    let spell = |entry: &serde_json::Value| {
        let line =
            entry["place"].as_str().unwrap().rsplit_once(':').map_or(String::new(), |(_, line)| format!("@{line}"));
        format!("{}={}{line}", entry["key"], entry["value"]).replace('"', "")
    };
    given.map(spell).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn reads(name: &str, text: &str, wanted: &str) {
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in
        [text.as_bytes().to_vec(), format!("\u{feff}{}\r\n\r\n", text.replace('\n', "\r\n")).into_bytes(), utf16]
    {
        assert_eq!(understood(Scratch::new().write(name, saved), &format!("--config {name}")), wanted);
    }
}

#[test]
fn every_syntax_gives_values_with_their_lines() {
    let wanted = "dtype=float16@2 lr=0.00003@3 betas=[0.9,0.95]@4";
    reads(
        "a.json",
        "{ // a comment\n\"torch_dtype\": \"half\",\n\"learning_rate\": \"3e-5\",\n\"optimizer\": {\"betas\": [0.9, 0.95]},}",
        wanted,
    );
    reads(
        "a.yaml",
        "common: &c\n  torch_dtype: fp16\nlr: 3e-5 # note\nadam_betas: [0.9, 0.95]\ntrain: {<<: *c}\neval: {lr: 1}",
        wanted,
    );
    reads("a.toml", "[training]\ndtype = 'float16'\nlr = 3e-5\nbetas = [0.9, 0.95]\n[model]\neps = 1e-5", wanted);
    reads(
        "a.py",
        "base = 6e-5; debug = False\ncfg = dict(torch_dtype=torch.float16,\n  lr=base / 2 if not debug else 1)\ncfg['betas'] = (0.9, 0.95)",
        wanted,
    );
    reads(
        "a.sh",
        "LR=${LR:-3e-5}; echo --lr 9\npython train.py --torch-dtype=float16 \\\n --lr \"$LR\" \\ \n --adam_betas 0.9 0.95 2>&1 | tee log # --lr 7",
        wanted,
    );
}

#[test]
fn yaml_is_read_as_pyyaml_reads_it() {
    reads("a.yaml", "optimizer:\n  betas: [\n    0.9, 0.95,\n  ]\nlr: 1", "lr=1.0@5 betas=[0.9,0.95]@2");
}

#[test]
fn scripts_keep_flags_in_arrays_and_here_documents() {
    reads(
        "a.sh",
        "ARGS=(\n  --lr 1e-4 # why\n)\nARGS+=(--fp16)\ntorchrun --nproc 2 a.py \"${ARGS[@]}\"",
        "autocast=float16@4 loss_scale=dynamic@4 lr=0.0001@2",
    );
    let openrlhf = "read -r -d '' command <<EOF\nopenrlhf.cli.train_kto \\\n --bf16 \\\n --max_len 8\nEOF\nif [[ $1 != x ]]; then\n deepspeed --module $command\nfi";
    reads("a.sh", openrlhf, "dtype=bfloat16@3 master_weights=true@3 loss=kto max_length=8@4 framework=openrlhf");
}

#[test]
fn fp16_means_what_the_framework_takes_it_to_mean() {
    reads("a.yaml", "bf16: true\nfsdp: full_shard", "autocast=bfloat16@1 master_weights=true@1");
    reads(
        "a.yaml",
        "fp16: true\nnum_train_epochs: 1",
        "autocast=float16@1 loss_scale=dynamic@1 framework=transformers",
    );
    reads(
        "a.json",
        r#"{"fp16": {"enabled": true, "loss_scale": 128}}"#,
        "dtype=float16@1 loss_scale=128.0@1 master_weights=true@1 framework=deepspeed",
    );
    reads(
        "a.yaml",
        "fp16: true\nfp16_opt_level: O2\nscale_loss: 8",
        "dtype=float16@1 loss_scale=dynamic@1 master_weights=true@1 framework=paddlenlp",
    );

    let scratch = Scratch::new();
    scratch.write("ds.json", r#"{"fp16": {"enabled": "auto"}, "optimizer": {"params": {"lr": "auto", "eps": 1e-6}}}"#);
    scratch.write("a.sh", "python a.py --do_train --fp16 --deepspeed configs/ds.json");
    assert_eq!(
        understood(&scratch, "--config a.sh"),
        "dtype=float16@1 loss_scale=dynamic@1 master_weights=true@1 eps=1e-6@1 framework=transformers"
    );
}

#[test]
fn lora_settings_count_only_when_lora_is_on() {
    reads(
        "a.yaml",
        "finetuning_type: lora\nlora_rank: 4\nlora_target: all\nquantization_bit: 4\ncutoff_len: 9",
        "quantize=nf4@4 max_length=9@5 lora_r=4@2 lora_targets=[all-linear]@3 framework=llama-factory",
    );
    reads("a.yaml", "sequence_len: 9\nadapter:\nlora_r: 4", "max_length=9@1 framework=axolotl");
    reads("a.yaml", "use_peft: false\nlora_r: 4\nmax_length: null\nlr: 1", "lr=1.0@4 framework=trl");
}

#[test]
fn later_sources_override_earlier_ones() {
    let scratch = Scratch::new();
    scratch
        .write("a.yaml", "lr: 1\neps: 1\nweight_decay: 1\nfp16: true")
        .write("b.yaml", "eps: 2\nweight_decay: 2\nbf16: true");
    assert_eq!(
        understood(&scratch, "--config a.yaml --config b.yaml --set weight_decay=3"),
        "autocast=bfloat16@3 lr=1.0@1 eps=2.0@1 weight_decay=3.0"
    );
}

#[test]
fn the_peak_rate_stands_in_for_a_saved_rate_of_zero() {
    let recipe = audit("@healthy-run/optimizer.pt").list("checkpoints")[0]["recipe"].clone();
    assert_eq!(recipe.as_array().unwrap().iter().find(|entry| entry["key"] == "lr").unwrap()["value"], 1e-3);
}

#[test]
fn what_cannot_be_understood_is_said() {
    let scratch = Scratch::new();
    let with = |name: &str, text: &str| scratch.write(name, text).json(&format!("@tiny-llama --config {name}"));
    with("a.yaml", "name: run").fails("a.yaml: no training setting was understood");
    with("a.yaml", "seed: 1\nlearning_rate: 3,5e-5").fails("a.yaml:2: learning_rate takes a number");
    with("a.json", "{\n\"lr\": }").fails("a.json:2:");
    with("a.py", "lr = 1\nif:").fails("a.py:2:");
    with("a.sh", "python a.py --lr 1 \"oops").fails("a.sh:1: the quote");
    with("a.sh", "cat <<EOF").fails("a.sh: no training setting");
    with("a.sh", "python a.py --bf16 --lr $(touch ran)")
        .finds(&[])
        .says("a.sh:1: --lr is only known when the file runs");
    assert!(!scratch.path("ran").exists());
}

#[test]
fn arguments_that_a_script_passes_on_are_no_values() {
    for extra in ["\"$@\"", "$*", "\"${@:2}\"", "$EXTRA_ARGS", "${EXTRA[@]} $MORE"] {
        reads("a.sh", &format!("python train.py --lr 2e-5 {extra}"), "lr=0.00002@1");
    }
    reads("a.sh", "python train.py --bf16 \"$@\"", "autocast=bfloat16@1");
}

#[test]
fn columns_and_saved_modules_keep_their_spelling() {
    let script = "deepspeed --module openrlhf.cli.train_kto --input_key Question --output_key answer --label_key vote";
    let wanted = "loss=kto prompt_column=Question@1 completion_column=answer@1 label_column=vote@1 framework=openrlhf";
    reads("a.sh", script, wanted);
    reads(
        "a.yaml",
        "dataset_text_field: body\nuse_peft: true\nlora_modules_to_save: [lm_head]\nload_in_4bit: true\nbnb_4bit_quant_type: fp4",
        "quantize=fp4@4 text_column=body@1 modules_to_save=[lm_head]@3 framework=trl",
    );
}

#[test]
fn videochat2_keeps_a_second_rate_that_is_not_the_rate() {
    reads(
        "a.py",
        "model = dict(use_lora=False, low_resource=True, use_flash_attention=True)\n\
         optimizer = dict(opt='adamW', lr=2e-5, different_lr=dict(enable=False, lr=1e-3))",
        "quantize=int8@1 optimizer=adamw@2 lr=0.00002@2 attention=sdpa@1 framework=videochat2",
    );
}

#[test]
fn ways_to_keep_small_updates_are_seen() {
    let axolotl = "sequence_len: 9\nbf16: true\nfsdp_config:\n  offload_params: false";
    reads(
        "a.yaml",
        axolotl,
        "dtype=bfloat16@2 autocast=bfloat16@2 master_weights=true@2 max_length=9@1 framework=axolotl",
    );
    reads("a.yaml", "bf16: true\nfsdp_config:\n  min_num_params: 0", "autocast=bfloat16@1");
    reads("a.yaml", "optimizer: optimi_adamw", "optimizer=adamw-compensated@1 fused=false@1");
    let stochastic = "optimizer: adamw\noptim_args: bf16_stochastic_round=True";
    reads("a.yaml", stochastic, "optimizer=adamw-compensated@2");
}

#[test]
fn a_config_may_name_another_from_a_folder_above() {
    let scratch = Scratch::new();
    scratch
        .write("repo/ds/a.json", r#"{"gradient_clipping": 3}"#)
        .write("repo/runs/sft/a.yaml", "deepspeed: ds/a.json");
    assert!(understood(&scratch, "--config repo/runs/sft/a.yaml").contains("max_grad_norm=3"));
}
