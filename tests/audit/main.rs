//! End-to-end tests: the `audit` binary on the samples in `checkpoints/` and on files written here.

#[path = "../support/mod.rs"]
mod support;

mod command_line;
mod damage;
mod folders;
mod harness;
mod limits;
mod plugins;
mod reading;
mod recipes;
mod replay;
mod rules_dtype;
mod rules_files;
mod rules_lora;
mod rules_state;
