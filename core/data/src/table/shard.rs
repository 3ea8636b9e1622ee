//! One Parquet or Arrow file, as batches of columns.

use std::fmt::Display;
use std::io::{BufReader, Seek};
use std::path::{Path, PathBuf};

use arrow_array::RecordBatch;
use arrow_ipc::reader::{FileReader, StreamReader};
use bytes::Bytes;
use ckpt_audit_formats::OpenFile;
use ckpt_audit_sdk::text;
use ckpt_audit_store as store;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{ChunkReader, Length};

use super::cells;
use super::guard::catching_panics;
use crate::Error;
use crate::limits::{CHUNK_BYTES, CHUNK_ROWS};

#[derive(Clone, Copy)]
pub enum Kind {
    Parquet,
    /// Also called Feather.
    ArrowFile,
    /// What `datasets` writes.
    ArrowStream,
}

impl Kind {
    pub fn of(head: &[u8]) -> Option<Self> {
        [Self::Parquet, Self::ArrowFile, Self::ArrowStream].into_iter().find(|kind| head.starts_with(kind.ends().0))
    }

    /// What a whole file begins and ends with.
    fn ends(self) -> (&'static [u8], &'static [u8]) {
        match self {
            Self::Parquet => (b"PAR1", b"PAR1"),
            Self::ArrowFile => (b"ARROW1", b"ARROW1"),
            Self::ArrowStream => (b"\xff\xff\xff\xff", b"\xff\xff\xff\xff\0\0\0\0"),
        }
    }
}

pub struct Shard {
    pub path: PathBuf,
    pub size: u64,
    kind: Kind,
}

/// Gives each batch with how many of the file's bytes lie before its end, then `None`.
type Decoder = Box<dyn FnMut() -> Result<Option<(RecordBatch, u64)>, Cause> + Send>;
type Cause = Box<dyn std::error::Error>;

pub fn damaged(cause: impl Display) -> String {
    format!("the file is damaged ({:.200}); save or fetch it again", cause.to_string())
}

impl Shard {
    pub fn new(path: &Path) -> Result<Self, Error> {
        let fail = |cause| Error::new(path, cause);
        let file = OpenFile::open(path).map_err(fail)?;
        let (head, tail) =
            (file.bytes(0, 32).map_err(fail)?, file.bytes(file.size.saturating_sub(8), 8).map_err(fail)?);
        let cause = match Kind::of(&head) {
            Some(kind) if file.size >= 12 && tail.ends_with(kind.ends().1) => {
                return Ok(Self { path: path.to_owned(), size: file.size, kind });
            }
            Some(_) => {
                "it breaks off before its end mark: it was cut short, or its writer was not closed; save it again"
            }
            None if head.starts_with(b"version https://git-lfs") => crate::json::LFS_POINTER,
            None if head.is_empty() => "it is empty; save or fetch it again",
            None => "it is neither Parquet nor Arrow; save or fetch it again",
        };
        Err(Error::new(path, cause))
    }

    pub fn batches(&self) -> impl Iterator<Item = Result<(RecordBatch, u64), Error>> + Send {
        let mut decoder = None;
        std::iter::from_fn(move || {
            let next = catching_panics(|| {
                let decode = match &mut decoder {
                    Some(decode) => decode,
                    None => decoder.insert(self.decoder()?),
                };
                match decode()? {
                    // Without this a few bytes could declare rows without end.
                    Some((batch, _)) if batch.num_rows() / 8 > cells::size_of(&batch) => {
                        Err("a batch has rows but no values".into())
                    }
                    batch => Ok::<_, Cause>(batch),
                }
            });
            let next = next.map_err(damaged).and_then(|next| next.map_err(damaged));
            next.map_err(|cause| Error::new(&self.path, cause)).transpose()
        })
    }

