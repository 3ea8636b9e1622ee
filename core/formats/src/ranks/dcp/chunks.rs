//! A `.distcp` file: one whole `torch.save` archive after another, with nothing to say where each begins. In its
//! other variant, one safetensors file with all the tensors follows the archives of the other items.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;

use ckpt_audit_sdk::{Observation, Observed, Value};

use crate::pickle::Budget;
use crate::{Checkpoint, Fault, Format, OpenFile, StoredTensor, limits, safetensors, sniff, torch, zip};

/// About what an archive has on either side of its one tensor.
const HEADERS: u64 = 2048;

/// The item that some bytes belong to.
pub(super) struct Wanted<'a> {
    pub name: &'a str,
    pub bytes: Range<u64>,
}

/// The object in one archive. Its tensors' views are into the blobs of the whole file.
pub(super) struct Contents {
    pub root: Value,
    pub tensors: Vec<StoredTensor>,
}

/// Gives the contents of each range that could be read. The ranges are in order of their starts.
pub(super) fn read(path: &Path, wanted: &[Wanted]) -> (Checkpoint, Vec<Option<Contents>>) {
    let mut contents = Vec::new();
    let mut checkpoint = Checkpoint::read_with(path, |file, checkpoint| {
        checkpoint.format = Format::Distributed;
        // The index gives each of those tensors the offset of their one header.
        let last = wanted.last().map_or(0, |last| last.bytes.start);
        let together = wanted.iter().rev().take_while(|wanted| wanted.bytes.start == last).count();
        let has_header = matches!(file.bytes(last, 9)?[..], [_, _, _, _, 0, 0, 0, 0, b'{']);
        let is_cut_before = together > 1 && file.size < last.saturating_add(9);
        let (wanted, tensors) = wanted.split_at(wanted.len() - if has_header || is_cut_before { together } else { 0 });
        if let Some([first, second]) = wanted.array_windows().find(|[a, b]| a.bytes.end > b.bytes.start) {
            return Err(Fault::malformed(format!(".metadata gives {} and {} the same bytes", first.name, second.name)));
        }
        let (mut budget, mut globals, mut first_fault) = (Budget::default(), BTreeMap::new(), None);
        let ends = |Wanted { bytes, .. }: &Wanted| {
            [bytes.start..bytes.start.saturating_add(HEADERS), bytes.end.saturating_sub(HEADERS)..bytes.end]
        };
        for Wanted { name, bytes } in
            file.fetching_ahead(wanted, ends).take_while(|wanted| wanted.bytes.end <= file.size)
        {
            let mut archive = Checkpoint::default();
            archive.size = bytes.end - bytes.start;
            let outcome = read_archive(file, bytes, &mut budget, &mut archive).err().map(Observation::from);
            for mut seen in std::mem::take(&mut archive.observations).into_iter().chain(outcome) {
                if seen.kind == Observed::PickleGlobal {
                    let calls = std::mem::take(&mut seen.amount);
                    globals.entry(seen.subject.clone()).or_insert(seen).amount += calls;
                } else if first_fault.is_none() {
                    seen.detail = format!("in the chunk of {name} at byte {}, {}", bytes.start, seen.detail);
                    first_fault = Some(seen);
                }
            }
            contents.push(keep(archive, name, checkpoint));
        }
        checkpoint.observations.extend(globals.into_values().chain(first_fault));
        if has_header && contents.len() == wanted.len() {
            return read_tensors(file, last, tensors, checkpoint, &mut contents);
        }
        match wanted.iter().chain(tensors).map(|it| it.bytes.end.saturating_sub(file.size)).max().unwrap_or(0) {
            0 => Ok(()),
            _ if let Err(other @ Fault::NotACheckpoint(_)) = sniff::format_of(file, path) => Err(other),
            missing => Err(Fault::truncated(missing, ".metadata lists more data than it holds")),
        }
    });
    checkpoint.rank = checkpoint.name().strip_prefix("__").and_then(|name| name.split(['_', '.']).next()?.parse().ok());
    (checkpoint, contents)
}

fn read_tensors(
    file: &OpenFile,
    start: u64,
    wanted: &[Wanted],
    checkpoint: &mut Checkpoint,
    contents: &mut Vec<Option<Contents>>,
) -> Result<(), Fault> {
    let read = safetensors::read(file, start, checkpoint);
    let mut held: HashMap<_, _> = checkpoint.tensors.drain(..).map(|tensor| (tensor.name.clone(), tensor)).collect();
    let lacking = wanted.iter().find(|wanted| !held.contains_key(wanted.name));
    let alone = |tensor| Contents { root: Value::Tensor(0), tensors: vec![tensor] };
    contents.extend(wanted.iter().map(|wanted| held.remove(wanted.name).map(alone)));
    read.and(lacking.map_or(Ok(()), |it| Err(Fault::malformed(format!(".metadata lists {}, which it lacks", it.name)))))
}

fn read_archive(
    file: &OpenFile,
    bytes: &Range<u64>,
    budget: &mut Budget,
    archive: &mut Checkpoint,
) -> Result<(), Fault> {
    if !zip::has_end_record(file, bytes)? {
        return Err(Fault::malformed("no archive is where .metadata says"));
    }
    let entries = zip::entries(file, bytes.clone())?;
    let root = torch::archive_root(&entries).ok_or_else(|| Fault::malformed("the archive has no data.pkl"))?;
    archive.blobs = entries;
    limits::check_work(archive).inspect_err(|_| archive.forget_contents())?;
    torch::read_archive(file, &root, budget, archive).inspect_err(|_| archive.forget_contents())?;
    budget.charge(archive.blobs.len() as u64 * 64)
}

/// Moves the blobs that matter to the file's checkpoint. An archive also has half a dozen entries of a few bytes.
fn keep(archive: Checkpoint, name: &str, file: &mut Checkpoint) -> Option<Contents> {
    let Checkpoint { metadata: root, mut tensors, blobs, .. } = archive;
    let mut is_kept: Vec<_> = blobs.iter().map(|blob| blob.name.ends_with("data.pkl")).collect();
    if root.is_null() && !is_kept.contains(&true) {
        return None;
    }
    tensors.iter().filter_map(|tensor| tensor.view.as_ref()).for_each(|view| is_kept[view.blob] = true);
    let mut places = Vec::new();
    for (mut blob, is_kept) in blobs.into_iter().zip(is_kept) {
        places.push(file.blobs.len());
        if is_kept {
            blob.name = format!("{} of {}", blob.name, &name[..name.floor_char_boundary(200)]);
            file.blobs.push(blob);
        }
    }
    tensors.iter_mut().filter_map(|tensor| tensor.view.as_mut()).for_each(|view| view.blob = places[view.blob]);
    Some(Contents { root, tensors })
}
