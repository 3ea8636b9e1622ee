//! The C ABI and both of its Rust ends. Public only to the application, under the `host` feature.
//!
//! All of the project's plugin-related `unsafe` is here. It rests on the contract at the top of
//! `audit_plugin.h`: pointers are valid for their stated lengths until the call that passed them returns.

mod decode;
mod encode;
mod guest;
pub mod host;
mod panics;
pub mod raw;

pub(crate) use guest::Connection;
pub use guest::Descriptor;

use crate::{Data, File, Recipe, Tensor};

/// All that a plugin sees of a checkpoint without asking for values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tables {
    pub files: Vec<File>,
    pub tensors: Vec<Tensor>,
    pub recipe: Recipe,
    pub data: Option<Data>,
}
