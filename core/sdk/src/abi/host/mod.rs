//! The application's end: calls a plugin through its C description, whether linked in or loaded.

mod description;
mod handle;
mod history;
mod inputs;
mod plan;
mod session;

pub use description::{Description, OptionInfo, RuleInfo};
pub use handle::{ENTRY_SYMBOL, Entry, Handle};
pub use session::{Outcome, Session, Supplier};
