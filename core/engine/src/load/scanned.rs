//! Scans checkpoints, and lays them out as the tables that plugins see.

use std::collections::HashMap;
use std::path::Path;

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_scan::{Scanner, scan, workload};
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::text::{bytes, count};
use ckpt_audit_sdk::{File, Origin, Part, Stats, Tensor, Value};

use crate::Progress;
use crate::parts::Joined;

/// Files with their statistics.
#[derive(Clone, Debug, Default)]
pub(crate) struct Scanned {
    pub files: Vec<Checkpoint>,
    stats: Vec<Vec<Option<Stats>>>,
    /// For each file, those of the fragments in each of its rank files.
    fragment_stats: Vec<Vec<Vec<Option<Stats>>>>,
}

impl Scanned {
    pub fn new(
        mut files: Vec<Checkpoint>,
        label: &Path,
        scanner: &Scanner,
        joined: &Joined,
        progress: &dyn Progress,
    ) -> Result<Self, String> {
        // Rank files are scanned as files of their own, and then go back to their checkpoints.
        let counts: Vec<_> = files.iter().map(|file| file.rank_files.len()).collect();
        let rank_files: Vec<_> = files.iter_mut().flat_map(|file| std::mem::take(&mut file.rank_files)).collect();
        files.extend(rank_files);
        let known: Vec<_> = files.iter_mut().map(|file| Some(joined.sums_of(file)?.finish(file))).collect();
        let mut unread: Vec<_> =
            files.iter_mut().zip(&known).filter(|(_, it)| it.is_none()).map(|(it, _)| it).collect();
        progress.start(&format!("scanning {}", label.display()), unread.iter().map(|file| workload(file)).sum());
        let mut read = scan(&mut unread, scanner, &|bytes| progress.advance(bytes))?.into_iter();
        let mut stats: Vec<_> = known.into_iter().filter_map(|stats| stats.or_else(|| read.next())).collect();
        let mut ranks = files.split_off(counts.len()).into_iter().zip(stats.split_off(counts.len()));
        let mut fragment_stats = Vec::new();
        for ((file, stats), count) in files.iter_mut().zip(&mut stats).zip(counts) {
            let of_fragments: Vec<_>;
            (file.rank_files, of_fragments) = ranks.by_ref().take(count).unzip();
            if count > 0 {
                *stats = file.join_stats(&of_fragments);
            }
            fragment_stats.push(of_fragments);
        }
        Ok(Self { files, stats, fragment_stats })
    }

    /// Refuses a command that takes `bytes_each` for every tensor of these files, if there is no room for that.
    pub fn check_room(files: &[Checkpoint], label: &Path, bytes_each: u64) -> Result<(), String> {
        let tensors: u64 = files.iter().map(|file| file.tensors.len() as u64).sum();
        match ckpt_audit_compute::free_host_memory().filter(|&free| free < tensors * bytes_each) {
            None => Ok(()),
            Some(free) => Err(format!(
                "{}: listing {} would take about {} of memory, and {} is available; use a larger machine",
                label.display(),
                count(tensors, "tensor"),
                bytes(tensors * bytes_each),
                bytes(free)
            )),
        }
    }

    /// For a command that reads the values in its own way.
    pub fn unscanned(files: Vec<Checkpoint>) -> Self {
        let none = |files: &[Checkpoint]| files.iter().map(|file| vec![None; file.tensors.len()]).collect();
        Self { stats: none(&files), fragment_stats: files.iter().map(|file| none(&file.rank_files)).collect(), files }
    }

