//! Streams a file's rows: later chunks are parsed on all cores while the caller visits earlier ones.

mod checksums;
mod stamp;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use ckpt_audit_formats::OpenFile;
use ckpt_audit_formats::delimited::Delimited;
use ckpt_audit_sdk::{Data, Recipe, Row};
use ckpt_audit_store as store;
use rayon::prelude::*;

use self::stamp::Stamp;
use crate::batch::Batches;
use crate::json::{self, Splitter};
use crate::layout::{Layouts, media};
use crate::limits::{CHUNK_BYTES, CHUNK_ROWS, CHUNKS_AHEAD, SHOWN_TOKENS};
use crate::model::ModelFiles;
use crate::record::{OwnedRow, Record, Tokens};
use crate::table::{Kind, Table};
use crate::{Error, ShownRow, delimited};

/// Training data, with what is needed to read it as the model will.
pub struct Dataset {
    path: PathBuf,
    size: u64,
    stamp: Stamp,
    container: Container,
    layouts: Layouts,
    info: Data,
}

enum Container {
    Json(OpenFile),
    Delimited(OpenFile),
    Table(Table),
    Batches(Box<Batches>),
}

/// Some rows in file order, and how far into the file they reach.
struct Chunk {
    rows: Vec<Result<OwnedRow, Error>>,
    bytes_read: u64,
}

/// Gives each chunk in turn, then `None`.
type Chunks<'a> = Box<dyn FnMut() -> Result<Option<Chunk>, Error> + Send + 'a>;

impl Dataset {
    /// Opens a file, whose content decides its format, or a folder of shards. The tokenizer, the chat template and the
    /// configs each come from the first of `model_folders` that has them; the tokenizer is loaded when a row needs it.
    pub fn open(path: &Path, model_folders: &[PathBuf], recipe: &Recipe) -> Result<Self, Error> {
        let stamp = Stamp::of(path);
        let (path, size, container) = stamp.vouch_for(Container::open(path))?;
        let model = ModelFiles::new(model_folders);
        let info = model.info(&path);
        let layouts = Layouts::new(model, recipe).map_err(|cause| Error::new(&path, cause))?;
        Ok(Self { info, path, size, stamp, container, layouts })
    }

    /// The path and the model's special tokens.
    pub fn info(&self) -> Data {
        self.info.clone()
    }

    /// The size of its files in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Visits every row in file order, up to the first that cannot be read. `progress` gets the bytes newly read.
    pub fn rows(
        &self,
        progress: &(dyn Fn(u64) + Sync),
        visit: &mut dyn FnMut(&Row) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.each_row(progress, &mut |row| {
            let sequences: Vec<_> = row.sequences.iter().map(Tokens::as_sequence).collect();
            visit(&Row::new(row.number, &sequences, &row.fields))
        })
    }

    /// The same for a visitor that keeps rows to train on their tokens. A row has no sequences if those are not all of it:
    /// a prompt lacks its answer, and placeholders their image.
    pub fn owned_rows(
        &self,
        progress: &(dyn Fn(u64) + Sync),
        visit: &mut dyn FnMut(OwnedRow) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        self.each_row(progress, &mut |mut row| {
            let has_media = media::has_media(row.fields.entries());
            row.sequences.retain(|tokens| !has_media && !tokens.as_sequence().is_prompt());
            visit(row)
        })
    }

