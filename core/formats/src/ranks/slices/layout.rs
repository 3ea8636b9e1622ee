//! Where each rank's slice of one tensor lies in the whole. Slices that lie in the same place are copies.

use super::blocks::Block;
use super::cuts::Cut;
use crate::{StoredTensor, checkpoint};

pub struct Layout {
    pub shape: Vec<u64>,
    /// For each slice.
    pub blocks: Vec<Vec<Block>>,
    /// Whether copies that differ are a fault.
    pub is_strict: bool,
}

impl Layout {
    pub fn copies(slices: &[&StoredTensor], is_strict: bool) -> Self {
        let shape = slices[0].shape.clone();
        Self { blocks: vec![vec![Block::all(&shape, vec![0; shape.len()])]; slices.len()], shape, is_strict }
    }

    /// DTensors say where they lie. A mesh of fewer than all `ranks` has twins, which may hold other layers or experts.
    pub fn of_shards(slices: &[&StoredTensor], ranks: u64) -> Option<Self> {
        let first = slices[0].shard.as_ref()?;
        let block = |slice: &&StoredTensor| {
            let shard = slice.shard.as_ref().filter(|it| (&it.whole, it.ranks) == (&first.whole, first.ranks))?;
            let is_empty = slice.numel() == 0 && shard.sizes.contains(&0);
            (is_empty || shard.sizes == slice.shape)
                .then(|| Vec::from_iter((!is_empty).then(|| Block::all(&shard.sizes, shard.origin.clone()))))
        };
        let blocks: Vec<_> = slices.iter().map(block).collect::<Option<_>>()?;
        let distinct = blocks.iter().flatten().collect::<std::collections::HashSet<_>>();
        let is_disjoint = distinct.iter().try_fold(0u64, |sum, it| sum.checked_add(it.sizes.iter().product()))?
            <= first.whole.iter().product();
        is_disjoint.then(|| Self { shape: first.whole.clone(), blocks, is_strict: first.ranks == ranks })
    }

    /// Each slice is the one at its place among `count`. One that is absent is taken to be as large as the first.
    pub fn of_cut(cut: Cut, slices: &[&StoredTensor], places: &[u64], count: u64) -> Option<Self> {
        let (dim, halves) = match cut {
            Cut::Along(dim) => (dim, 1),
            Cut::Halves => (0, 2),
            _ => return Some(Self::copies(slices, cut == Cut::Whole)),
        };
        let mut shape = slices[0].shape.clone();
        let mut sizes = vec![*shape.get(dim)?; count as usize];
        for (slice, &place) in slices.iter().zip(places) {
            *sizes.get_mut(place as usize)? = *slice.shape.get(dim)?;
        }
        let mut starts = vec![0u64];
        for (at, size) in sizes.iter().enumerate() {
            starts.push(starts[at].checked_add(*size)?);
        }
        let blocks_of = |(slice, &place): (&&StoredTensor, &u64)| {
            let mut own = slices[0].shape.clone();
            own[dim] = sizes[place as usize];
            (own == slice.shape && own[dim].is_multiple_of(halves)).then_some(())?;
            own[dim] /= halves;
            let half = |half: u64| {
                let mut block = Block::all(&own, vec![0; own.len()]);
                (block.from[dim], block.to[dim]) =
                    (half * own[dim], half * (starts[count as usize] / 2) + starts[place as usize] / halves);
                block
            };
            Some((0..halves).map(half).collect())
        };
        let blocks = slices.iter().zip(places).map(blocks_of).collect::<Option<_>>()?;
        shape[dim] = starts[count as usize];
        checkpoint::numel(&shape).map(|_| Self { shape, blocks, is_strict: true })
    }
}