    fn decoder(&self) -> Result<Decoder, Cause> {
        let (file, size) = (OpenFile::open(&self.path)?, self.size);
        Ok(match self.kind {
            Kind::Parquet => parquet(file, size)?,
            Kind::ArrowFile => {
                check_blocks(&file)?;
                let mut reader = FileReader::try_new(file.section(0..size), None)?;
                Box::new(move || {
                    let Some(batch) = reader.next().transpose()? else { return Ok(None) };
                    Ok(Some((batch, reader.get_mut().stream_position()?)))
                })
            }
            Kind::ArrowStream => {
                let mut reader = StreamReader::try_new(BufReader::new(file.section(0..size)), None)?;
                Box::new(move || match (reader.next().transpose()?, reader.get_mut().stream_position()?) {
                    (None, read) if read < size => Err(format!("its rows end at byte {read} of {size}").into()),
                    (batch, read) => Ok(batch.map(|batch| (batch, read))),
                })
            }
        })
    }
}

struct Pages(OpenFile);

impl Length for Pages {
    fn len(&self) -> u64 {
        self.0.size
    }
}

impl ChunkReader for Pages {
    type T = BufReader<store::Section>;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::new(self.0.section(start.min(self.0.size)..self.0.size)))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        match self.0.bytes(start, length as u64)? {
            bytes if bytes.len() == length => Ok(bytes.into()),
            _ => Err(parquet::errors::ParquetError::EOF("a page lies past the end of the file".to_owned())),
        }
    }
}

fn parquet(file: OpenFile, size: u64) -> Result<Decoder, Cause> {
    let builder = ParquetRecordBatchReaderBuilder::try_new(Pages(file))?;
    let groups = builder.metadata().row_groups();
    let total = groups.iter().fold(0u64, |total, group| total.saturating_add(group.num_rows().unsigned_abs()));
    let widest = groups.iter().map(decoded_row_size).fold(1.0, f64::max);
    let mut reader = builder.with_batch_size(((CHUNK_BYTES as f64 / widest) as usize).clamp(1, CHUNK_ROWS)).build()?;
    let mut read = 0;
    Ok(Box::new(move || {
        let batch = reader.next().transpose()?;
        read += batch.as_ref().map_or(0, |batch| batch.num_rows() as u64);
        if read > total || batch.is_none() && read < total {
            let found = if read > total { "more".to_owned() } else { text::grouped(read) };
            return Err(format!("its footer counts {}, and its pages hold {found}", text::count(total, "row")).into());
        }
        Ok(batch.map(|batch| (batch, (size as f64 * (read as f64 / total as f64)) as u64)))
    }))
}

/// A dictionary makes stored ids far smaller than decoded ones, so their count matters too.
fn decoded_row_size(group: &RowGroupMetaData) -> f64 {
    let sizes = group.columns().iter().map(|column| {
        let stored = column.unencoded_byte_array_data_bytes().unwrap_or(0).max(column.uncompressed_size());
        (stored as f64).max(8.0 * column.num_values() as f64)
    });
    sizes.sum::<f64>() / group.num_rows().max(1) as f64
}

/// The reader allocates whatever the footer declares, and a failed allocation cannot be caught.
fn check_blocks(file: &OpenFile) -> Result<(), Cause> {
    const TRAILER: u64 = 10;
    let length =
        file.bytes(file.size - TRAILER, 4)?.iter().rev().fold(0, |length, &byte| length << 8 | u64::from(byte));
    let start = (file.size - TRAILER).checked_sub(length).ok_or("its footer is longer than the file")?;
    let bytes = file.bytes(start, length)?;
    let footer = arrow_ipc::root_as_footer(&bytes).map_err(|_| "its footer is not valid")?;
    for block in [footer.recordBatches(), footer.dictionaries()].into_iter().flatten().flatten() {
        let parts = [block.offset(), block.metaDataLength().into(), block.bodyLength()];
        if parts.into_iter().fold(0u64, |end, part| end.saturating_add(part as u64)) > start {
            return Err("its footer places a batch outside the file".into());
        }
    }
    Ok(())
}
