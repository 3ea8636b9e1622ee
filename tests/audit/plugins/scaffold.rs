//! `audit plugins new`, and the crate that it writes.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::Path;
use std::process::Command;

use crate::harness::{Ran, Scratch};
use crate::support::tensor;

#[track_caller]
fn cargo(scratch: &Scratch, command: &str) -> Ran {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([command, "--offline", "--target-dir", "target"]).current_dir(scratch.path("my-checks"));
    let ran = Ran::of(&mut cargo);
    assert!(ran.code == 0 && !ran.stderr.contains("warning"), "{}{}", ran.stderr, ran.stdout);
    ran
}

#[test]
fn a_new_plugin_builds_passes_its_tests_and_loads() {
    let scratch = Scratch::new();
    // As in a user's own workspace, which knows nothing of the new crate.
    scratch.write("Cargo.toml", "[workspace]\n").run("plugins new my-checks").says("cargo test");
    cargo(&scratch, "test").says("3 passed");
    cargo(&scratch, "build");
    let line = format!("a.safetensors --plugin my-checks/target/debug/{DLL_PREFIX}audit_plugin_my_checks{DLL_SUFFIX}");
    scratch.safetensors("a.safetensors", &[("fc.bias", tensor(&[2], &[0.0, 2e3]))]);
    scratch.json(&line).finds(&["warning my-checks/large-bias"]).says("fc.bias");

    let source = std::fs::read_to_string(scratch.path("my-checks/src/lib.rs")).unwrap();
    assert!(source.lines().count() < 30);
    let faults = r#"match run.recipe().value("batch_size").as_i64() {
        Some(2) => panic!("on purpose"),
        Some(3) => _ = std::thread::spawn(|| panic!("unheard")).join(),
        _ => return Err("given up".into()),
    }
    let limit"#;
    cargo(scratch.write("my-checks/src/lib.rs", source.replace("let limit", faults)), "build");
    for (batch_size, words) in
        [(2, "it panicked: on purpose (src/lib.rs:"), (3, "threads panicked: unheard"), (4, "given up")]
    {
        let ran = scratch.json(&format!("{line} --set batch_size={batch_size}"));
        ["the plugin my-checks failed", words].iter().for_each(|words| ran.fails(words));
    }
}

#[test]
fn the_copy_of_the_sdk_is_whole() {
    let scratch = Scratch::new();
    assert_eq!(scratch.json("plugins new a").report()["folder"], "a");
    let sdk = Path::new(env!("CARGO_MANIFEST_DIR")).join("core/sdk");
    let mut pending = vec![sdk.join("src"), sdk.join("include")];
    while let Some(path) = pending.pop() {
        match path.read_dir() {
            Ok(entries) => pending.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => {
                let copy = scratch.path("a/sdk").join(path.strip_prefix(&sdk).unwrap());
                assert!(std::fs::read(copy).ok() == std::fs::read(&path).ok(), "{} is not copied", path.display());
            }
        }
    }
}

#[test]
fn a_bad_name_writes_nothing() {
    let scratch = Scratch::new();
    for name in ["../up", "a/b", "Big", "a--b", "a_", ".", "é", &"a".repeat(65)] {
        scratch.run(&format!("plugins new {name}")).fails("cannot be a plugin's name");
    }
    scratch.run("plugins new nan-scan").fails("would replace the built-in");
    scratch.run("plugins new recipe").fails("reserved");
    assert_eq!(scratch.path(".").read_dir().unwrap().count(), 0);
}

#[test]
fn nothing_is_overwritten() {
    let scratch = Scratch::new();
    scratch.write("mine/Cargo.toml", "precious").run("plugins new mine").fails("mine exists already");
    assert_eq!(std::fs::read_to_string(scratch.path("mine/Cargo.toml")).unwrap(), "precious");
}

#[test]
fn a_new_plugin_in_c_passes_its_test_and_loads() {
    let scratch = Scratch::new();
    scratch.run("plugins new my-checks --lang c").says("make test");
    let made = Ran::of(Command::new("make").arg("test").current_dir(scratch.path("my-checks")));
    assert_eq!(made.says("3 passed").stderr, "");
    scratch.safetensors("a.safetensors", &[("fc.bias", tensor(&[2], &[0.0, 2e3]))]);
    scratch.json("a.safetensors --plugin-dir my-checks").finds(&["warning my-checks/large-bias"]).says("fc.bias");
}

#[test]
fn a_plugin_in_python_names_the_python_that_it_lacks() {
    let scratch = Scratch::new();
    scratch.run("plugins new my-checks --lang python").says("audit_plugin_my_checks.py");
    scratch.run("@healthy.pth --plugin-dir my-checks").fails("cannot run python3");
}
