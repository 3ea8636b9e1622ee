use std::io;

use ckpt_audit_sdk::{Observation, Observed};

/// Why a file, or part of one, could not be read.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    /// `missing` is a lower bound in bytes, or 0 when unknown.
    #[error("{detail}")]
    Truncated { missing: u64, detail: String },
    #[error("{0}")]
    Malformed(String),
    /// Says what it is instead.
    #[error("it is {0}")]
    NotACheckpoint(String),
    /// A limit or a missing feature: the file itself may be sound.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Io(#[from] io::Error),
}

impl Fault {
    pub(crate) fn malformed(detail: impl Into<String>) -> Self {
        Self::Malformed(detail.into())
    }

    pub(crate) fn truncated(missing: u64, detail: impl Into<String>) -> Self {
        Self::Truncated { missing, detail: detail.into() }
    }

    /// Inside a file that is whole, what breaks off was not cut by a failed save or download.
    pub(crate) fn within_whole(self) -> Self {
        if let Self::Truncated { detail, .. } = self { Self::Malformed(detail) } else { self }
    }
}

impl From<Fault> for Observation {
    fn from(fault: Fault) -> Self {
        let mut seen = Observation::default();
        seen.detail = fault.to_string();
        match fault {
            Fault::Truncated { missing, .. } => (seen.kind, seen.amount) = (Observed::Truncated, missing),
            Fault::Malformed(_) => seen.kind = Observed::Malformed,
            Fault::NotACheckpoint(what) => (seen.kind, seen.subject) = (Observed::NotACheckpoint, what),
            Fault::Refused(_) | Fault::Io(_) => seen.kind = Observed::Unreadable,
        }
        seen
    }
}
