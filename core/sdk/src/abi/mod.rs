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
mod tables;

pub(crate) use guest::Connection;
pub use guest::Descriptor;
pub use tables::Tables;
