//! Runs of bytes in a file.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use ckpt_audit_store::{OpenFile, Section};
use flate2::read::DeflateDecoder;

use crate::Fault;
use crate::latin1::{Latin1Index, Latin1Reader};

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

    /// Where in its file a range of it lies, or the least run that is known to hold that.
    pub fn stored(&self, bytes: &Range<u64>) -> Option<Range<u64>> {
        match &self.encoding {
            Encoding::Plain { start } => Some(start + bytes.start..start + bytes.end),
            Encoding::Deflated { stored } => Some(stored.clone()),
            Encoding::Latin1 { index, start } => Some(index.stored(start + bytes.start..start + bytes.end)),
            Encoding::Memory(_) => None,
        }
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
    pub(crate) file: OpenFile,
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
