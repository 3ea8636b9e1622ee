//! Runs of bytes in a file. They are read with `pread`, which keeps memory flat and, unlike a mapping,
//! cannot kill the process when a trainer rewrites the file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use flate2::read::DeflateDecoder;

use crate::Fault;
use crate::latin1::{Latin1Index, Latin1Reader};

pub(crate) fn changed() -> io::Error {
    io::Error::other("the file changed while it was being read; wait for its writer to finish, then run again")
}

#[derive(Clone, Debug)]
pub struct OpenFile {
    file: Arc<File>,
    pub size: u64,
    pub(crate) modified: Option<SystemTime>,
}

impl OpenFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        // Opening a named pipe would wait for a writer.
        let refusal = match path.metadata() {
            Ok(metadata) if metadata.is_file() => None,
            Ok(metadata) if metadata.is_dir() => {
                Some("it is a folder, and not a regular file; put the file in its place")
            }
            Ok(_) => Some("it is not a regular file; save it to disk first"),
            Err(error) if error.kind() == io::ErrorKind::NotFound && path.is_symlink() => {
                Some("it links to a file that is gone; download or copy it again")
            }
            Err(error) => return Err(error),
        };
        if let Some(refusal) = refusal {
            return Err(io::Error::other(refusal));
        }
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        Ok(Self { file: Arc::new(file), size: metadata.len(), modified: metadata.modified().ok() })
    }

    /// Fills `out` from a range that was inside the file when it was opened.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let outcome = self.file.read_exact_at(out, offset);
        outcome.map_err(|error| if error.kind() == io::ErrorKind::UnexpectedEof { changed() } else { error })
    }

    /// Up to `most` bytes from `offset`.
    pub fn bytes(&self, offset: u64, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; most.min(self.size.saturating_sub(offset)) as usize];
        self.read_at(offset, &mut bytes).map(|()| bytes)
    }

    pub fn section(&self, range: Range<u64>) -> Section {
        Section { file: self.clone(), range, position: 0 }
    }
}

/// A range of a file, as a stream of its own.
pub struct Section {
    file: OpenFile,
    range: Range<u64>,
    position: u64,
}

impl Read for Section {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let offset = self.range.start.saturating_add(self.position);
        let count = self.range.end.saturating_sub(offset).min(out.len() as u64) as usize;
        self.file.read_at(offset, &mut out[..count])?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Section {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(change) => self.position.checked_add_signed(change),
            SeekFrom::End(change) => (self.range.end - self.range.start).checked_add_signed(change),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

#[derive(Clone, Debug)]
pub enum Encoding {
    Plain {
        start: u64,
    },
    Deflated {
        stored: Range<u64>,
    },
    /// Bytes that were part of a pickle.
    Memory(Arc<[u8]>),
    /// The bytes of a string in a pickle, from `start` on.
    Latin1 {
        index: Arc<Latin1Index>,
        start: u64,
    },
}

/// The bytes behind one or more tensors, or a zip entry that only has a checksum to verify.
#[derive(Clone, Debug)]
pub struct Blob {
    /// The zip entry's name, if it is one.
    pub name: String,
    /// Its length once decoded.
    pub len: u64,
    pub encoding: Encoding,
    pub crc: Option<u32>,
}

impl Blob {
    pub(crate) fn new(len: u64, encoding: Encoding) -> Self {
        Self { name: String::new(), len, encoding, crc: None }
    }

    pub fn plain(start: u64, len: u64) -> Self {
        Self::new(len, Encoding::Plain { start })
    }

    pub fn memory(bytes: Arc<[u8]>) -> Self {
        Self::new(bytes.len() as u64, Encoding::Memory(bytes))
    }

    /// A range inside a blob that is seekable.
    pub(crate) fn slice(&self, offset: u64, len: u64) -> Self {
        let encoding = match &self.encoding {
            Encoding::Plain { start } => Encoding::Plain { start: start + offset },
            Encoding::Memory(bytes) => Encoding::Memory(bytes[offset as usize..][..len as usize].into()),
            Encoding::Latin1 { index, start } => Encoding::Latin1 { index: index.clone(), start: start + offset },
            Encoding::Deflated { .. } => unreachable!("a compressed blob has no slices"),
        };
        Self::new(len, encoding)
    }

    /// How many of its bytes are held in memory.
    pub(crate) fn held(&self) -> u64 {
        if let Encoding::Memory(_) = self.encoding { self.len } else { 0 }
    }

    /// Whether any part of it can be read without reading what comes before.
    pub fn is_seekable(&self) -> bool {
        !matches!(self.encoding, Encoding::Deflated { .. })
    }
}

/// Reads a blob's decoded bytes. A compressed blob is cheap to read only from start to end.
pub struct BlobReader<'a> {
    file: OpenFile,
    blob: &'a Blob,
    /// The decoder, and how far it has come.
    inflating: Option<(DeflateDecoder<Section>, u64)>,
    latin1: Latin1Reader,
}

impl<'a> BlobReader<'a> {
    pub fn new(file: &OpenFile, blob: &'a Blob) -> Self {
        Self { file: file.clone(), blob, inflating: None, latin1: Latin1Reader::default() }
    }

    /// Fills `out` from a range inside the blob.
    pub fn read_at(&mut self, offset: u64, out: &mut [u8]) -> Result<(), Fault> {
        match &self.blob.encoding {
            Encoding::Plain { start } => self.file.read_at(start + offset, out)?,
            Encoding::Memory(bytes) => out.copy_from_slice(&bytes[offset as usize..][..out.len()]),
            Encoding::Latin1 { index, start } => self.latin1.read_at(&self.file, index, start + offset, out)?,
            Encoding::Deflated { stored } => {
                let resumed = self.inflating.take().filter(|(_, position)| *position <= offset);
                let (mut decoder, position) =
                    resumed.unwrap_or_else(|| (DeflateDecoder::new(self.file.section(stored.clone())), 0));
                let skipped = io::copy(&mut decoder.by_ref().take(offset - position), &mut io::sink());
                skipped.and_then(|_| decoder.read_exact(out)).map_err(|error| match error.kind() {
                    io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
                        Fault::malformed(format!("the zip entry {} does not decompress: {error}", self.blob.name))
                    }
                    _ => error.into(),
                })?;
                self.inflating = Some((decoder, offset + out.len() as u64));
            }
        }
        Ok(())
    }
}
