//! Shares one scan among machines. Each reads every header and an even share of the values, and the join reads every
//! header and no value.

mod cluster;
mod joined;
mod record;
mod slurm;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_scan::{scan_share, workload};
use ckpt_audit_sdk::text::bytes;
use ckpt_audit_store as store;
use serde::{Deserialize, Serialize};

use crate::check::read_given;
use crate::discover::discover;
use crate::load::{Opened, open};
use crate::{Progress, Request, base, locate};
pub use cluster::{Cluster, Launcher};
pub(crate) use joined::Joined;
use record::{Identity, Record};

const EXTENSION: &str = "audit-part";
const MOST_PARTS: u64 = 100_000;

/// Who reads a check's values.
#[derive(Clone, Debug, Default)]
pub enum Sharing {
    #[default]
    Alone,
    /// Those who wrote the parts in this folder.
    Parts(PathBuf),
    Cluster(Cluster),
}

/// One of several, counted from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Share {
    count: u64,
    index: u64,
}

impl FromStr for Share {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read = |(index, count): (&str, &str)| Some(Self { index: index.parse().ok()?, count: count.parse().ok()? });
        let share = text.split_once('/').and_then(read).filter(|it| it.index < it.count && it.count <= MOST_PARTS);
        share.ok_or_else(|| format!("write I/N, with I from 0 to N - 1 and N up to {MOST_PARTS}, as in 0/8"))
    }
}

impl std::fmt::Display for Share {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// A part that was scanned.
#[derive(Serialize)]
pub struct Part {
    pub part: u64,
    pub parts: u64,
    /// Its share, and all that the parts share.
    pub bytes: u64,
    pub total_bytes: u64,
    /// Where it was written.
    pub path: Option<String>,
    /// The part itself, if it was not.
    #[serde(skip)]
    pub line: Option<String>,
}

impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { part, parts, path, .. } = self;
        let (read, total, path) = (bytes(self.bytes), bytes(self.total_bytes), path.as_deref().unwrap_or_default());
        write!(f, "Part {part}/{parts} read {read} of {total}, and is in {path}. Nothing is judged until the join.")
    }
}

/// The files that have values to read, in an order that every machine agrees on.
fn files_of<'a>(checkpoints: impl Iterator<Item = &'a Opened>) -> Vec<&'a Checkpoint> {
    let files = checkpoints.flat_map(|opened| opened.files.iter().chain(&opened.strays));
    files.flat_map(|file| file.rank_files.iter().chain([file])).filter(|file| workload(file) > 0).collect()
}

fn hash_of(identities: &[Identity]) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(Vec::from_iter(identities.iter().map(|it| it.layout)))
}

/// The base that was named, which is shared out too. One that is only found is left to the join.
fn named_base(checkpoints: &[&Opened], request: &Request) -> Result<Option<Opened>, String> {
    request.base.iter().zip(checkpoints.first()).map(|(path, first)| base::open_base(path, first)).next().transpose()
}

/// Scans one share of what a check would, and writes it in `folder`. For the folder `-` it is given back instead.
pub fn scan_part(request: &Request, share: Share, folder: &Path, progress: &dyn Progress) -> Result<Part, String> {
    let folder = store::admit(folder).map_err(|cause| format!("{}: {cause}", folder.display()))?;
    let request =
        &if request.paths.is_empty() { locate::with_model(request, &read_given(request)?)? } else { request.clone() };
    let scanner = request.device.scanner()?;
    let mut checkpoints = Vec::new();
    for mut input in discover(&request.paths) {
        // The join tells of whatever else is wrong.
        match open(&mut input) {
            opened if opened.is_empty() => return Err(input.errors.join("; ")),
            opened => checkpoints.extend(opened),
        }
    }
    let base = named_base(&Vec::from_iter(&checkpoints), request)?;
    let files = files_of(checkpoints.iter().chain(&base));
    let identities = files.iter().map(|file| Identity::of(file)).collect::<Result<Vec<_>, _>>()?;

    let total: u64 = files.iter().map(|file| workload(file)).sum();
    let [start, end] =
        [0, 1].map(|at| (u128::from(total) * u128::from(share.index + at) / u128::from(share.count)) as u64);
    progress.start(&format!("scanning part {share}"), end - start);
    let sums = scan_share(&files, start..end, &scanner, &|bytes| progress.advance(bytes))?;
    let mut errors = Vec::from_iter(
        files
            .iter()
            .zip(&sums)
            .find_map(|(file, sums)| Some(format!("{}: {}", file.path.display(), sums.as_ref()?.mishap()?))),
    );
    locate::add_failed_requests(&mut errors);
    if !errors.is_empty() {
        return Err(errors.join("; "));
    }

    let whole = hash_of(&identities);
    let files =
        identities.into_iter().zip(sums).enumerate().filter_map(|(at, (it, sums))| Some((at, it, sums?))).collect();
    let line = Record { share, whole, files }.encode();
    let part =
        Part { part: share.index, parts: share.count, bytes: end - start, total_bytes: total, path: None, line: None };
    if folder == Path::new("-") {
        return Ok(Part { line: Some(line), ..part });
    }
    let path = folder.join(format!("{:05}-of-{:05}.{EXTENSION}", share.index, share.count));
    store::write(&path, line.into()).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    Ok(Part { path: Some(path.display().to_string()), ..part })
}
