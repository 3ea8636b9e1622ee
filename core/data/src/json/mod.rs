//! JSON Lines and JSON arrays.

mod integers;
mod parse;
mod split;

pub use parse::parse;
pub use split::{LFS_POINTER, Splitter, is_json, line_ends};
