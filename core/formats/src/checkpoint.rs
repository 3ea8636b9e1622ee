use std::io;
use std::path::{Path, PathBuf};

use ckpt_audit_sdk::{Dtype, Observation, Role, Value};
use ckpt_audit_store::Version;

use crate::{Blob, Fault, OpenFile, Part, Shard};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Unknown,
    Safetensors,
    Torch,
    TorchLegacy,
    Pickle,
    Json,
    Npy,
    Npz,
    Gguf,
    Zero,
    Megatron,
    DTensors,
    Distributed,
    /// No file, but the folder of a save whose weights are not in it.
    Weightless,
}

impl Format {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::Safetensors => "safetensors",
            Self::Torch => "pytorch",
            Self::TorchLegacy => "pytorch-legacy",
            Self::Pickle => "pickle",
            Self::Json => "json",
            Self::Npy => "npy",
            Self::Npz => "npz",
            Self::Gguf => "gguf",
            Self::Megatron => "megatron",
            Self::DTensors => "pytorch-dtensor",
            Self::Zero => "deepspeed-zero",
            Self::Distributed => "pytorch-distributed",
            Self::Weightless => "save-without-weights",
        }
    }

    /// Whether tensors are listed in the order in which the program held them.
    pub fn keeps_order(self) -> bool {
        !matches!(self, Self::Safetensors | Self::Gguf | Self::Distributed)
    }
}

/// The structure of one file, or of a folder of rank files. Tensor indices in `metadata` and `observations` count
/// within it.
#[derive(Clone, Debug, Default)]
pub struct Checkpoint {
    pub path: PathBuf,
    pub format: Format,
    pub size: u64,
    pub metadata: Value,
    pub tensors: Vec<StoredTensor>,
    pub blobs: Vec<Blob>,
    pub observations: Vec<Observation>,
    /// What the file holds that is sound and was not read, each as a clause.
    pub unread: Vec<String>,
    /// The files that hold its tensors' parts. Their own tensors are those parts, and have no names.
    pub rank_files: Vec<Checkpoint>,
    /// For one of those: the rank that wrote it.
    pub rank: Option<u64>,
    version: Version,
}

impl Checkpoint {
    pub(crate) fn read_with(path: &Path, read: impl FnOnce(&OpenFile, &mut Self) -> Result<(), Fault>) -> Self {
        let mut checkpoint = Self { path: path.to_owned(), ..Self::default() };
        let outcome = OpenFile::open(path).map_err(Fault::from).and_then(|file| {
            (checkpoint.size, checkpoint.version) = (file.size, file.version().clone());
            let outcome = read(&file, &mut checkpoint);
            // What was read of a file as it changed, damage included, is true of neither version.
            match checkpoint.reopen() {
                Ok(_) => outcome,
                Err(changed) => {
                    checkpoint.forget_contents();
                    checkpoint.observations.clear();
                    Err(changed.into())
                }
            }
        });
        if let Err(fault) = outcome {
            checkpoint.observe(fault);
        }
        checkpoint
    }

    /// Stands for a file that is not read, because another program has yet to finish it.
    pub fn being_written(path: &Path) -> Self {
        let mut checkpoint = Self { path: path.to_owned(), ..Self::default() };
        checkpoint.observe(Fault::Refused("it is being written; wait for its writer to finish, then run again".into()));
        checkpoint
    }

    pub fn of_folder(folder: &Path, format: Format) -> Self {
        let path = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        Self { path: path.to_owned(), format, ..Self::default() }
    }

    /// Opens the file again, to read values.
    pub fn reopen(&self) -> io::Result<OpenFile> {
        let file = OpenFile::open(&self.path)?;
        if *file.version() != self.version {
            return Err(ckpt_audit_store::changed());
        }
        Ok(file)
    }

    pub fn observe(&mut self, observation: impl Into<Observation>) {
        self.observations.push(observation.into());
    }

    pub fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn is_damaged(&self) -> bool {
        self.observations.iter().any(|seen| seen.kind.is_failure()) || self.rank_files.iter().any(Self::is_damaged)
    }

    /// The tensor that a node of its metadata stands for.
    pub(crate) fn tensor_at(&self, node: &Value) -> Option<&StoredTensor> {
        if let Value::Tensor(index) = node { self.tensors.get(*index) } else { None }
    }

    pub(crate) fn forget_contents(&mut self) {
        (self.metadata, self.tensors, self.blobs) = Default::default();
    }
}

#[derive(Clone, Debug, Default)]
pub struct StoredTensor {
    pub name: String,
    pub dtype: Dtype,
    /// Its product fits in an `i64`.
    pub shape: Vec<u64>,
    /// `None` until the roles are assigned, unless the format itself says.
    pub role: Option<Role>,
    /// For optimizer state: its parameter's position in the optimizer.
    pub position: Option<u64>,
    /// Always within its blob. `None` when the file does not hold the values, or holds them in parts.
    pub view: Option<View>,
    /// Those of its parts that were found in the rank files.
    pub parts: Vec<Part>,
    /// For a DTensor's local tensor: its place in the whole.
    pub shard: Option<Box<Shard>>,
}

impl StoredTensor {
    pub fn numel(&self) -> u64 {
        numel(&self.shape).unwrap_or(u64::MAX)
    }

    /// Whether its bytes are numbers of its dtype, which packed 4-bit codes in a float tensor are not.
    pub fn is_numeric(&self) -> bool {
        !(self.dtype.is_float() && self.role == Some(Role::PackedBits))
    }
}

/// The number of elements, if PyTorch could count it.
pub(crate) fn numel(shape: &[u64]) -> Option<u64> {
    let bound = shape.iter().try_fold(1u64, |count, &size| count.checked_mul(size.max(1)))?;
    (bound <= i64::MAX as u64).then(|| shape.iter().product())
}

/// Where a tensor's elements lie in a blob. The offset and strides count elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub blob: usize,
    pub offset: u64,
    pub strides: Vec<u64>,
    pub big_endian: bool,
}

impl View {
    pub fn row_major(blob: usize, shape: &[u64]) -> Self {
        let mut strides = vec![1u64; shape.len()];
        for dim in (1..shape.len()).rev() {
            strides[dim - 1] = strides[dim].saturating_mul(shape[dim].max(1));
        }
        Self { blob, offset: 0, strides, big_endian: false }
    }

    /// In C's order, or in Fortran's.
    pub(crate) fn dense(blob: usize, shape: &[u64], fortran_order: bool) -> Self {
        if !fortran_order {
            return Self::row_major(blob, shape);
        }
        let mut view = Self::row_major(blob, &shape.iter().rev().copied().collect::<Vec<_>>());
        view.strides.reverse();
        view
    }

    /// How many elements lie from its first to its last, inclusive.
    pub fn span(&self, shape: &[u64]) -> Option<u64> {
        if shape.contains(&0) {
            return Some(0);
        }
        shape
            .iter()
            .zip(&self.strides)
            .try_fold(1u64, |span, (size, stride)| span.checked_add((size - 1).checked_mul(*stride)?))
    }

    /// Turns whole elements, as stored, into little-endian ones.
    pub fn to_little_endian(&self, dtype: Dtype, elements: &mut [u8]) {
        if self.big_endian {
            let word = if dtype.is_complex() { dtype.size() / 2 } else { dtype.size() };
            elements.chunks_exact_mut(word).for_each(<[u8]>::reverse);
        }
    }
}
