//! Answers requests for values, from plugins and from replay.

use std::cell::RefCell;
use std::hash::Hash;
use std::ops::ControlFlow;

use ckpt_audit_formats::{Checkpoint, ElementReader, StoredTensor, widen};
use ckpt_audit_replay::Source;
use ckpt_audit_sdk::Row;
use ckpt_audit_sdk::abi::host::Supplier;

/// A plugin may read a few tensors in step, and a compressed one is only cheap to read on from where it stopped.
const READERS_KEPT: usize = 4;

pub(crate) type Rows<'a> = &'a dyn Fn(&mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String>;

/// Where each tensor of the tensor table is stored.
pub(crate) struct StoredTensors<'a>(Vec<(&'a Checkpoint, &'a StoredTensor)>);

impl<'a> StoredTensors<'a> {
    pub fn new(files: impl IntoIterator<Item = &'a Checkpoint>) -> Self {
        Self(files.into_iter().flat_map(|file| file.tensors.iter().map(move |tensor| (file, tensor))).collect())
    }

    /// Fills `out` with elements from `first` on. Gives back the reader, which may be `kept` for the next read.
    pub fn read(
        &self,
        index: usize,
        first: u64,
        out: &mut [u8],
        kept: Option<ElementReader<'a>>,
    ) -> Result<ElementReader<'a>, String> {
        let (file, tensor) = self.0[index];
        read(file, tensor, first, out, kept)
    }

    pub fn get(&self, index: usize) -> (&'a Checkpoint, &'a StoredTensor) {
        self.0[index]
    }

    /// The same for tensors that are one under several names, as tied weights are.
    pub fn identity(&self, index: usize) -> impl Eq + Hash + Send + use<'a> {
        let (file, tensor) = self.0[index];
        (&file.path, tensor.view.as_ref().ok_or(index), &tensor.shape, tensor.dtype, tensor.is_numeric())
    }

    /// Fills `out` with the values of the elements that `read` gives.
    fn widened(
        &self,
        index: usize,
        out: &mut [f32],
        read: impl FnOnce(&mut [u8]) -> Result<(), String>,
    ) -> Result<(), String> {
        let dtype = self.0[index].1.dtype;
        let mut stored = vec![0; out.len() * dtype.size()];
        read(&mut stored).map(|()| widen(dtype, &stored, out))
    }
}

/// [`StoredTensors::read`] for any view into a file.
pub(crate) fn read<'a>(
    file: &'a Checkpoint,
    tensor: &'a StoredTensor,
    first: u64,
    out: &mut [u8],
    kept: Option<ElementReader<'a>>,
) -> Result<ElementReader<'a>, String> {
    let reader = kept.map_or_else(|| ElementReader::new(file, tensor), Ok);
    let read = reader.and_then(|mut reader| reader.read(first, out).map(|()| reader));
    read.map_err(|fault| format!("{}: could not read {}: {fault}", file.path.display(), tensor.name))
}

impl Source for StoredTensors<'_> {
    fn floats(&self, id: usize, first: u64, out: &mut [f32]) -> Result<(), String> {
        self.widened(id, out, |bytes| self.halves(id, first, bytes))
    }

    fn halves(&self, id: usize, first: u64, out: &mut [u8]) -> Result<(), String> {
        self.read(id, first, out, None).map(drop)
    }
}

pub(crate) struct FileSupplier<'a> {
    tensors: StoredTensors<'a>,
    readers: RefCell<Vec<(usize, ElementReader<'a>)>>,
    rows: Rows<'a>,
}

impl<'a> FileSupplier<'a> {
    pub fn new(files: impl IntoIterator<Item = &'a Checkpoint>, rows: Rows<'a>) -> Self {
        Self { tensors: StoredTensors::new(files), readers: RefCell::default(), rows }
    }
}

impl Supplier for FileSupplier<'_> {
    fn stored(&self, index: usize, first: u64, out: &mut [u8]) -> Result<(), String> {
        let mut readers = self.readers.borrow_mut();
        let kept = readers.iter().position(|(kept, _)| *kept == index).map(|place| readers.remove(place).1);
        let reader = self.tensors.read(index, first, out, kept)?;
        readers.insert(0, (index, reader));
        readers.truncate(READERS_KEPT);
        Ok(())
    }

    fn floats(&self, index: usize, first: u64, out: &mut [f32]) -> Result<(), String> {
        let (file, tensor) = self.tensors.0[index];
        if !tensor.is_numeric() {
            return Err(format!("{}: {} holds packed bits, which are no floats", file.path.display(), tensor.name));
        }
        self.tensors.widened(index, out, |bytes| self.stored(index, first, bytes))
    }

    fn rows(&self, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String> {
        (self.rows)(visit)
    }
}
