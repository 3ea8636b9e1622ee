//! End-to-end tests: the `audit` binary on the samples in `checkpoints/` and on files written here.

#[path = "../support/mod.rs"]
mod support;

mod captured;
mod command_line;
#[cfg(target_os = "linux")]
mod cuda;
mod damage;
mod diff;
mod exports;
mod folders;
mod formats;
mod frameworks;
mod gate;
mod gguf;
mod harness;
mod history;
mod leaks;
mod limits;
mod logs;
mod manual;
mod models;
mod named_inputs;
mod parts;
mod plugins;
mod reading;
mod recipes;
mod refusals;
mod replay;
mod replay_quantized;
mod reports;
mod resume;
mod rules_dtype;
mod rules_files;
mod rules_lora;
mod rules_rows;
mod rules_state;
mod run;
mod scripts;
mod slices;
mod stacks;
mod uie;
mod unread;
mod web;
