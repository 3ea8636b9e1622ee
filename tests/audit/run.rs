//! `audit run` and the PyTorch engine, as far as they go with no Python, and the trials that a live step has kept.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::{Ran, Scratch, audit};

fn watching(scratch: &Scratch, options: &str, script: &str) -> Command {
    let mut command = scratch.command(&format!("run {options} -- /bin/sh -c"));
    command.arg(script).env("PATH", "/usr/bin:/bin").env("TMPDIR", scratch.path(""));
    command
}

#[test]
fn a_command_that_trains_nothing_is_no_pass() {
    let scratch = Scratch::new();
    let ran = Ran::of(&mut watching(&scratch, "--format json", "echo own output"));
    ran.fails("no Python was watched");
    assert!(ran.stderr.starts_with("own output\n") && ran.report()["run"]["updates"] == 0);
    Ran::of(&mut watching(&scratch, "", "exit 7")).fails("failed with code 7");
    Ran::of(&mut watching(&scratch, "", "kill -9 $$")).fails("signal 9");
    scratch.run("run -- no-such-trainer").fails("cannot run no-such-trainer");
    assert_eq!(scratch.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn bad_options_are_refused_before_the_command_starts() {
    let scratch = Scratch::new();
    scratch.write("mine/notes.txt", "mine").write("bad.toml", "fail_on = 3");
    for (options, cause) in [("--keep mine", "new folder"), ("--policy bad.toml", "bad.toml"), ("--data none", "none")]
    {
        Ran::of(&mut watching(&scratch, options, "touch started")).fails(cause);
    }
    assert!(!scratch.path("started").exists());
}

#[test]
fn a_signal_reaches_what_a_script_has_started() {
    let scratch = Scratch::new();
    let script =
        r#"trap : TERM; sh -c 'trap "touch heard; exit" TERM; echo ready; for i in $(seq 300); do sleep 0.1; done'"#;
    let mut child = watching(&scratch, "", script).stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(child.stderr.take().unwrap()).lines();
    assert_eq!(said.next().unwrap().unwrap(), "ready");
    Command::new("/bin/sh").arg("-c").arg(format!("kill -TERM {}", child.id())).status().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(2));
    assert!(scratch.path("heard").exists());
}

#[test]
fn with_no_pytorch_the_refusal_says_what_to_install() {
    let scratch = Scratch::new();
    scratch.copy("tiny-llama", "model").edit_json("model/config.json", "model_type", "mamba");
    let replay = |options: &str| scratch.run(&format!("replay model --data @train.jsonl {options}"));
    for wanted in ["does not implement the architecture mamba", "pip install torch transformers", "audit run"] {
        replay("").fails(wanted);
    }
    replay("--engine native").fails("--engine torch may run it");
    replay("--engine torch --python /bin/false").fails("/bin/false ended early");
    scratch.run("model --device npu").fails("PyTorch engine");
    audit("replay @captured-root --engine torch").fails("leave out --engine");
}

fn changes(ran: &Ran) -> Vec<(Value, Value)> {
    ran.list("fixes").iter().map(|fix| (fix["change"].clone(), fix["verdict"].clone())).collect()
}

#[test]
fn the_verdict_on_a_kept_trial_comes_from_its_figures() {
    let ran = audit("replay @captured-root");
    assert_eq!((ran.code, changes(&ran)), (1, vec![(json!({"drop_rows": [2]}), json!("confirmed"))]));
    let fault = &ran.report()["baseline"]["first_non_finite"];
    assert_eq!((&fault["op"], &fault["rows"]), (&json!("SqrtBackward0"), &json!([2])));
    assert_eq!(audit("replay @captured-root --fix drop_rows=2").code, 0);
    audit("replay @captured-root --fix drop_rows=1").says("try it with ckpt_audit.replay");

    let scratch = Scratch::new();
    let manifest = scratch.copy("captured-root", "step").path("step/captured-step.json");
    let mut trials = serde_json::from_slice::<Value>(&std::fs::read(manifest).unwrap()).unwrap()["trials"].take();
    trials[1]["reference"]["sums"]["others"] = json!([9.0, 1.0, 3.0]);
    scratch.edit_json("step/captured-step.json", "trials", trials).json("replay step").says("3x too large");
}

#[test]
fn a_report_that_is_passed_on_keeps_the_line_at_fault() {
    for format in ["sarif", "html", "junit"] {
        Scratch::new().run(&format!("@captured-root --format {format}")).says("checkpoints/captured.py:60");
    }
}

#[test]
fn native_replay_drops_the_rows_that_it_is_told_to() {
    let ran = audit("replay @tiny-llama --data @train.jsonl --set batch_size=2 --set drop_rows=1,3");
    assert_eq!((&ran.report()["baseline"]["rows"], &ran.report()["engine"]), (&json!([2, 4]), &json!("native")));
}
