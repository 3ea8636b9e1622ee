//! The size and direction of an update, against another.

use std::collections::BTreeMap;

use ckpt_audit_compute::formulas::Dots;
use ckpt_audit_compute::{Formula, Later, Tensor};

use crate::Result;

/// Weights whose update is judged together. A new LoRA's halves are apart: B's far larger update would hide A's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Others,
    LoraA,
    LoraB,
}

/// How each trainable parameter has moved.
pub struct Update(pub Vec<(Group, Tensor)>);

impl Update {
    pub fn against(&self, wanted: &Self) -> Result<Sums> {
        let pairs = self.0.iter().zip(&wanted.0).map(|((group, own), (_, wanted))| Sums::queue(*group, own, wanted));
        Sums::of(pairs.collect::<Result<_>>()?)
    }
}

/// For each group, the squared norms of an update and of the one that is wanted, and their dot product.
#[derive(Default)]
pub struct Sums(pub BTreeMap<Group, [f64; 3]>);

impl Sums {
    /// One tensor's part. Both are magnified, since the square of a small update would underflow.
    pub fn queue(group: Group, own: &Tensor, wanted: &Tensor) -> Result<(Group, Later)> {
        Ok((group, Dots { by: 65536.0 }.totals([own, wanted])?))
    }

    pub fn of(parts: Vec<(Group, Later)>) -> Result<Self> {
        let mut groups = BTreeMap::<_, [f64; 3]>::new();
        for (group, part) in parts {
            groups.entry(group).or_default().iter_mut().zip(part.get()?.totals).for_each(|(total, sum)| *total += sum);
        }
        Ok(Self(groups))
    }
}
