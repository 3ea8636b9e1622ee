//! Every key of a config is used, known not to matter, refused by replay, or listed.

use serde_json::json;

use crate::harness::{Ran, Scratch, sample};
use crate::support::{Py, dict};

const TRAIN: &str = "python train.py --learning_rate 1e-4 --per_device_train_batch_size 8";
const MODEL: &str = "replay @tiny-llama --data @train.jsonl";

fn replay(flags: &str) -> Ran {
    Scratch::new().write("a.sh", format!("{TRAIN} {flags}")).run(&format!("{MODEL} --config a.sh"))
}

fn first_loss(ran: &Ran) -> serde_json::Value {
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    ran.report()["baseline"]["steps"][0]["loss"].clone()
}

#[test]
fn what_changes_the_maths_is_refused_by_name() {
    for (flags, name) in [
        ("--loss_type ipo", "ipo"),
        ("--loss_type sigmoid hinge", "hinge"),
        ("--loss_type dft", "dft"),
        ("--rlhf_type orpo", "orpo"),
        ("--label_smoothing 0.1", "--label_smoothing=0.1 (a.sh:1)"),
        ("--optim torch.optim.Adafactor", "Adafactor"),
        ("--packing", "--packing"),
        ("--packing $PACK", "--packing"),
        ("--neftune_noise_alpha 5", "--neftune_noise_alpha"),
        ("--desirable_weight 0", "--desirable_weight"),
        ("--use_galore true", "--use_galore"),
        ("--lora_r 4 --use_qalora", "--use_qalora"),
        ("--lora_r 4 --init_lora_weights olora", "olora"),
        ("--lora_r 4 --layers_to_transform 0", "--layers_to_transform"),
        ("--lora_r 4 --loraplus_lr_ratio 16", "--loraplus_lr_ratio"),
    ] {
        replay(flags).fails(name);
    }
}

#[test]
fn a_new_rslora_divides_alpha_by_the_root_of_its_rank() {
    let steps = |flags: &str| {
        let scratch = Scratch::new();
        scratch.write("a.sh", format!("{TRAIN} --lora_r 4 {flags}"));
        scratch.json(&format!("{MODEL} --config a.sh --steps 2")).report()["baseline"]["steps"].clone()
    };
    assert_eq!(steps("--lora_alpha 8 --use_rslora"), steps("--lora_alpha 16"));
    assert_ne!(steps("--lora_alpha 8"), steps("--lora_alpha 16"));
}

#[test]
fn further_arguments_are_taken_as_none_once_the_dtype_is_known() {
    replay("\"$@\"").fails("add --set dtype=VALUE\n");
    let ran = replay("--torch_dtype float32 \"$@\"");
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    ran.says("settings that were not read").spares("training device");
}

#[test]
fn neutral_values_and_harmless_keys_pass_without_a_word() {
    let neutral = "--torch_dtype float32 --loss_type nll --label_smoothing_factor 0.0 --packing False --warmup_steps 0 \
                   --desirable_weight 1.0 --use_dora --lr_scheduler_type constant --galore_rank 16 --eval_packing \
                   --output_dir out --logging_steps 5 --dataloader_num_workers 2 --gradient_checkpointing";
    let ran = replay(neutral);
    assert_eq!(ran.code, 0, "{}", ran.stderr);
    ran.says("training device").spares("nknown key").spares("Left out").spares("Assumed");
}

#[test]
fn a_later_config_turns_off_what_saved_arguments_turn_on() {
    let scratch = Scratch::new();
    let arguments = dict([("learning_rate", 1e-4), ("neftune_noise_alpha", 5.0)]);
    let arguments = Py::Object("transformers.training_args\nTrainingArguments", arguments.into());
    scratch.copy("tiny-llama", "run").pth("run/training_args.bin", &arguments);
    scratch.run("replay run --data @train.jsonl").fails("neftune_noise_alpha=5 (training_args.bin)");
    scratch.write("a.yaml", "learning_rate: 1e-4\nneftune_noise_alpha: 0");
    scratch.run("replay run --data @train.jsonl --config a.yaml").says("stayed finite");
}

