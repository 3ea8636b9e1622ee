//! Streams a file's rows: later chunks are parsed on all cores while the caller visits earlier ones.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use ckpt_audit_formats::OpenFile;
use ckpt_audit_sdk::{Data, Recipe, Row};
use rayon::prelude::*;

use crate::batch::Batches;
use crate::json::{self, Splitter};
use crate::layout::Layouts;
use crate::limits::CHUNKS_AHEAD;
use crate::model::ModelFiles;
use crate::record::{OwnedRow, Record, Tokens};
use crate::{Error, ShownRow};

/// A file of training data, with what is needed to read it as the model will.
pub struct Dataset {
    path: PathBuf,
    file: OpenFile,
    /// `None` for JSON.
    batches: Option<Batches>,
    layouts: Layouts,
    info: Data,
    max_length: Option<u64>,
}

/// Some rows in file order, and how far into the file they reach.
struct Chunk {
    rows: Vec<Result<OwnedRow, Error>>,
    bytes_read: u64,
}

/// Gives each chunk in turn, then `None`.
type Chunks<'a> = Box<dyn FnMut() -> Result<Option<Chunk>, Error> + Send + 'a>;

impl Dataset {
    /// Opens a file, whose content decides its format. The tokenizer, the chat template and the configs each come
    /// from the first of `model_folders` that has them; the tokenizer is loaded when a row needs it.
    pub fn open(path: &Path, model_folders: &[PathBuf], recipe: &Recipe) -> Result<Self, Error> {
        if path.is_dir() {
            return Err(Error::new(path, "it is a folder; name one data file, or export it with `dataset.to_json`"));
        }
        let file = OpenFile::open(path).map_err(|cause| Error::new(path, cause))?;
        let head = file.bytes(0, 16).map_err(|cause| Error::new(path, cause))?;
        let batches = match head[..] {
            [b'P', b'A', b'R', b'1', ..] | [b'A', b'R', b'R', b'O', b'W', b'1', ..] | [0xff, 0xff, 0xff, 0xff, ..] => {
                return Err(Error::new(path, "Parquet and Arrow are not read; export it with `dataset.to_json`"));
            }
            _ if json::is_json(&head) => None,
            _ => Some(Batches::open(path)?),
        };
        let is_empty = match &batches {
            Some(batches) => batches.row_count() == 0,
            None => Splitter::new(path, &file)?.next_pieces()?.is_empty(),
        };
        if is_empty {
            return Err(Error::new(path, "it is empty: there is no row to train on; check the step that wrote it"));
        }
        let model = ModelFiles::new(model_folders);
        let (info, max_length) = (model.info(path), recipe.value("max_length").as_u64().filter(|&most| most > 0));
        Ok(Self { path: path.to_owned(), file, batches, layouts: Layouts::new(model, recipe), info, max_length })
    }

    /// The path and the model's special tokens.
    pub fn info(&self) -> Data {
        self.info.clone()
    }

    /// The file's size in bytes.
    pub fn size(&self) -> u64 {
        self.file.size
    }

    /// Visits every row in file order, up to the first that cannot be read. `progress` gets the bytes newly read.
    pub fn rows(
        &self,
        progress: &(dyn Fn(u64) + Sync),
        visit: &mut dyn FnMut(&Row) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut next_chunk = self.chunks(None)?;
        // A pool of its own, since the caller may be holding the global pool's only thread.
        let pool = rayon::ThreadPoolBuilder::new().build().map_err(|cause| Error::new(&self.path, cause))?;
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
        std::thread::scope(|scope| {
            scope.spawn(move || {
                let read = std::iter::from_fn(|| pool.install(&mut next_chunk).transpose());
                // The visitor hangs up when it has had enough, or has met a fault.
                read.map(|chunk| sender.send(chunk)).take_while(Result::is_ok).for_each(drop);
            });
            let mut reported = 0;
            for chunk in chunks {
                let Chunk { rows, bytes_read } = chunk?;
                progress(bytes_read - std::mem::replace(&mut reported, bytes_read));
                if visit_all(rows, visit)?.is_break() {
                    return Ok(());
                }
            }
            progress(self.size() - reported);
            Ok(())
        })
    }

    /// One row's tokens, by the number that findings give it.
    pub fn show(&self, number: u64) -> Result<ShownRow, Error> {
        let mut next_chunk = self.chunks(Some(number))?;
        while let Some(chunk) = next_chunk()? {
            if let Some(row) = chunk.rows.into_iter().next() {
                return Ok(ShownRow::new(row?, self.layouts.tokenizer_if_any(&self.path)?, self.max_length));
            }
        }
        let numbering = "rows count from 1, and in JSON Lines a row's number is its line";
        Err(Error::new(&self.path, format!("there is no row {number}; {numbering}")))
    }

    /// The chunks of the file, with all their rows or with `only` one.
    fn chunks(&self, only: Option<u64>) -> Result<Chunks<'_>, Error> {
        let is_wanted = move |number: u64| only.is_none_or(|only| only == number);
        if let Some(batches) = &self.batches {
            let (mut parts, total) = (batches.parts(), batches.row_count());
            return Ok(Box::new(move || {
                let Some(part) = parts.next() else { return Ok(None) };
                let records = (part.first_number..).zip(batches.read(&part)?).filter(|(number, _)| is_wanted(*number));
                let rows = records.map(|(number, record)| {
                    self.lay_out(number, record).map_err(|cause| Error::at_row(&self.path, number, cause))
                });
                Ok(Some(Chunk { rows: rows.collect(), bytes_read: self.size() / total * (part.first_number - 1) }))
            }));
        }
        let mut splitter = Splitter::new(&self.path, &self.file)?;
        Ok(Box::new(move || {
            let pieces = splitter.next_pieces()?;
            if pieces.is_empty() {
                return Ok(None);
            }
            let rows = pieces.par_iter().filter(|piece| is_wanted(piece.number)).map(|piece| {
                let record = json::parse(piece.text).map_err(|invalid| {
                    let before = &piece.text[..invalid.offset.min(piece.text.len())];
                    Error::at_line(&self.path, piece.line + json::line_ends(before), invalid.cause)
                })?;
                self.lay_out(piece.number, record).map_err(|cause| Error::at_line(&self.path, piece.line, cause))
            });
            Ok(Some(Chunk { rows: rows.collect(), bytes_read: splitter.bytes_read() }))
        }))
    }

    fn lay_out(&self, number: u64, mut record: Record) -> Result<OwnedRow, String> {
        let sequences = self.layouts.sequences(&mut record)?;
        Ok(OwnedRow { number, sequences, fields: ckpt_audit_sdk::Value::Map(record.fields) })
    }
}

fn visit_all(
    rows: Vec<Result<OwnedRow, Error>>,
    visit: &mut dyn FnMut(&Row) -> ControlFlow<()>,
) -> Result<ControlFlow<()>, Error> {
    for row in rows {
        let row = row?;
        let sequences: Vec<_> = row.sequences.iter().map(Tokens::as_sequence).collect();
        if visit(&Row::new(row.number, &sequences, &row.fields)).is_break() {
            return Ok(ControlFlow::Break(()));
        }
    }
    Ok(ControlFlow::Continue(()))
}
