//! The `integrity` plugin: is this the whole checkpoint, as it was written, and safe to load?

#![forbid(unsafe_code)]

mod checksum;
mod config_mismatch;
mod incomplete_save;
mod malformed;
mod missing_shard;
mod no_tensors;
mod not_a_checkpoint;
mod placeholder_tensor;
mod quantization;
mod replicas_differ;
mod tied_weights;
mod truncated;
mod unsafe_pickle;
mod zero_runs;
mod zeroed;

use ckpt_audit_sdk::{Plugin, Report, Result, Rule, Run};

pub struct Integrity;

impl Plugin for Integrity {
    const NAME: &str = "integrity";
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    const SUMMARY: &str = "Checks that files are whole, consistent and safe to load";
    const RULES: &[Rule] = &[
        truncated::RULE,
        malformed::RULE,
        not_a_checkpoint::RULE,
        checksum::RULE,
        zeroed::RULE,
        missing_shard::RULE,
        replicas_differ::RULE,
        incomplete_save::RULE,
        no_tensors::RULE,
        unsafe_pickle::RULE,
        placeholder_tensor::RULE,
        config_mismatch::RULE,
        tied_weights::RULE,
    ];

    fn check(run: &Run, report: &mut Report) -> Result<()> {
        [
            truncated::check,
            malformed::check,
            not_a_checkpoint::check,
            checksum::check,
            zeroed::check,
            missing_shard::check,
            replicas_differ::check,
            incomplete_save::check,
            no_tensors::check,
            unsafe_pickle::check,
            placeholder_tensor::check,
            config_mismatch::check,
            tied_weights::check,
        ]
        .iter()
        .try_for_each(|check| check(run, report))
    }
}