#[test]
fn an_adapter_that_changes_its_base_as_it_loads_is_followed_or_refused() {
    let adapted = |key: &str, value: serde_json::Value| {
        let scratch = Scratch::new();
        scratch.copy("lora-run", "run").edit_json("run/adapter_config.json", key, value);
        scratch.json("replay run --base @tiny-llama --data @train.jsonl")
    };
    for start in ["pissa_niter_4", "loftq", "corda"] {
        adapted("init_lora_weights", start.into()).fails(&format!("init_lora_weights={start}"));
    }
    let loss = |start: &str| first_loss(&adapted("init_lora_weights", start.into()));
    assert!(loss("pissa") != loss("gaussian") && loss("olora") != loss("gaussian"));
    adapted("velora_config", json!({"num_groups": 2})).fails("velora_config");
    assert_eq!(adapted("init_lora_weights", "gaussian".into()).list("unknown_keys").len(), 0);
    assert_eq!(adapted("use_later_idea", true.into()).list("unknown_keys"), ["use_later_idea"]);
}

#[test]
fn a_saved_adapter_outranks_a_launch_script_and_not_the_command_line() {
    let scratch = Scratch::new();
    scratch.write("a.sh", "python train.py --lora_r 64 --lora_alpha 9000 --use_rslora --use_dora");
    let loss =
        |more| first_loss(&scratch.json(&format!("replay @lora-run --base @tiny-llama --data @train.jsonl {more}")));
    assert_eq!(loss("--config a.sh"), loss(""));
    assert_ne!(loss("--set lora_alpha=9000"), loss(""));
}

#[test]
fn unknown_keys_are_listed_by_name_and_fail_nothing() {
    let scratch = Scratch::new();
    scratch.write("a.sh", format!("{TRAIN} --torch_dtype float32 --moon_phase hunter2"));
    let checked = scratch.run("@tiny-llama --config a.sh --require dtype-mismatch/fp16-adam --fail-on warning");
    checked.says("a.sh: 1 unknown key: --moon_phase").spares("hunter2");
    assert_eq!(checked.code, 0);
    let replayed = scratch.json(&format!("{MODEL} --config a.sh"));
    assert_eq!(replayed.spares("hunter2").list("unknown_keys"), ["--moon_phase"]);
}

#[test]
fn the_device_is_not_suspected_after_a_guess_or_an_omission() {
    for (flags, words) in [
        ("", "Assumed: dtype=float32"),
        ("--torch_dtype float32 --warmup_ratio 0.1", "Left out: --warmup_ratio"),
        ("--torch_dtype float32 --lora_r 4 --lora_alpha 4 --lora_dropout 0.1", "Left out: --lora_dropout"),
        ("--torch_dtype float32 --moon_phase full", "not applied: --moon_phase"),
        ("--torch_dtype float32 --deepspeed absent.json", "Left out: the settings that were not read"),
    ] {
        replay(flags).says(words).spares("training device").spares("or device");
    }
    let scratch = Scratch::new();
    scratch.run(MODEL).says("other rows").spares("device");
    scratch.run(&format!("{MODEL} --format html")).says("Assumed: dtype=float32").spares("or device");
    assert_eq!(scratch.json(MODEL).list("assumed"), ["dtype=float32"]);
}

#[test]
fn a_setting_that_only_running_would_give_is_asked_for() {
    replay("--torch_dtype $DTYPE").fails("--set dtype=VALUE");
}

#[test]
fn a_tied_head_that_was_saved_with_other_values_stays_apart() {
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "tied").edit_json("tied/config.json", "tie_word_embeddings", true);
    assert_eq!(first_loss(&scratch.json("replay tied --data @train.jsonl")), first_loss(&scratch.json(MODEL)));
}

#[test]
fn a_captured_step_of_another_optimizer_is_refused() {
    let manifest = std::fs::read_to_string(sample("captured-lora/captured-step.json")).unwrap();
    for (own, other, name) in [
        ("\"amsgrad\"", "\"update_proj_gap\": 200, \"amsgrad\"", "galore"),
        ("\"amsgrad\"", "\"weight_lr_power\": 2, \"amsgrad\"", "schedule-free"),
        ("torch.optim.adamw.AdamW", "timm.optim.RAdamLegacy", "RAdamLegacy"),
    ] {
        let scratch = Scratch::new();
        scratch.copy("captured-lora", "step").write("step/captured-step.json", manifest.replace(own, other));
        scratch.run("replay step").fails(name);
    }
}
