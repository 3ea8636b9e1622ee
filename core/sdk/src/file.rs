use crate::{Origin, Value};

/// One row of the file table.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct File {
    /// Its place in [`Run::files`](crate::Run::files).
    pub index: usize,
    /// The path, starting as the user gave it.
    pub path: String,
    /// What its content is: `safetensors`, `pytorch`, `pytorch-legacy`, `pickle`, `npy`, `npz`,
    /// `deepspeed-zero`, `pytorch-distributed`, `pytorch-dtensor`, `megatron`, `gguf`, `json`, `unknown` and so on.
    pub format: String,
    /// Its size in bytes.
    pub size: u64,
    /// Which model it belongs to.
    pub origin: Origin,
    /// Whether it holds checksums of its contents, which were verified.
    pub has_checksums: bool,
    /// The unpickled object, the JSON document, or a safetensors file's `__metadata__`.
    pub metadata: Value,
    /// What its reader noticed.
    pub observations: Vec<Observation>,
}

impl File {
    /// The path without its folders.
    pub fn name(&self) -> &str {
        self.path.rsplit(std::path::is_separator).next().unwrap_or_default()
    }

    /// Whether some of it could not be read.
    pub fn is_damaged(&self) -> bool {
        self.observations.iter().any(|observation| observation.kind.is_failure())
    }
}

coded_enum! {
    /// A kind of thing that a reader notices.
    Observed {
        /// A kind that this SDK does not know.
        Unknown = 0 "unknown",
        /// The file is empty or ends early. `amount` is the least number of bytes missing, or 0 if unknown.
        Truncated = 1 "truncated",
        /// The file contradicts itself or its format.
        Malformed = 2 "malformed",
        /// The content is something else; `subject` says what.
        NotACheckpoint = 3 "not-a-checkpoint",
        /// The CRC of the zip entry `subject` fails; `tensors` are stored in it.
        BadChecksum = 4 "bad-checksum",
        /// The file `subject` belongs to this checkpoint and is absent. `amount` counts its tensors, or is 0.
        MissingShard = 5 "missing-shard",
        /// The pickle imports `subject`, as `module.name`, and calls it `amount` times; `detail` shows one call.
        PickleGlobal = 6 "pickle-global",
        /// The file may be sound, but is past a limit, needs a missing feature or met an I/O error.
        Unreadable = 7 "unreadable",
        /// Ranks' copies of `subject` must be equal, and differ in `amount` values. `tensors` are the whole and the copy.
        ReplicasDiffer = 8 "replicas-differ",
    }
}

impl Observed {
    /// Whether it means that something could not be read. The run exits 2 unless a finding
    /// [reports](crate::Finding::reports) each such observation.
    pub fn is_failure(self) -> bool {
        !matches!(self, Self::PickleGlobal | Self::ReplicasDiffer | Self::Unknown)
    }
}

/// Something that a reader noticed. Readers only observe; plugins judge.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Observation {
    /// Unique within the run.
    pub id: usize,
    /// What was noticed. It gives `subject` and `amount` their meaning.
    pub kind: Observed,
    /// What it concerns.
    pub subject: String,
    /// The reader's own words.
    pub detail: String,
    /// A count of bytes, tensors or calls.
    pub amount: u64,
    /// The tensors affected, as places in the tensor table.
    pub tensors: Vec<usize>,
}

impl Observation {
    /// The `subject` of [`Observed::NotACheckpoint`] for what a clone without Git LFS leaves.
    pub const LFS_POINTER: &str = "a Git LFS pointer";
    /// The same for a web page that was downloaded in place of the file.
    pub const HTML_PAGE: &str = "an HTML page";
}
