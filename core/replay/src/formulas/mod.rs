//! The formulas that a GPU has a kernel for. Each is written beside the operation that uses it.

use ckpt_audit_compute::Library;

use crate::{losses, ops, optimizers};

/// What a GPU has to load for replay.
pub fn library() -> Library {
    let programs = [ops::formulas(), losses::next_token::formulas(), optimizers::formulas()];
    Library { programs: programs.into_iter().flatten().collect(), ptx: include_str!("formulas.ptx") }
}