    fn each_row(
        &self,
        progress: &(dyn Fn(u64) + Sync),
        visit: &mut dyn FnMut(OwnedRow) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut next_chunk = self.chunks(None);
        // A pool of its own, since the caller may be holding the global pool's only thread.
        let pool = rayon::ThreadPoolBuilder::new().build().map_err(|cause| Error::new(&self.path, cause))?;
        let (sender, chunks) = mpsc::sync_channel(CHUNKS_AHEAD);
        let read = std::thread::scope(|scope| {
            scope.spawn(move || {
                while let Some(chunk) = pool.install(&mut next_chunk).transpose() {
                    let has_failed = chunk.is_err();
                    // The visitor hangs up when it has had enough.
                    if sender.send(chunk).is_err() || has_failed {
                        break;
                    }
                }
            });
            let mut reported = 0;
            for chunk in chunks {
                let Chunk { rows, bytes_read } = chunk?;
                let reached = bytes_read.clamp(reported, self.size);
                progress(reached - std::mem::replace(&mut reported, reached));
                for row in rows {
                    if visit(row?).is_break() {
                        return Ok(());
                    }
                }
            }
            progress(self.size() - reported);
            Ok(())
        });
        self.stamp.vouch_for(read)
    }

    /// One row's tokens, by the number that findings give it.
    pub fn show(&self, number: u64) -> Result<ShownRow, Error> {
        let row = self.stamp.vouch_for(self.row(number))?;
        if row.sequences.iter().map(|tokens| tokens.ids.len()).sum::<usize>() > SHOWN_TOKENS {
            let cause = format!("it is past the limit of {SHOWN_TOKENS} tokens that can be shown; choose another row");
            return Err(Error::at_row(&self.path, number, cause));
        }
        Ok(ShownRow::new(row, self.layouts.tokenizer_if_any(&self.path)?, self.layouts.cutting))
    }

    fn row(&self, number: u64) -> Result<OwnedRow, Error> {
        let mut next_chunk = self.chunks(Some(number));
        while let Some(chunk) = next_chunk()? {
            if let Some(row) = chunk.rows.into_iter().next() {
                return row;
            }
        }
        let numbering = "rows count from 1, and in JSON Lines and CSV a row's number is its line";
        Err(Error::new(&self.path, format!("there is no row {number}; {numbering}")))
    }

    /// The chunks of the file, with all their rows or with `only` one.
    fn chunks(&self, only: Option<u64>) -> Chunks<'_> {
        match &self.container {
            Container::Json(file) => self.json_chunks(file, only),
            Container::Delimited(file) => self.delimited_chunks(file, only),
            Container::Table(table) => self.table_chunks(table, only),
            Container::Batches(batches) => self.batch_chunks(batches, only),
        }
    }

    fn table_chunks<'a>(&'a self, table: &'a Table, only: Option<u64>) -> Chunks<'a> {
        let mut parts = table.parts();
        Box::new(move || {
            let Some(part) = parts.next().transpose()? else { return Ok(None) };
            let numbered = (0..part.row_count()).into_par_iter().map(|row| (row, part.first_number + row as u64));
            let rows = numbered.filter(|(_, number)| is_wanted(only, *number)).map(|(row, number)| {
                let laid_out = part.record(row).and_then(|record| self.lay_out(number, record));
                laid_out.map_err(|cause| Error::at_row(part.path, number, cause))
            });
            Ok(Some(Chunk { rows: rows.collect(), bytes_read: part.bytes_read }))
        })
    }

    fn batch_chunks<'a>(&'a self, batches: &'a Batches, only: Option<u64>) -> Chunks<'a> {
        let (mut parts, mut reader, total) = (batches.parts(), batches.reader(), batches.row_count());
        Box::new(move || {
            let Some(part) = parts.next() else { return Ok(None) };
            let records = reader.read(&part)?.into_par_iter().enumerate();
            let numbered = records.map(|(row, record)| (part.first_number + row as u64, record));
            let rows = numbered.filter(|(number, _)| is_wanted(only, *number)).map(|(number, record)| {
                self.lay_out(number, record).map_err(|cause| Error::at_row(&self.path, number, cause))
            });
            Ok(Some(Chunk { rows: rows.collect(), bytes_read: self.size / total * (part.first_number - 1) }))
        })
    }

    fn json_chunks<'a>(&'a self, file: &'a OpenFile, only: Option<u64>) -> Chunks<'a> {
        let mut splitter = Splitter::new(&self.path, file);
        Box::new(move || {
            let pieces = splitter.next_pieces()?;
            if pieces.is_empty() {
                return Ok(None);
            }
            let rows = pieces.par_iter().filter(|piece| is_wanted(only, piece.number)).map(|piece| {
                let record = json::parse(piece.text).map_err(|invalid| {
                    let before = &piece.text[..invalid.offset.min(piece.text.len())];
                    Error::at_line(&self.path, piece.line + json::line_ends(before), invalid.cause)
                })?;
                self.lay_out(piece.number, record).map_err(|cause| Error::at_line(&self.path, piece.line, cause))
            });
            Ok(Some(Chunk { rows: rows.collect(), bytes_read: splitter.bytes_read() }))
        })
    }

    fn delimited_chunks<'a>(&'a self, file: &OpenFile, only: Option<u64>) -> Chunks<'a> {
        let mut opened = Delimited::open(file).map_err(|fault| fault.to_string());
        Box::new(move || {
            let table = opened.as_mut().map_err(|cause| Error::new(&self.path, cause))?;
            let (mut rows, end) = (Vec::new(), table.bytes_read() + CHUNK_BYTES as u64);
            while rows.len() < CHUNK_ROWS
                && table.bytes_read() < end
                && let Some(row) = table.next_row().map_err(|fault| Error::new(&self.path, fault))?
            {
                rows.push(row);
            }
            let (columns, is_done) = (&table.columns, rows.is_empty());
            let rows = rows.into_par_iter().filter(|row| is_wanted(only, row.line)).map(|row| {
                let line = row.line;
                let laid_out = delimited::record(columns, row).and_then(|record| self.lay_out(line, record));
                laid_out.map_err(|cause| Error::at_line(&self.path, line, cause))
            });
            let rows = rows.collect();
            Ok((!is_done).then(|| Chunk { rows, bytes_read: table.bytes_read() }))
        })
    }

    fn lay_out(&self, number: u64, mut record: Record) -> Result<OwnedRow, String> {
        let sequences = self.layouts.sequences(&mut record)?;
        Ok(OwnedRow { number, sequences, fields: ckpt_audit_sdk::Value::Map(record.fields) })
    }
}

