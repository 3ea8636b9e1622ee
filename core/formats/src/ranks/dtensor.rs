//! Files that each rank wrote with `torch.save`, of a state dict with DTensors in it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::slices::{self, MOST_RANKS, Slice};
use crate::{Checkpoint, Format, shards};

/// A file's path, around the number of the rank that wrote it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RankPattern {
    before: String,
    after: String,
}

impl RankPattern {
    /// The number that follows `rank`, in its name or its folder's, or else one that is its place in its mesh.
    pub fn of(file: &Checkpoint) -> Option<(Self, u64)> {
        let shard = file.tensors.iter().filter_map(|it| it.shard.as_ref()).max_by_key(|shard| shard.ranks)?;
        let path = file.path.to_str().filter(|_| shard.ranks > 1)?;
        let near = path.rmatch_indices('/').nth(1).map_or(0, |(at, _)| at);
        let starts = path.char_indices().rev().map(|(at, _)| at).take_while(|&at| at >= near);
        let number_at = |at: usize| {
            let (before, rest) = path.split_at(at);
            let after = rest.trim_start_matches(|c: char| c.is_ascii_digit());
            let rank = rest[..rest.len() - after.len()].parse::<u64>().ok().filter(|&rank| rank < MOST_RANKS)?;
            let pattern = Self { before: before.to_owned(), after: after.to_owned() };
            (!before.ends_with(|c: char| c.is_ascii_digit())).then_some((pattern, rank))
        };
        let numbers: Vec<_> = starts.filter_map(number_at).collect();
        let is_named =
            |(it, _): &&(Self, u64)| it.before.to_lowercase().trim_end_matches(['_', '-', '=', '.']).ends_with("rank");
        let is_own = |(it, rank): &&(Self, u64)| *rank == shard.place && !it.after.contains('/');
        numbers.iter().find(is_named).or_else(|| numbers.iter().find(is_own)).cloned()
    }

    pub fn path(&self, rank: &dyn std::fmt::Display) -> PathBuf {
        format!("{}{rank}{}", self.before, self.after).into()
    }

    /// Joins each rank's file. If `is_all_there_is`, an absent rank is lost. Otherwise the files are then given back.
    pub fn join(
        &self,
        mut files: Vec<(u64, Checkpoint)>,
        is_all_there_is: bool,
    ) -> Result<Checkpoint, Vec<Checkpoint>> {
        files.sort_by_key(|(rank, _)| *rank);
        let present: BTreeSet<_> = files.iter().map(|(rank, _)| *rank).collect();
        let meshes = files.iter().flat_map(|(_, file)| &file.tensors).filter_map(|it| Some(it.shard.as_ref()?.ranks));
        let world = meshes.chain(present.last().map(|last| last + 1)).max().unwrap_or(1).min(MOST_RANKS);
        let absent: Vec<_> = (0..world).filter(|rank| !present.contains(rank)).take(1000).collect();
        if !absent.is_empty() && !is_all_there_is {
            return Err(files.into_iter().map(|(_, file)| file).collect());
        }
        let mut holder = Checkpoint::of_folder(&self.path(&"*"), Format::DTensors);
        let digits = files[0].1.path.as_os_str().len().saturating_sub(self.before.len() + self.after.len());
        let folder =
            Path::new(&self.before).parent().filter(|_| !self.before.ends_with('/')).unwrap_or(self.before.as_ref());
        for path in absent.into_iter().map(|rank| self.path(&format!("{rank:0digits$}"))) {
            holder.observe(shards::missing(&path.strip_prefix(folder).unwrap_or(&path).to_string_lossy(), 0));
        }
        let label = |rank: u64| format!("rank_{rank}");
        let ranks: Vec<_> = files.iter().map(|(rank, _)| *rank).collect();
        files.iter_mut().for_each(|(rank, file)| file.rank = Some(*rank));
        let (holder, trees) = slices::hold(holder, files.into_iter().map(|(rank, file)| (label(rank), file)).collect());
        let slices: Vec<_> =
            ranks.into_iter().zip(trees).map(|(rank, tree)| Slice { label: label(rank), place: rank, tree }).collect();
        Ok(slices::join(holder, &slices, world))
    }

    /// The rank of any file whose path fits, such as one too damaged to show its DTensors.
    pub fn rank_of(&self, path: &Path) -> Option<u64> {
        let digits = path.to_str()?.strip_prefix(&self.before)?.strip_suffix(&self.after)?;
        digits.parse().ok().filter(|&rank| rank < MOST_RANKS && !digits.starts_with('+'))
    }
}
