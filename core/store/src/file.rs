//! A file that is open. On disk it is read with `pread`, which keeps memory flat and, unlike a mapping, cannot kill the
//! process when a trainer rewrites the file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::remote::{self, Reader};
use crate::{Kind, Version, local};

pub fn changed() -> io::Error {
    io::Error::other("the file changed while it was being read; wait for its writer to finish, then run again")
}

#[derive(Clone)]
pub struct OpenFile {
    source: Arc<Source>,
    pub size: u64,
}

enum Source {
    Disk(File, Version),
    Object(Box<Reader>),
}

impl OpenFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let entry = crate::entry(path)?;
        let source = match entry.kind {
            Kind::File if crate::is_url(path) => {
                Ok(Source::Object(Reader::new(remote::find(path)?, entry.version).into()))
            }
            Kind::File => Ok(local::open(path).map(|(file, version)| Source::Disk(file, version))?),
            Kind::Folder => Err("it is a folder, and not a regular file; put the file in its place"),
            Kind::BrokenLink => Err("it links to a file that is gone; download or copy it again"),
            // Opening a named pipe would wait for a writer.
            Kind::Special => Err("it is not a regular file; save it to disk first"),
        };
        let mut file = Self { source: Arc::new(source.map_err(io::Error::other)?), size: 0 };
        file.size = file.version().size;
        Ok(file)
    }

    /// As it was when it was opened.
    pub fn version(&self) -> &Version {
        match &*self.source {
            Source::Disk(_, version) => version,
            Source::Object(reader) => &reader.version,
        }
    }

    /// Fails if its store now has another version. On disk, opening it again tells that.
    pub fn ask_if_changed(&self) -> io::Result<()> {
        self.object().map_or(Ok(()), Reader::ask_if_changed)
    }

    pub fn is_on_disk(&self) -> bool {
        self.object().is_none()
    }

    fn object(&self) -> Option<&Reader> {
        if let Source::Object(reader) = &*self.source { Some(reader) } else { None }
    }

    /// Fills `out` from a range that was inside the file when it was opened.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        match &*self.source {
            Source::Disk(file, _) => file
                .read_exact_at(out, offset)
                .map_err(|error| if error.kind() == io::ErrorKind::UnexpectedEof { changed() } else { error }),
            Source::Object(reader) => reader.read_at(offset, out),
        }
    }

    /// Up to `most` bytes from `offset`.
    pub fn bytes(&self, offset: u64, most: u64) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; most.min(self.size.saturating_sub(offset)) as usize];
        self.read_at(offset, &mut bytes).map(|()| bytes)
    }

    pub fn section(&self, range: Range<u64>) -> Section {
        Section { file: self.clone(), range, position: 0 }
    }

    /// Says that a range is about to be read in order, which takes a store one request.
    pub fn will_stream(&self, range: Range<u64>) {
        self.object().into_iter().for_each(|reader| reader.will_stream(range.clone()));
    }

    /// Gives `items` in turn. From a store, the small `ranges` that the next few will read are fetched together.
    pub fn fetching_ahead<'a, T, R: IntoIterator<Item = Range<u64>>>(
        &'a self,
        items: &'a [T],
        ranges: impl Fn(&T) -> R + 'a,
    ) -> impl Iterator<Item = &'a T> {
        items.chunks(remote::AT_ONCE).flat_map(move |few| {
            self.object().into_iter().for_each(|reader| reader.fetch(few.iter().flat_map(&ranges)));
            few
        })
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
