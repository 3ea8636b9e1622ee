//! Where plugins are loaded from.

use std::path::PathBuf;

use super::{HEADER, PROBE, compile};
use crate::harness::{Ran, Scratch, audit};

/// Where cargo put the first-party shared libraries, which this test depends on.
fn libraries() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().to_owned()
}

#[test]
fn loaded_plugins_give_the_same_report_as_built_in_ones() {
    let scratch = Scratch::new();
    for line in [
        "@half-adamw/checkpoint-3 @half-lora @formats",
        "@int8-ppo/adapter",
        "@tiny-llama --data @kto/train.jsonl --config @kto/train.sh",
    ] {
        let loaded =
            Ran::of(scratch.command(line).args(["--format=json", "--no-builtin", "--plugin-dir"]).arg(libraries()));
        assert_eq!((loaded.code, loaded.stdout), (1, audit(line).stdout), "{}", loaded.stderr);
    }
}

#[test]
fn a_loaded_plugin_replaces_its_built_in() {
    let plugins =
        Ran::of(Scratch::new().command("plugins --format json").env("AUDIT_PLUGIN_PATH", libraries())).list("plugins");
    assert!(plugins.len() == 6 && plugins.iter().all(|plugin| plugin["library"].is_string()));
}

#[test]
fn nothing_is_loaded_from_the_working_directory() {
    let scratch = Scratch::new();
    compile(&scratch, HEADER, PROBE, &[]);
    scratch.json("plugins").spares("probe");
    scratch.json("plugins --plugin-dir .").says("probe");
    Ran::of(scratch.command("plugins").env("AUDIT_PLUGIN_PATH", ".")).fails("relative path");
}

#[test]
fn a_read_failure_that_no_plugin_reports_fails_the_run() {
    let scratch = Scratch::new();
    compile(&scratch, HEADER, PROBE, &[]);
    scratch.write("empty.pth", "").run("empty.pth --no-builtin --plugin-dir .").fails("empty.pth: it is empty");
}

#[test]
fn the_c_example_finds_long_rows_and_its_change_cures_them() {
    let scratch = Scratch::new();
    let source = include_str!("../../../plugins/examples/long-rows/long_rows.c");
    let line = format!("@healthy.pth --no-builtin --plugin {}", compile(&scratch, HEADER, source, &["-Wpedantic"]));
    scratch.write("a.jsonl", "{\"input_ids\": [1, 2, 3]}\n{\"input_ids\": [1]}");
    let ran = scratch.json(&format!("{line} --data a.jsonl --set max_length=2"));
    ran.finds(&["warning long-rows/cut-off"]).says("1 of 2 rows");
    assert_eq!(ran.list("findings")[0]["change"]["max_length"], 3);
    scratch.json(&format!("{line} --data a.jsonl --set max_length=3")).finds(&[]);
    scratch.json(&format!("{line} --set max_length=2")).finds(&[]).says("no --data");
}

#[test]
fn a_loaded_plugin_gets_its_options_and_can_be_required() {
    let scratch = Scratch::new();
    let library = compile(&scratch, HEADER, PROBE, &[]);
    scratch.write("a.jsonl", "{\"input_ids\": [1]}").write("audit.toml", "[rules.\"probe/totals\"]\nlimit = 9");
    let line = format!("@tiny-llama --data a.jsonl --no-builtin --plugin {library}");
    let ran = scratch.json(&line);
    assert_eq!(ran.spares("said quietly").list("findings")[0]["evidence"]["limit"], 9.0);
    scratch.json(&format!("{line} --require probe/idle")).fails("said quietly");
}
