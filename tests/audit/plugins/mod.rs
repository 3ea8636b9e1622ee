//! The plugin kit: the ABI, the SDK, loading, and what becomes of a plugin's faults.

mod abi;
mod faults;
mod loading;
mod scaffold;
mod sdk;

use std::env::consts::DLL_SUFFIX;
use std::process::Command;

use crate::harness::{Ran, Scratch};

const HEADER: &str = include_str!("../../../core/sdk/include/audit_plugin.h");
const PROBE: &str = include_str!("../../abi/probe.c");

/// Builds a C plugin against the given header, and returns the library's name in the scratch folder.
fn compile(scratch: &Scratch, header: &str, source: &str, flags: &[&str]) -> String {
    let library = format!("libaudit_plugin_probe{DLL_SUFFIX}");
    scratch.write("audit_plugin.h", header).write("a.c", source);
    let mut cc = Command::new("cc");
    cc.args(["-std=c11", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]).args(flags);
    let compiled = Ran::of(cc.arg(scratch.path("a.c")).arg("-o").arg(scratch.path(&library)));
    assert_eq!(compiled.code, 0, "{}", compiled.stderr);
    library
}
