//! One part as it is stored or sent: a line of text, so that it passes through any launcher's output.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use ckpt_audit_formats::Checkpoint;
use ckpt_audit_scan::Sums;
use ckpt_audit_store::{self as store, Entry};
use serde::{Deserialize, Serialize};

use super::Share;

/// Parts last only until they are joined, so no other version reads them.
const MARK: &str = concat!("audit-part ", env!("CARGO_PKG_VERSION"), " ");

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub share: Share,
    /// A hash of the layout of every file that the parts share out, whichever of them this one read.
    pub whole: u64,
    /// Those that it read, each with its place among them all.
    pub files: Vec<(usize, Identity, Sums)>,
}

/// Tells a file from its other versions and from its copies, on whichever machine it is seen.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub path: PathBuf,
    /// A hash of its name and of where its tensors lie.
    pub layout: u64,
    entry: Entry,
}

impl Identity {
    pub fn of(file: &Checkpoint) -> Result<Self, String> {
        let failed = |error| format!("{}: {error}", file.path.display());
        let entry = store::entry(&file.path).and_then(|entry| file.reopen().map(|_| entry)).map_err(failed)?;
        let mut layout = DefaultHasher::new();
        (file.name(), file.size).hash(&mut layout);
        file.blobs.iter().for_each(|blob| (blob.len, blob.crc, blob.stored(&(0..blob.len))).hash(&mut layout));
        file.tensors.iter().for_each(|it| (it.dtype, &it.shape, &it.view, it.is_numeric()).hash(&mut layout));
        let path = store::canonical(&file.path).unwrap_or_default().to_string_lossy().into_owned().into();
        Ok(Self { path, layout: layout.finish(), entry })
    }

    /// Machines may mount it at other paths, and some mounts make up their own inodes.
    pub fn is(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.entry, &other.entry);
        (self.layout, &ours.version, ours.touched) == (other.layout, &theirs.version, theirs.touched)
            && (self.path == other.path || ours.inode.is_some() && ours.inode == theirs.inode)
    }
}

impl Record {
    pub fn encode(&self) -> String {
        let bytes = postcard::to_stdvec(self).expect("its paths are text");
        format!("{MARK}{:08x} {}\n", crc32fast::hash(&bytes), BASE64_STANDARD.encode(&bytes))
    }

    /// Finds it among whatever else a launcher printed.
    pub fn decode(output: &[u8]) -> Result<Self, &'static str> {
        let output = String::from_utf8_lossy(output);
        let (_, rest) = output.split_once(MARK).ok_or("it is no part, or another version of audit wrote it")?;
        let read = || {
            let mut words = rest.split_whitespace();
            let (crc, bytes) = (words.next()?, BASE64_STANDARD.decode(words.next()?).ok()?);
            (u32::from_str_radix(crc, 16) == Ok(crc32fast::hash(&bytes))).then(|| postcard::from_bytes(&bytes).ok())?
        };
        read().ok_or("it is cut short or damaged")
    }
}
