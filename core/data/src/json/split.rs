//! Finds where each row's text lies without parsing it, so that rows can be parsed in parallel.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use ckpt_audit_formats::{OpenFile, text};
use memchr::{memchr2, memchr2_iter};

use crate::Error;
use crate::limits::{CHUNK_BYTES, CHUNK_ROWS, ROW_BYTES};

pub const LFS_POINTER: &str = "this is a Git LFS pointer, not the data; run `git lfs pull`";
/// Files that were joined with `cat` keep theirs.
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Whether a file that begins so is text. Every binary format has a control byte among its first.
pub fn is_json(head: &[u8]) -> bool {
    let mut start = Vec::new();
    text::decoded(head).read_to_end(&mut start).is_ok()
        && start.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace())
}

/// One row's text.
pub struct Piece<'a> {
    pub number: u64,
    /// The line on which it starts.
    pub line: u64,
    pub text: &'a [u8],
}

/// A row's number, its line, and its place in the buffer.
type Found = (u64, u64, Range<usize>);

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Undecided,
    Lines,
    /// Indented objects one after another, as `jq` prints them.
    Objects,
    Array,
    AfterArray,
}

pub struct Splitter<'a> {
    path: &'a Path,
    reader: Box<dyn Read + Send>,
    bytes_read: u64,
    is_done: bool,
    buffer: Vec<u8>,
    /// Where the text that is not split yet begins, and on which line.
    at: usize,
    line: u64,
    rows: u64,
    shape: Shape,
}

impl<'a> Splitter<'a> {
    pub fn new(path: &'a Path, file: &OpenFile) -> Self {
        let (reader, shape) = (Box::new(text::decoded(file.section(0..file.size))), Shape::Undecided);
        Self { path, reader, bytes_read: 0, is_done: false, buffer: Vec::new(), at: 0, line: 1, rows: 0, shape }
    }

    /// Counted in UTF-8.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read
    }

    /// The next rows; none at the end of the file.
    pub fn next_pieces(&mut self) -> Result<Vec<Piece<'_>>, Error> {
        let mut found = Vec::new();
        while found.len() < CHUNK_ROWS {
            match self.next_row() {
                Ok(Some(row)) => found.push(row),
                // The rows before a fault come first: the next call meets it again.
                _ if !found.is_empty() => break,
                Err(cause) => return Err(self.error(cause)),
                Ok(None) if !self.is_done => self.refill()?,
                Ok(None) if self.shape == Shape::Array => {
                    return Err(self.error("the file ends before the array's `]`; it was cut short, so save it again"));
                }
                Ok(None) => break,
            }
        }
        Ok(found.into_iter().map(|(number, line, range)| Piece { number, line, text: &self.buffer[range] }).collect())
    }

    fn error(&self, cause: &str) -> Error {
        Error::at_line(self.path, self.line, cause)
    }

    fn refill(&mut self) -> Result<(), Error> {
        self.buffer.drain(..self.at);
        self.at = 0;
        if self.buffer.len() > ROW_BYTES {
            let limit = ROW_BYTES >> 20;
            return Err(self.error(&format!("this row is past the limit of {limit} MiB; write one row to a line")));
        }
        self.buffer.reserve(CHUNK_BYTES);
        let read = self.reader.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut self.buffer);
        let count = read.map_err(|cause| Error::new(self.path, cause))?;
        (self.bytes_read, self.is_done) = (self.bytes_read + count as u64, count < CHUNK_BYTES);
        Ok(())
    }

    /// The next row that is wholly in the buffer.
    fn next_row(&mut self) -> Result<Option<Found>, &'static str> {
        loop {
            let (rest, is_last) = (&self.buffer[self.at..], self.is_done);
            let to_end = is_last.then_some(rest.len());
            let line_length = || memchr2(b'\n', b'\r', rest).or(to_end);
            // A byte-order mark, `//` or CRLF may lie across the end of the buffer.
            if rest.is_empty() || rest.len() < BYTE_ORDER_MARK.len() && !is_last {
                return Ok(None);
            }
            let skipped = match (rest, self.shape) {
                ([b'\r', b'\n', ..] | [b' ' | b'\t', ..], _) | ([b',', ..], Shape::Array) => 1,
                ([b'\n' | b'\r', ..], _) => {
                    self.line += 1;
                    1
                }
                _ if rest.starts_with(BYTE_ORDER_MARK) => BYTE_ORDER_MARK.len(),
                ([b'#', ..] | [b'/', b'/', ..], _) => {
                    let Some(length) = line_length() else { return Ok(None) };
                    length
                }
                ([b'[', ..], Shape::Undecided) => {
                    self.shape = Shape::Array;
                    1
                }
                ([b']', ..], Shape::Array) => {
                    self.shape = Shape::AfterArray;
                    1
                }
                (_, Shape::Undecided) => {
                    let Some(length) = line_length() else { return Ok(None) };
                    self.shape = if rest[..length].trim_ascii() == b"{" { Shape::Objects } else { Shape::Lines };
                    0
                }
                (_, Shape::AfterArray) => {
                    return Err("more follows the JSON array; write one array of objects, or one object to a line");
                }
                ([b'{', ..], Shape::Lines) => return Ok(line_length().map(|length| self.take(length))),
                ([b'{', ..], _) => return Ok(object_length(rest).or(to_end).map(|length| self.take(length))),
                _ if rest.starts_with(b"version https://git-lfs") => return Err(LFS_POINTER),
                _ => return Err("a row must be a JSON object, such as {\"text\": \"...\"}; convert or remove this"),
            };
            self.at += skipped;
        }
    }

    fn take(&mut self, length: usize) -> Found {
        let (line, range) = (self.line, self.at..self.at + length);
        self.at = range.end;
        self.rows += 1;
        if self.shape == Shape::Lines {
            return (line, line, range);
        }
        self.line += line_ends(&self.buffer[range.clone()]);
        (self.rows, line, range)
    }
}

/// How many lines end in this text, with LF, CRLF or CR.
pub fn line_ends(text: &[u8]) -> u64 {
    memchr2_iter(b'\n', b'\r', text).filter(|&at| !text[at..].starts_with(b"\r\n")).count() as u64
}

/// The length of the object that `text` begins with, if it ends there.
fn object_length(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (0, 0usize);
    loop {
        at += memchr::memchr3(b'{', b'}', b'"', text.get(at..)?)? + 1;
        match text[at - 1] {
            b'{' => depth += 1,
            b'}' if depth == 1 => return Some(at),
            b'}' => depth -= 1,
            _ => loop {
                at += memchr::memchr3(b'"', b'\\', b'\n', text.get(at..)?)? + 1;
                match text[at - 1] {
                    b'"' => break,
                    b'\\' => at += 1,
                    // No string holds a line end. Stop here, so that the parser can say so.
                    _ => return Some(at),
                }
            },
        }
    }
}
