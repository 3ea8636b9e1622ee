//! `audit replay`. Its arithmetic is tested against PyTorch in `core/replay`.

use serde_json::{Value, json};

use crate::harness::{Ran, Scratch, audit, sample};

const HALF_ADAMW: &str = "@tiny-llama --config @half-adamw/train.sh --data @train.jsonl";

fn run(arguments: &str) -> Ran {
    Scratch::new().run(&format!("replay {arguments}"))
}

#[track_caller]
fn report(arguments: &str, code: i32) -> Value {
    let ran = audit(&format!("replay {arguments}"));
    assert_eq!(ran.code, code, "{}{}", ran.stdout, ran.stderr);
    ran.report()
}

fn verdicts(report: &Value) -> Vec<&str> {
    report["fixes"].as_array().unwrap().iter().map(|fix| fix["verdict"].as_str().unwrap()).collect()
}

#[test]
fn a_nan_is_reproduced_explained_and_cured() {
    let report = report(HALF_ADAMW, 1);
    assert_eq!(report["findings"][0]["rule"], "dtype-mismatch/fp16-adam");
    let baseline = &report["baseline"];
    assert!(baseline["steps"][0]["loss"].is_f64() && baseline["loss_after"] == "nan");
    assert_eq!(baseline["first_non_finite"]["phase"], "optimizer");
    assert_eq!(verdicts(&report), ["drifts", "drifts", "confirmed"]);
    assert_eq!(report["fixes"][2]["change"], json!({"dtype": "float32", "autocast": "bfloat16"}));

    let text = run(HALF_ADAMW).stdout;
    for words in ["divide by zero", "too large", "Confirmed for 1 step on 4 of 8 rows", "train.sh:4 set --torch_dtype"]
    {
        assert!(text.contains(words), "no {words:?} in:\n{text}");
    }
}

#[test]
fn the_exit_code_follows_the_verdict_on_a_fix() {
    for (fix, code, verdict) in [("dtype=float32", 0, "confirmed"), ("eps=1e-6", 1, "drifts"), ("lr=1e-7", 1, "fails")]
    {
        assert_eq!(verdicts(&report(&format!("{HALF_ADAMW} --fix {fix}"), code)), [verdict]);
    }
}

#[test]
fn a_finite_run_says_how_far_it_went() {
    let output = run("@tiny-llama --data @train.jsonl --steps 3");
    assert_eq!(output.code, 0);
    assert!(output.stdout.contains("stayed finite for 3 steps on 3 of 8 rows, on CPU"), "{}", output.stdout);
}

#[test]
fn rows_are_chosen_by_number_or_by_length() {
    let rows = |choice| report(&format!("@tiny-llama --data @train.jsonl {choice}"), 0)["baseline"]["rows"].clone();
    assert_eq!(rows("--rows 2,6-7 --steps 3"), json!([2, 6, 7]));

    let file = std::fs::read_to_string(sample("train.jsonl")).unwrap();
    let length = |line| serde_json::from_str::<Value>(line).unwrap()["input_ids"].as_array().unwrap().len();
    let lengths: Vec<_> = file.lines().map(length).collect();
    let chosen = rows("--rows longest")[0].as_u64().unwrap() as usize;
    assert_eq!(Some(&lengths[chosen - 1]), lengths.iter().max());
}

#[test]
fn trainer_folders_resume_from_their_saved_moments() {
    for (folder, base, tensors) in [("healthy-run", "", 21), ("lora-run", " --base @tiny-llama", 8)] {
        let baseline = &report(&format!("@{folder} --data @train.jsonl{base}"), 0)["baseline"];
        let resumed = format!("{tensors} of {tensors} tensors resume from optimizer state saved at step 3");
        assert_eq!((&baseline["notes"][0], &baseline["settings"]["lr"]), (&json!(resumed), &json!(1e-3)));
    }
}

#[test]
fn raw_text_is_tokenized_and_a_one_class_batch_is_found() {
    let report = report("@tiny-llama --data @kto/train.jsonl --set loss=kto-pair --set batch_size=2", 1);
    assert_eq!(report["baseline"]["first_non_finite"]["site"], "loss");
    assert_eq!(verdicts(&report).last(), Some(&"confirmed"));
}

