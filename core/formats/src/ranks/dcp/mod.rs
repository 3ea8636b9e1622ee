//! `torch.distributed.checkpoint`, which FSDP writes: `.metadata`, and the chunks of each rank in `__R_N.distcp`.

mod chunks;
mod index;
pub(super) mod loose;
mod tree;

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use ckpt_audit_sdk::text::{grouped, list};
use ckpt_audit_sdk::{Dtype, Value};
use ckpt_audit_store as store;
use rayon::prelude::*;

use super::RankSet;
use super::joiner::{Joiner, renumbered};
use crate::pickle::{Budget, Input};
use crate::{Blob, Checkpoint, Fault, Format, shards, torch};
use chunks::{Contents, Wanted};
use index::{Index, Item};
use tree::{Key, Tree};

const METADATA: &str = ".metadata";

pub(super) fn is_file_name(name: &str) -> bool {
    name.ends_with(".distcp") || is_index_name(name)
}

/// Ranks that save without talking to each other write `__R.metadata` each.
fn is_index_name(name: &str) -> bool {
    let rank = name.strip_suffix(METADATA).map(|rank| rank.strip_prefix("__").unwrap_or(rank));
    rank.is_some_and(|rank| rank.bytes().all(|byte| byte.is_ascii_digit()))
}

/// A chunk means nothing without the index, so naming any of the files stands for the folder.
pub(super) fn open(set: &RankSet) -> Checkpoint {
    // A web server may have no listing.
    let listed: BTreeSet<_> = store::paths_in(&set.folder).chain(set.files.clone()).collect();
    let mut names: Vec<_> = listed.iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())).collect();
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    let has_one_index = names.iter().any(|name| name == METADATA);
    let is_index = |name: &&String| if has_one_index { *name == METADATA } else { is_index_name(name) };

    let mut index = Index::default();
    let mut indexes: Vec<_> =
        names.iter().filter(is_index).map(|name| read_index(set.folder.join(name), &mut index)).collect();
    let mut whole = Checkpoint::of_folder(&set.folder, Format::Distributed);
    if indexes.is_empty() {
        whole.observations.push(shards::missing(METADATA, 0));
        let cause = "it is hidden and is written last, so a copy left it out or the save did not finish";
        whole.unread.push(format!("the chunks cannot be read without {METADATA}; {cause}"));
    }
    if indexes.is_empty() || indexes.iter().any(Checkpoint::is_damaged) {
        whole.rank_files = indexes;
        return whole;
    }
    let unlisted = names.iter().filter(|name| name.ends_with(".distcp") && !index.files.contains(name));
    // A rank with nothing to save writes an empty file.
    let stale: Vec<_> =
        unlisted.filter(|name| store::entry(&set.folder.join(name)).is_ok_and(|it| it.version.size > 0)).collect();
    if !stale.is_empty() {
        whole.unread.push(format!("{METADATA} does not list {}", list(stale, 3)));
    }

    let found = read_chunks(&set.folder, &index, &mut whole);
    whole.rank_files.append(&mut indexes);
    let mut joiner = Joiner::new(whole);
    let metadata = join(&mut joiner, index.items, found);
    joiner.finish(metadata)
}

fn read_index(path: PathBuf, index: &mut Index) -> Checkpoint {
    Checkpoint::read_with(&path, |file, checkpoint| {
        checkpoint.format = Format::Distributed;
        crate::sniff::format_of(file, &path)?;
        let bytes = Blob::plain(0, file.size);
        index.add(&torch::unpickle(&mut Input::new(file, &bytes, 0), &mut Budget::for_index(file.size), checkpoint)?)
    })
}

/// For each chunk of each item: its place in the rank files and its contents, unless it is lost.
type Found = Vec<Vec<Option<(usize, Contents)>>>;

fn read_chunks(folder: &Path, index: &Index, whole: &mut Checkpoint) -> Found {
    let mut by_file = vec![Vec::new(); index.files.len()];
    for (item, Item { chunks, .. }) in index.items.iter().enumerate() {
        chunks.iter().enumerate().for_each(|(at, chunk)| by_file[chunk.file].push((chunk.bytes.start, item, at)));
    }
    let mut files: Vec<_> = index.files.iter().zip(by_file).collect();
    files.sort_by_key(|(name, _)| (name.len(), *name));
    let (present, absent): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|(name, _)| store::exists(&folder.join(name)));
    for (name, held) in absent.into_iter().take(1000) {
        let tensors = held.chunk_by(|a, b| a.1 == b.1).filter(|same| index.items[same[0].1].tensor.is_some());
        whole.observations.push(shards::missing(name, tensors.count() as u64));
    }

    let read = |(name, mut held): (&String, Vec<(u64, usize, usize)>)| {
        held.sort_unstable();
        let wanted = |&(_, item, at): &(u64, usize, usize)| Wanted {
            name: &index.items[item].name,
            bytes: index.items[item].chunks[at].bytes.clone(),
        };
        (chunks::read(&folder.join(name), &held.iter().map(wanted).collect::<Vec<_>>()), held)
    };
    let mut found: Found = index.items.iter().map(|item| item.chunks.iter().map(|_| None).collect()).collect();
    for ((file, contents), held) in present.into_par_iter().map(read).collect::<Vec<_>>() {
        for (contents, (_, item, at)) in contents.into_iter().zip(held) {
            found[item][at] = contents.map(|contents| (whole.rank_files.len(), contents));
        }
        whole.rank_files.push(file);
    }
    found
}