impl Container {
    /// Also gives the path that stands for it, and its size.
    fn open(path: &Path) -> Result<(PathBuf, u64, Self), Error> {
        let (path, size, container) = if store::is_folder(path) {
            let table = Table::of_folder(path)?;
            (table.path.clone(), table.size(), Self::Table(table))
        } else {
            let file = OpenFile::open(path).map_err(|cause| Error::new(path, cause))?;
            (path.to_owned(), file.size, Self::of_file(path, file)?)
        };
        if container.is_empty(&path)? {
            return Err(Error::new(&path, "it is empty: there is no row to train on; check the step that wrote it"));
        }
        Ok((path, size, container))
    }

    fn of_file(path: &Path, file: OpenFile) -> Result<Self, Error> {
        let head = file.bytes(0, 16).map_err(|cause| Error::new(path, cause))?;
        Ok(match Kind::of(&head) {
            Some(_) => Self::Table(Table::of_file(path)?),
            None if json::is_json(&head) && delimited::is_table(path, &file) => Self::Delimited(file),
            None if json::is_json(&head) => Self::Json(file),
            None => {
                let batches = Batches::open(path)?;
                checksums::verify(path)?;
                Self::Batches(Box::new(batches))
            }
        })
    }

    fn is_empty(&self, path: &Path) -> Result<bool, Error> {
        Ok(match self {
            Self::Json(file) => Splitter::new(path, file).next_pieces()?.is_empty(),
            Self::Delimited(file) => Delimited::open(file)
                .and_then(|mut it| it.next_row())
                .map_err(|fault| Error::new(path, fault))?
                .is_none(),
            Self::Table(table) => table.parts().next().transpose()?.is_none(),
            Self::Batches(batches) => batches.row_count() == 0,
        })
    }
}

fn is_wanted(only: Option<u64>, number: u64) -> bool {
    only.is_none_or(|only| only == number)
}
