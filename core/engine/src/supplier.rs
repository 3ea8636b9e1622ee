//! Answers plugins' requests for values.

use std::cell::RefCell;
use std::ops::ControlFlow;

use ckpt_audit_formats::{Checkpoint, ElementReader, StoredTensor};
use ckpt_audit_sdk::Row;
use ckpt_audit_sdk::abi::host::Supplier;

/// A plugin may read a few tensors in step, and a compressed one is only cheap to read on from where it stopped.
const READERS_KEPT: usize = 4;

pub(crate) type Rows<'a> = &'a dyn Fn(&mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String>;

pub(crate) struct FileSupplier<'a> {
    /// In the order of the tensor table.
    tensors: Vec<(&'a Checkpoint, &'a StoredTensor)>,
    readers: RefCell<Vec<(usize, ElementReader<'a>)>>,
    rows: Rows<'a>,
}

impl<'a> FileSupplier<'a> {
    pub fn new(files: impl IntoIterator<Item = &'a Checkpoint>, rows: Rows<'a>) -> Self {
        let tensors =
            files.into_iter().flat_map(|file| file.tensors.iter().map(move |tensor| (file, tensor))).collect();
        Self { tensors, readers: RefCell::default(), rows }
    }
}

impl Supplier for FileSupplier<'_> {
    fn stored(&self, index: usize, first: u64, out: &mut [u8]) -> Result<(), String> {
        let (file, tensor) = self.tensors[index];
        let explain = |fault| format!("{}: could not read {}: {fault}", file.path.display(), tensor.name);
        let mut readers = self.readers.borrow_mut();
        let mut reader = match readers.iter().position(|(kept, _)| *kept == index) {
            Some(place) => readers.remove(place).1,
            None => ElementReader::new(file, tensor).map_err(explain)?,
        };
        reader.read(first, out).map_err(explain)?;
        readers.insert(0, (index, reader));
        readers.truncate(READERS_KEPT);
        Ok(())
    }

    fn floats(&self, index: usize, first: u64, out: &mut [f32]) -> Result<(), String> {
        let (file, tensor) = self.tensors[index];
        if !tensor.is_numeric() {
            return Err(format!("{}: {} holds packed bits, which are no floats", file.path.display(), tensor.name));
        }
        let mut stored = vec![0; out.len() * tensor.dtype.size()];
        self.stored(index, first, &mut stored)?;
        ckpt_audit_scan::widen(tensor.dtype, &stored, out);
        Ok(())
    }

    fn rows(&self, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String> {
        (self.rows)(visit)
    }
}
