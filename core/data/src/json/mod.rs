//! JSON Lines and JSON arrays.

mod encoding;
mod integers;
mod parse;
mod split;

pub use encoding::is_json;
pub use parse::parse;
pub use split::{LFS_POINTER, Splitter, line_ends};
