//! What becomes of the keys of a config that are no settings.

use crate::Given;

impl Given {
    /// Settings that were found but could not be used, each with its place and the reason.
    pub fn unread(&self) -> &[String] {
        &self.layer.unread
    }
}
