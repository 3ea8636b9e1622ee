//! Reads one version of an object: long runs as streams, and headers through a cache of small blocks.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex};

use bytes::{Buf, Bytes};
use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::BoxStream;
use indexmap::IndexMap;
use tokio::sync::Semaphore;

use super::mount::Place;
use super::{AT_ONCE, Address, lock, wait};
use crate::{Version, changed};

const BLOCK: u64 = 16 << 10;
const MOST_BLOCKS: usize = 4096;
/// Reads that have followed each other for this long are taken to go on.
const LONG_RUN: u64 = 4 * BLOCK;
const LONGEST_GUESS: u64 = 64 << 20;
/// Passing over this much takes less time than another request.
const SHORT_GAP: u64 = 1 << 20;
/// How often one read takes up a stream that broke off, after the client's own retries.
const RESUMPTIONS: usize = 3;

type Blocks = IndexMap<(PathBuf, u64), Arc<[u8]>>;

static BLOCKS: LazyLock<Mutex<Blocks>> = LazyLock::new(Mutex::default);
/// Each fetch takes a socket, and a process often may have only 1,024.
static FETCHES: Semaphore = Semaphore::const_new(2 * AT_ONCE);

pub struct Reader {
    place: Place,
    path: PathBuf,
    pub version: Version,
    cursor: Mutex<Cursor>,
}

#[derive(Default)]
struct Cursor {
    /// What the latest reads have covered with no gap.
    run: Range<u64>,
    promised: Range<u64>,
    stream: Option<Stream>,
}

struct Stream {
    body: BoxStream<'static, object_store::Result<Bytes>>,
    /// What has yet to be taken. It begins with `held`.
    left: Range<u64>,
    held: Bytes,
}

impl Reader {
    pub fn new(place: Place, version: Version) -> Self {
        Self { path: place.path(), place, version, cursor: Mutex::default() }
    }

    pub fn will_stream(&self, range: Range<u64>) {
        lock(&self.cursor).promised = range;
    }

    pub fn ask_if_changed(&self) -> io::Result<()> {
        match self.place.mount.address {
            Address::Hub(_) => Ok(()),
            _ => match self.place.version_now() {
                Ok(now) if now == self.version => Ok(()),
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
                _ => Err(changed()),
            },
        }
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let Some(end) = offset.checked_add(out.len() as u64).filter(|&end| end <= self.version.size) else {
            return if out.is_empty() { Ok(()) } else { Err(changed()) };
        };
        let mut cursor = lock(&self.cursor);
        cursor.run = if cursor.run.end == offset { cursor.run.start } else { offset }..end;
        let (is_promised, before) = (cursor.promised.contains(&offset), offset - cursor.run.start);
        if !is_promised && end - cursor.run.start < LONG_RUN {
            drop(cursor);
            return self.read_blocks(offset, out);
        }
        let reach = if is_promised { cursor.promised.end } else { offset + (4 * before).min(LONGEST_GUESS) };
        wait(self.read_streamed(&mut cursor.stream, offset..reach.clamp(end, self.version.size), out))
    }

    /// Fills `out` from the start of `ahead`, all of which a new stream asks for.
    async fn read_streamed(
        &self,
        open: &mut Option<Stream>,
        mut ahead: Range<u64>,
        mut out: &mut [u8],
    ) -> io::Result<()> {
        let mut resumptions = 0;
        while !out.is_empty() {
            let reaches = |it: &Stream| it.left.contains(&ahead.start) && ahead.start - it.left.start <= SHORT_GAP;
            let mut stream = match open.take().filter(reaches) {
                Some(stream) => stream,
                None => {
                    let body = self.place.get(&self.version, ahead.clone()).await?.into_stream();
                    Stream { body, left: ahead.clone(), held: Bytes::new() }
                }
            };
            if stream.held.is_empty() {
                match stream.body.next().await {
                    Some(Ok(bytes)) => stream.held = bytes,
                    _ if resumptions < RESUMPTIONS => {
                        resumptions += 1;
                        continue;
                    }
                    _ => {
                        return Err(self
                            .place
                            .record(io::Error::other("its connection keeps breaking off; try later")));
                    }
                }
            }
            let skipped = stream.held.len().min((ahead.start - stream.left.start) as usize);
            let count = out.len().min(stream.held.len() - skipped);
            stream.held.advance(skipped);
            stream.held.copy_to_slice(&mut out[..count]);
            stream.left.start += (skipped + count) as u64;
            (ahead.start, out) = (ahead.start + count as u64, &mut out[count..]);
            *open = Some(stream);
        }
        Ok(())
    }

    fn read_blocks(&self, mut offset: u64, mut out: &mut [u8]) -> io::Result<()> {
        while !out.is_empty() {
            let block = self.cached(offset / BLOCK).map_or_else(|| wait(self.fetch_block(offset / BLOCK)), Ok)?;
            let rest = &block[(offset % BLOCK) as usize..];
            let count = out.len().min(rest.len());
            out[..count].copy_from_slice(&rest[..count]);
            (offset, out) = (offset + count as u64, &mut out[count..]);
        }
        Ok(())
    }

    fn cached(&self, block: u64) -> Option<Arc<[u8]>> {
        lock(&BLOCKS).get(&(self.path.clone(), block)).cloned()
    }

    /// Puts short ranges in the cache. Whatever goes wrong will be told when they are read.
    pub fn fetch(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let blocks = ranges.flat_map(|range| range.start / BLOCK..range.end.min(self.version.size).div_ceil(BLOCK));
        let absent: BTreeSet<_> = blocks.filter(|&block| self.cached(block).is_none()).collect();
        wait(join_all(absent.into_iter().map(|block| self.fetch_block(block))));
    }

    async fn fetch_block(&self, block: u64) -> io::Result<Arc<[u8]>> {
        let range = block * BLOCK..((block + 1) * BLOCK).min(self.version.size);
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let turn = FETCHES.acquire().await;
        self.read_streamed(&mut None, range, &mut bytes).await?;
        drop(turn);
        let (bytes, mut blocks) = (Arc::<[u8]>::from(bytes), lock(&BLOCKS));
        if blocks.len() >= MOST_BLOCKS {
            blocks.drain(..MOST_BLOCKS / 4);
        }
        blocks.insert((self.path.clone(), block), bytes.clone());
        Ok(bytes)
    }
}