#[test]
fn a_label_means_kto_only_beside_a_prompt() {
    for (columns, loss) in [(r#""text": "The cup""#, "causal-lm"), (r#""prompt": "The", "completion": " cup""#, "kto")]
    {
        let scratch = Scratch::new();
        let ran =
            scratch.write("a.jsonl", format!(r#"{{{columns}, "label": 1}}"#)).json("replay @tiny-llama --data a.jsonl");
        assert_eq!(ran.report()["baseline"]["settings"]["loss"], loss);
    }
}

#[test]
fn what_cannot_be_replayed_is_refused_with_its_file_and_a_way_forward() {
    for (arguments, words) in [
        ("@tiny-llama", "add --data"),
        ("@lora-run --data @train.jsonl", "add --base"),
        ("@healthy.pth --data @train.jsonl", "healthy.pth: no config.json"),
        ("@int8-ppo --data @train.jsonl", "several checkpoints"),
        ("@int8-ppo/adapter --base @int8-ppo/base --data @train.jsonl", "int8-ppo/adapter: it holds no LoRA tensors"),
        ("@tiny-llama --data @train.jsonl --rows 7-9", "train.jsonl: there is no row 9"),
        ("@tiny-llama --data @train.jsonl --rows 1,9 --set packing=wrapped --set max_length=16", "there is no row 9"),
        ("@tiny-llama --data @train.jsonl --rows 0", "line numbers from 1"),
        ("@tiny-llama --data @train.jsonl --set loss=dpo", "train.jsonl: row 1 does not fit the loss"),
        ("@tiny-llama --data @train.jsonl --fix optimizer=lamb", "optimizer=lamb"),
    ] {
        run(arguments).fails(words);
    }
}

#[test]
fn a_damaged_or_unknown_model_is_refused_and_still_checked() {
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "other").edit_json("other/config.json", "model_type", "mamba");
    scratch
        .run("replay other --data @train.jsonl")
        .fails("other/config.json: replay does not implement the architecture mamba");

    let weights = std::fs::read(sample("tiny-llama/model.safetensors")).unwrap();
    scratch.copy("tiny-llama", "cut").write("cut/model.safetensors", &weights[..weights.len() - 100]);
    scratch.run("replay cut --data @train.jsonl").says("integrity/truncated").fails("no step can be run");
}

#[test]
fn a_fix_to_what_is_supervised_reads_the_rows_again() {
    let scratch = Scratch::new();
    scratch.write("rows.jsonl", r#"{"prompt": "What colour is the cup in the garden?", "completion": " Blue."}"#);
    let ran = scratch.json("replay @tiny-llama --data rows.jsonl --set max_length=4 --fix supervise=all");
    assert_eq!(ran.report()["baseline"]["steps"][0]["loss"], "nan");
    assert_eq!(verdicts(&ran.report()), ["confirmed"]);
}

#[test]
fn a_float16_lora_in_a_larger_model_is_replayed_without_the_modules_around_it() {
    let report =
        report("@half-lora/start.pth --base @int8-ppo/base --config @half-lora/config.py --data @train.jsonl", 1);
    let (fault, note) = (&report["baseline"]["first_non_finite"], &report["baseline"]["notes"][0]);
    assert!(fault["phase"] == "optimizer" && fault["site"].as_str().unwrap().contains("lora_A"), "{fault}");
    assert!(note.as_str().unwrap().contains("llama_proj.weight"), "{note}");
    assert_eq!(verdicts(&report).last(), Some(&"confirmed"));
}

#[test]
fn a_run_that_diverges_fails_and_is_told_the_highest_rate_that_held() {
    let ran = run("@tiny-llama --data @train.jsonl --set lr=5 --steps 2");
    assert_eq!(ran.code, 1);
    ran.says("The run diverges: on the first step's rows, the loss goes from").says("The highest that held is");
    let ran = run("@tiny-llama --data @train.jsonl --fix lr=1000");
    assert_eq!(ran.says("diverges").spares("Confirmed").code, 1);
}

#[test]
fn a_warm_up_that_training_has_is_followed_before_a_run_is_said_to_diverge() {
    let scratch = Scratch::new();
    scratch.write("a.sh", "python train.py --learning_rate 5 --per_device_train_batch_size 2 --warmup_steps 100");
    let baseline = &scratch.json("replay @tiny-llama --data @train.jsonl --config a.sh").report()["baseline"];
    assert_eq!((baseline["steps"].as_array().unwrap().len(), baseline["steps"][10]["lr"].as_f64()), (11, Some(5.0)));
}

#[test]
fn all_rows_are_ranked_and_nothing_is_updated() {
    let report = Scratch::new().json("replay @tiny-llama --data @train.jsonl --rows all").report();
    let rows = report["each_row"].as_array().unwrap();
    assert_eq!(Some(rows.len() as u64), report["total_rows"].as_u64());
    let alone = Scratch::new().json("replay @tiny-llama --data @train.jsonl --rows 8").report();
    assert_eq!(rows[7]["loss"], alone["baseline"]["steps"][0]["loss"]);

    let highest = rows.iter().max_by(|a, b| a["loss"].as_f64().partial_cmp(&b["loss"].as_f64()).unwrap()).unwrap();
    let ran = run("@tiny-llama --data @train.jsonl --rows all");
    let leading = ran.stdout.lines().skip_while(|line| !line.starts_with("highest loss")).nth(1).unwrap();
    assert!(leading.starts_with(&format!("row {} ", highest["row"])), "{leading}");
    run("@tiny-llama --data @train.jsonl --rows all --steps 2").fails("--rows all takes no step");
}

#[test]
fn text_rows_reach_an_encoder_as_its_tokenizer_makes_them() {
    let ids = |config: (&str, serde_json::Value), row: &str| {
        let scratch = Scratch::new();
        scratch.copy("tiny-llama", "model").edit_json("model/config.json", config.0, config.1).write("rows.jsonl", row);
        let report = scratch.json("inspect model --data rows.jsonl --row 1").report();
        report["sequences"][0]["tokens"].as_array().unwrap().len()
    };
    let (causal, row) = (("is_encoder_decoder", false.into()), r#"{"text": "the door is red", "label": 1}"#);
    let classifier = ("architectures", serde_json::json!(["LlamaForSequenceClassification"]));
    assert_eq!(ids(classifier, row) + 1, ids(causal, row));
    let (row, prompt) = (r#"{"prompt": "the door is red", "completion": " red"}"#, r#"{"text": "the door is red"}"#);
    assert_eq!(ids(("is_encoder_decoder", true.into()), row) + 1, ids(("is_encoder_decoder", false.into()), prompt));
}
