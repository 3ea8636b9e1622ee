//! Chunks on the device, and the example that runs a kernel of its own on them.

use std::process::Command;

use ckpt_audit_sdk::Dtype;
use serde_json::json;

use super::ROOT;
use crate::harness::{Ran, Scratch};
use crate::support::{Py, dict, tensor, weight};

const EXAMPLE: &str = "plugins/examples/gpu-outliers/outliers.c";

/// The flag that loads it.
fn build(scratch: &Scratch, source: &str) -> &'static str {
    let mut cc = Command::new("cc");
    cc.args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I", "core/sdk/include", source, "-ldl"]);
    // Gives the plugin's process a setting of the driver's that the scan's does not have.
    let hook = "#define _DEFAULT_SOURCE\n#include <stdlib.h>\n\
                __attribute__((constructor)) void own(void) { char *it = getenv(\"STAND_IN_OWN\"); if (it) putenv(it); }";
    cc.arg(scratch.write("hook.c", hook).path("hook.c"));
    let built = Ran::of(cc.arg("-o").arg(scratch.path("plugin.so")).current_dir(ROOT));
    assert_eq!(built.code, 0, "{}", built.stderr);
    "--plugin ./plugin.so"
}

/// Each 5,000 values hold two outliers. The first tensor takes four chunks.
fn write_outliers(scratch: &Scratch) -> &Scratch {
    let mut pattern = vec![0.01; 5000];
    (pattern[7], pattern[4999]) = (9.0, -9.0);
    let (large, small) = (tensor(&[700, 5000], &pattern), tensor(&[3, 5000], &pattern).to(Dtype::BF16));
    scratch.safetensors("a.safetensors", &[("a.weight", large), ("b.weight", weight(&[64])), ("c.weight", small)])
}

#[test]
fn the_example_counts_outliers_with_its_own_kernel() {
    let scratch = Scratch::new();
    let line = format!("a.safetensors --no-builtin {}", build(write_outliers(&scratch), EXAMPLE));
    let findings = scratch.on_gpu(&line).finds(&[]).list("findings");
    let counts: Vec<_> = findings.iter().map(|it| json!([it["tensors"][0], it["evidence"]["outliers"]])).collect();
    assert_eq!(counts, [json!(["a.weight", 1400]), json!(["c.weight", 6])]);

    scratch.json(&line).finds(&[]).says("it runs only with --device cuda");
}

#[test]
fn a_fault_in_a_plugin_s_kernel_or_no_memory_for_its_chunks_fails_the_run() {
    let scratch = Scratch::new();
    let line = format!("a.safetensors --device cuda {}", build(write_outliers(&scratch), EXAMPLE));
    scratch.with_driver(&line, &[]).finds(&[]);
    scratch.with_driver(&line, &[("OWN", "STAND_IN_FAIL=cuLaunchKernel 2 700")]).fails("CUDA_ERROR_ILLEGAL_ADDRESS");
    scratch.with_driver(&line, &[("OWN", "STAND_IN_MEMORY=5000000")]).fails("it is out of memory");
}

#[test]
fn chunks_on_the_device_hold_what_those_on_the_host_do() {
    let scratch = Scratch::new();
    let tensors = [
        ("long", weight(&[2_200_001]).to(Dtype::F16).into()),
        ("transposed", Py::View(weight(&[600]), 0, vec![20, 30], vec![1, 20])),
        ("empty", weight(&[0]).into()),
        ("byte", tensor(&[], &[7.0]).to(Dtype::U8).into()),
    ];
    let line = format!("a.pth --no-builtin {}", build(scratch.pth("a.pth", &dict(tensors)), "tests/gpu/chunks.c"));
    scratch.on_gpu(&line).finds(&[]).says("9 chunks agree");
    scratch.with_driver(&line, &[]).fails("--device cuda");
}