fn join(joiner: &mut Joiner, mut items: Vec<Item>, found: Found) -> Result<Value, Fault> {
    let mut tree = Tree::default();
    tree::unflatten_optimizers(items.iter_mut().map(|item| &mut item.path), &mut tree);
    let mut first_problem = None;
    for (item, found) in items.iter().zip(found) {
        let name = item.path.iter().map(Key::to_string).collect::<Vec<_>>().join("/");
        let is_plain = |contents: &Contents| contents.root == Value::Tensor(0) && contents.tensors.len() == 1;
        let value = match &item.tensor {
            Some((dtype, shape)) if found.iter().flatten().all(|(_, contents)| is_plain(contents)) => {
                let (tensor, problem) = join_tensor(joiner, name, (*dtype, shape), item, &found)?;
                first_problem = first_problem.or(problem);
                Value::Tensor(tensor)
            }
            // Any other object, or a tensor subclass whose chunks are several tensors each.
            _ => {
                let mut objects = Vec::new();
                for (at, found) in found.iter().enumerate() {
                    let prefix = if item.chunks.len() > 1 { format!("{name}/{at}") } else { name.clone() };
                    objects.push(found.as_ref().map_or(Ok(Value::Null), |found| adopt(joiner, &prefix, found))?);
                }
                if objects.len() == 1 { objects.remove(0) } else { Value::List(objects) }
            }
        };
        tree.set(&item.path, value);
    }
    joiner.whole.observations.extend(first_problem.map(Into::into));
    Ok(tree.into_value())
}

/// Gives the tensor's index, and any way in which its chunks contradict the index.
fn join_tensor(
    joiner: &mut Joiner,
    name: String,
    (listed, shape): (Dtype, &[u64]),
    item: &Item,
    found: &[Option<(usize, Contents)>],
) -> Result<(usize, Option<Fault>), Fault> {
    let dtype = found.iter().flatten().next().map_or(listed, |(_, contents)| contents.tensors[0].dtype);
    let tensor = joiner.tensor(name, dtype, shape, None)?;
    let covered = item.chunks.iter().fold(0u64, |sum, chunk| sum.saturating_add(chunk.sizes.iter().product()));
    let numel = shape.iter().product();
    if covered != numel {
        let (covered, numel) = (grouped(covered), grouped(numel));
        let cause = format!("the chunks of {} hold {covered} elements, and its shape has {numel}", item.name);
        return Ok((tensor, Some(Fault::Malformed(cause))));
    }
    if !tiles(shape, item.chunks.iter().map(|chunk| (&chunk.origin[..], &chunk.sizes[..]))) {
        return Ok((tensor, Some(Fault::malformed(format!("the chunks of {} overlap", item.name)))));
    }
    let mut problem = None;
    for (chunk, found) in item.chunks.iter().zip(found) {
        let Some((file, Contents { tensors, .. })) = found else { continue };
        if (tensors[0].dtype, &tensors[0].shape) == (dtype, &chunk.sizes) {
            joiner.part(tensor, chunk.origin.clone(), *file, &tensors[0])?;
        } else {
            let (file, stored) = (joiner.whole.rank_files[*file].name(), &tensors[0]);
            problem = Some(Fault::malformed(format!(
                "{METADATA} lists a chunk of {} as {dtype} {:?}, but {file} holds {} {:?}",
                item.name, chunk.sizes, stored.dtype, stored.shape
            )));
        }
    }
    Ok((tensor, problem))
}

/// Whether the chunks cover each element once. Comparing each pair would be too slow for thousands of ranks, so each
/// element gets a pseudo-random weight, and the chunks must weigh what the tensor does.
fn tiles<'a>(shape: &[u64], boxes: impl Iterator<Item = (&'a [u64], &'a [u64])>) -> bool {
    let weigh = |origin: &[u64], sizes: &[u64]| {
        // Summed over a box, the product of its coordinates' weights is a product of one difference for each dimension.
        let before =
            |dim: usize, coordinate: u64| BuildHasherDefault::<DefaultHasher>::default().hash_one((dim, coordinate));
        let spans = origin.iter().zip(sizes).enumerate();
        spans.fold(1u64, |weight, (dim, (&at, size))| {
            weight.wrapping_mul(before(dim, at + size).wrapping_sub(before(dim, at)))
        })
    };
    let total = boxes.fold(0u64, |sum, (origin, sizes)| sum.wrapping_add(weigh(origin, sizes)));
    shape.contains(&0) || total == weigh(&vec![0; shape.len()], shape)
}

/// An object, with each of its tensors listed under `prefix`.
fn adopt(joiner: &mut Joiner, prefix: &str, (file, contents): &(usize, Contents)) -> Result<Value, Fault> {
    let first = joiner.whole.tensors.len();
    for stored in &contents.tensors {
        let is_root = matches!(contents.root, Value::Tensor(_)) && stored.name == "tensor";
        joiner.copy(if is_root { prefix.to_owned() } else { format!("{prefix}/{}", stored.name) }, *file, stored)?;
    }
    renumbered(&contents.root, &mut |index| Ok(first + index))
}
