use crate::{Fault, limits};

/// The memory that interpreting one file has cost, over all of its pickles.
#[derive(Debug)]
pub(crate) struct Budget {
    spent: u64,
    limit: u64,
}

impl Default for Budget {
    fn default() -> Self {
        Self { spent: 0, limit: limits::INTERPRETER_MEMORY }
    }
}

impl Budget {
    /// For the index of a distributed checkpoint, which grows with the number of ranks.
    pub fn for_index(size: u64) -> Self {
        let limit = size.saturating_mul(limits::INDEX_FACTOR).clamp(limits::INTERPRETER_MEMORY, limits::INDEX_MEMORY);
        Self { spent: 0, limit }
    }

    /// Makes room for the tensors of an archive with this many entries. Unlike an opcode, each takes room in the file.
    pub fn allow_for(&mut self, entries: usize) {
        let most = limits::INTERPRETER_MEMORY + limits::TENSORS * limits::ENTRY_MEMORY;
        self.limit = (self.limit + entries as u64 * limits::ENTRY_MEMORY).min(most);
    }

    pub fn charge(&mut self, bytes: u64) -> Result<(), Fault> {
        self.spent = self.spent.saturating_add(bytes);
        if self.spent > self.limit {
            return Err(limits::exceeded("the memory that its pickle needs", limits::mebibytes(self.limit)));
        }
        Ok(())
    }
}