    /// The tables of a subject and, after it, its base. The recipe, what follows from it and the data are left for the
    /// caller.
    pub fn tables(&self, base: Option<&Self>) -> Tables {
        let mut tables = Tables::default();
        let files = self.files.iter().chain(base.iter().flat_map(|base| &base.files));
        tables.tensors.reserve(files.map(|file| file.tensors.len()).sum());
        self.add_to(&mut tables, Origin::Subject);
        base.into_iter().for_each(|base| base.add_to(&mut tables, Origin::Base));
        let mut first = 0;
        for (scanned, origin) in [(self, Origin::Subject)].into_iter().chain(base.map(|base| (base, Origin::Base))) {
            for (checkpoint, stats) in scanned.files.iter().zip(&scanned.fragment_stats) {
                add_rank_files(&mut tables, checkpoint, stats, first, origin);
                first += checkpoint.tensors.len();
            }
        }
        let observations = tables.files.iter_mut().flat_map(|file| &mut file.observations);
        observations.enumerate().for_each(|(id, seen)| seen.id = id);
        ckpt_audit_models::describe(&mut tables);
        ckpt_audit_models::link(&self.files, &mut tables);
        tables
    }

    fn add_to(&self, tables: &mut Tables, origin: Origin) {
        for (checkpoint, stats) in self.files.iter().zip(&self.stats) {
            let first = tables.tensors.len();
            let mut file = file_row(checkpoint, tables.files.len(), origin);
            renumber(&mut file.metadata, first);
            file.observations.iter_mut().flat_map(|seen| &mut seen.tensors).for_each(|index| *index += first);
            for (stored, stats) in checkpoint.tensors.iter().zip(stats) {
                let mut tensor = Tensor::default();
                (tensor.index, tensor.file, tensor.origin) = (tables.tensors.len(), file.index, origin);
                (tensor.name, tensor.dtype, tensor.shape) = (stored.name.clone(), stored.dtype, stored.shape.clone());
                (tensor.role, tensor.position, tensor.stats) =
                    (stored.role.unwrap_or_default(), stored.position, *stats);
                tables.tensors.push(tensor);
            }
            tables.files.push(file);
        }
    }
}

fn file_row(checkpoint: &Checkpoint, index: usize, origin: Origin) -> File {
    let mut file = File::default();
    (file.index, file.origin, file.size) = (index, origin, checkpoint.size);
    (file.path, file.format) = (checkpoint.path.display().to_string(), checkpoint.format.name().to_owned());
    (file.metadata, file.observations) = (checkpoint.metadata.clone(), checkpoint.observations.clone());
    let mut blobs = checkpoint.rank_files.iter().chain([checkpoint]).flat_map(|file| &file.blobs);
    file.has_checksums = blobs.any(|blob| blob.crc.is_some());
    file
}

/// Adds a row for each rank file of a checkpoint whose tensors begin at `first`, and gives those their parts.
/// The rows come after all others, so that a tensor's file is also its checkpoint's place in [`Scanned::files`].
fn add_rank_files(tables: &mut Tables, whole: &Checkpoint, stats: &[Vec<Option<Stats>>], first: usize, origin: Origin) {
    let first_file = tables.files.len();
    let mut owners = HashMap::new();
    for (stored, tensor) in whole.tensors.iter().zip(&mut tables.tensors[first..]) {
        for stored_part in &stored.parts {
            let (file, fragment) = (stored_part.file, stored_part.fragment);
            if whole.rank_files[file].is_damaged() {
                owners.insert((file, fragment), tensor.index);
            }
            let Some(stats) = stats[file][fragment] else { continue };
            let mut part = Part::default();
            (part.file, part.rank) = (first_file + file, whole.rank_files[file].rank);
            part.non_finite = if stored.is_numeric() { stats.non_finite() } else { 0 };
            tensor.parts.push(part);
        }
    }
    for (place, rank_file) in whole.rank_files.iter().enumerate() {
        let mut file = file_row(rank_file, first_file + place, origin);
        for seen in &mut file.observations {
            seen.tensors =
                seen.tensors.iter().filter_map(|&fragment| owners.get(&(place, fragment)).copied()).collect();
        }
        tables.files.push(file);
    }
}

/// Makes a file's tensor indices count from `first`.
fn renumber(value: &mut Value, first: usize) {
    match value {
        Value::Tensor(index) => *index += first,
        Value::List(items) => items.iter_mut().for_each(|item| renumber(item, first)),
        Value::Map(entries) => entries.iter_mut().for_each(|(_, item)| renumber(item, first)),
        _ => {}
    }
}
