//! Parquet and Arrow, as one file or as a folder of shards.

mod cells;
mod folder;
mod guard;
mod shard;

use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;

use crate::Error;
use crate::limits::{CHUNK_BYTES, CHUNK_ROWS};
use crate::record::Record;
pub use folder::shards;
use shard::Shard;
pub use shard::{Kind, damaged};

/// Shards whose rows are numbered in one run.
pub struct Table {
    /// The file, or the folder of the split that is read.
    pub path: PathBuf,
    shards: Vec<Shard>,
}

/// Rows of one shard that are laid out together.
pub struct Part<'a> {
    pub path: &'a Path,
    pub first_number: u64,
    pub bytes_read: u64,
    columns: RecordBatch,
}

impl Table {
    pub fn of_file(path: &Path) -> Result<Self, Error> {
        Ok(Self { path: path.to_owned(), shards: vec![Shard::new(path)?] })
    }

    pub fn of_folder(path: &Path) -> Result<Self, Error> {
        let (path, files) = shards(path)?;
        Ok(Self { path, shards: files.iter().map(|file| Shard::new(file)).collect::<Result<_, _>>()? })
    }

    pub fn size(&self) -> u64 {
        self.shards.iter().map(|shard| shard.size).sum()
    }

    /// Every row in order. A shard is opened only when its turn comes. Nothing may be taken after an error.
    pub fn parts(&self) -> impl Iterator<Item = Result<Part<'_>, Error>> + Send {
        let (mut next_number, mut bytes_before) = (1, 0);
        let batches = self.shards.iter().flat_map(move |shard| {
            let before = bytes_before;
            bytes_before += shard.size;
            shard.batches().map(move |batch| batch.map(|(columns, read)| (shard, columns, before + read)))
        });
        batches.flat_map(move |batch| -> Box<dyn Iterator<Item = _> + Send> {
            let (shard, columns, bytes_read) = match batch {
                Ok(batch) => batch,
                Err(error) => return Box::new(std::iter::once(Err(error))),
            };
            let (count, first) = (columns.num_rows(), next_number);
            next_number += count as u64;
            let step = (count.saturating_mul(CHUNK_BYTES) / cells::size_of(&columns).max(1)).clamp(1, CHUNK_ROWS);
            Box::new((0..count).step_by(step).map(move |start| {
                let columns = columns.slice(start, step.min(count - start));
                Ok(Part { path: &shard.path, first_number: first + start as u64, bytes_read, columns })
            }))
        })
    }
}

impl Part<'_> {
    pub fn row_count(&self) -> usize {
        self.columns.num_rows()
    }

    pub fn record(&self, row: usize) -> Result<Record, String> {
        guard::catching_panics(|| cells::record(&self.columns, row)).map_err(damaged)?
    }
}
