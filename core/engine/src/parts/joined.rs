//! Adds up the parts, once they are known to be all there and of these very files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_scan::Sums;
use ckpt_audit_sdk::text::list;
use ckpt_audit_store::{self as store, OpenFile};
use rayon::prelude::*;

use super::record::{Identity, Record};
use super::{EXTENSION, Share, Sharing, files_of, hash_of, named_base};
use crate::discover::discover;
use crate::load::{Opened, open};
use crate::{Progress, Request};

const AGAIN: &str = "scan every part again, with the same paths and --base as the join";

/// What others found in each file, by its path and layout.
#[derive(Default)]
pub(crate) struct Joined(HashMap<PathBuf, Vec<(Identity, Sums)>>);

impl Joined {
    /// The sums of all that the request's paths hold, which is `checkpoints`.
    pub fn of(request: &Request, checkpoints: &[&Opened], progress: &dyn Progress) -> Result<Self, String> {
        let records = match &request.sharing {
            Sharing::Alone => return Ok(Self::default()),
            _ if checkpoints.is_empty() => return Ok(Self::default()),
            Sharing::Parts(folder) => read_folder(folder)?,
            Sharing::Cluster(cluster) => cluster.scan(request, progress)?,
        };
        let base = named_base(checkpoints, request)?;
        let files = files_of(checkpoints.iter().copied().chain(&base));
        let identities = files.iter().map(|file| Identity::of(file)).collect::<Result<Vec<_>, _>>()?;

        let (whole, mut sums) = (hash_of(&identities), vec![Sums::default(); files.len()]);
        for Record { share, whole: theirs, files: read } in records {
            for (place, identity, found) in read {
                if !identities.get(place).is_some_and(|ours| ours.is(&identity)) {
                    let is_known = identities.iter().any(|ours| ours.path == identity.path);
                    let cause = if is_known {
                        "is stale: the save has changed since it read"
                    } else {
                        "is of another save: it read"
                    };
                    return Err(format!("part {share} {cause} {}; {AGAIN}", identity.path.display()));
                }
                sums[place].append(found);
            }
            if theirs != whole {
                return Err(format!("part {share} is stale, or of another save: it saw other files; {AGAIN}"));
            }
        }
        let mut joined = Self::default();
        for ((file, identity), sums) in files.iter().zip(identities).zip(sums) {
            joined.0.entry(file.path.clone()).or_default().push((identity, sums));
        }
        Ok(joined)
    }

    /// The same, where the checkpoints were found in a wider folder than the workers are given.
    pub fn of_paths(request: &Request, progress: &dyn Progress) -> Result<Self, String> {
        let inputs = if let Sharing::Alone = request.sharing { Vec::new() } else { discover(&request.paths) };
        let checkpoints: Vec<_> = inputs.into_iter().flat_map(|mut input| open(&mut input)).collect();
        Self::of(request, &Vec::from_iter(&checkpoints), progress)
    }

    /// `None` for a file that was not shared out, or has changed since.
    pub fn sums_of(&self, file: &Checkpoint) -> Option<Sums> {
        let (known, now) = (self.0.get(&file.path)?, Identity::of(file).ok()?);
        known.iter().find(|(identity, _)| *identity == now).map(|(_, sums)| sums.clone())
    }
}

fn read_folder(folder: &Path) -> Result<Vec<Record>, String> {
    let failed = |path: &Path, cause: &dyn std::fmt::Display| format!("{}: {cause}", path.display());
    let folder = &store::admit(folder).map_err(|cause| failed(folder, &cause))?;
    let first_step = "write each with --part I/N --parts DIR first";
    let entries =
        store::list(folder).map_err(|error| failed(folder, &format!("no part is there ({error}); {first_step}")))?;
    let read = |path: PathBuf| {
        let bytes = OpenFile::open(&path).and_then(|file| file.bytes(0, file.size)).map_err(|it| failed(&path, &it))?;
        Record::decode(&bytes).map_err(|cause| failed(&path, &format!("{cause}; scan that part again")))
    };
    let is_part = |path: &PathBuf| path.extension().is_some_and(|end| end == EXTENSION);
    let paths = entries.into_par_iter().map(|(path, _)| path).filter(is_part);
    let mut records = store::with_readers(|| paths.map(read).collect::<Result<Vec<_>, _>>())?;
    records.sort_by_key(|record| record.share);
    records.dedup_by_key(|record| record.share);

    let counts = records.first().zip(records.last()).map(|(first, last)| (first.share.count, last.share.count));
    let cause = match counts {
        None => format!("no part is there; {first_step}"),
        Some((count, other)) if count != other => {
            format!("it holds parts out of {count} and parts out of {other}; give each scan a folder of its own")
        }
        Some((count, _)) => {
            let shares = (0..count.min(super::MOST_PARTS)).map(|index| Share { index, count });
            let missing: Vec<_> =
                shares.filter(|it| records.binary_search_by_key(it, |record| record.share).is_err()).collect();
            let Some(first) = missing.first() else { return Ok(records) };
            let verb = if missing.len() == 1 { "part {} is" } else { "parts {} are" }.replace("{}", &list(&missing, 6));
            format!("{verb} missing; scan each, as with --part {first}")
        }
    };
    Err(failed(folder, &cause))
}
