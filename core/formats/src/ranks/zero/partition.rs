//! Where each parameter of a group lies in the flat tensors of each rank.

use ckpt_audit_sdk::Value;

use crate::{StoredTensor, View, checkpoint, limits};

/// The most that DeepSpeed adds to align one rank's partition, with room to spare.
const ALIGNMENT: u64 = 256;

pub(super) struct Parameter<'a> {
    pub name: &'a str,
    pub shape: Vec<u64>,
    numel: u64,
    /// Where it begins: in the ranks' partitions laid end to end, or under stage 3 in each of them.
    start: u64,
}

pub(super) struct Partitioning<'a> {
    pub parameters: Vec<Parameter<'a>>,
    world: u64,
    /// Stage 3 splits each parameter over all ranks. The others split the group, wherever the cuts fall.
    splits_each: bool,
    /// The length of one rank's partition.
    length: u64,
    /// Where the last parameter ends.
    end: u64,
}

impl<'a> Partitioning<'a> {
    /// Stage 3: each parameter takes the same room on every rank, and is padded at its end.
    pub fn of_each(shapes: &'a [(String, Value)], world: u64) -> Option<Self> {
        let (parameters, end) = lay_out(shapes, |_, numel| Some(numel.div_ceil(world)))?;
        Some(Self { parameters, world, splits_each: true, length: end, end })
    }

    /// Stages 1 and 2, where `paddings` follow the parameters and each rank has `length` elements of the whole.
    pub fn of_group(shapes: &'a [(String, Value)], paddings: &[Value], world: u64, length: u64) -> Option<Self> {
        let padding = |index: usize| paddings.get(index).and_then(Value::as_u64).unwrap_or(0);
        let (parameters, padded) = lay_out(shapes, |index, numel| numel.checked_add(padding(index)))?;
        let end = parameters.last().map_or(0, |last| last.start + last.numel);
        let room = length.checked_mul(world)?;
        let fits = room >= end && room.saturating_sub(padded) / world <= ALIGNMENT;
        fits.then_some(Self { parameters, world, splits_each: false, length, end })
    }

    /// Whether a tensor is one rank's partition. Masters are saved without the padding at their end.
    pub fn fits(&self, rank: u64, flat: &StoredTensor) -> bool {
        let before = if self.splits_each { 0 } else { rank.saturating_mul(self.length) };
        let least = self.end.saturating_sub(before).min(self.length);
        let is_dense = flat.view.as_ref().is_none_or(|view| view.strides == [1] || flat.numel() <= 1);
        rank < self.world && is_dense && matches!(flat.shape[..], [length] if (least..=self.length).contains(&length))
    }

    /// What a partition that fits holds of a parameter, and where in the parameter that begins.
    pub fn fragment(&self, parameter: &Parameter, rank: u64, flat: &StoredTensor) -> (u64, StoredTensor) {
        let (origin, from, room) = if self.splits_each {
            let share = parameter.numel.div_ceil(self.world);
            (rank * share, parameter.start, share)
        } else {
            let before = rank * self.length;
            let from = parameter.start.saturating_sub(before).min(self.length);
            (before.saturating_sub(parameter.start), from, self.length - from)
        };
        let view =
            flat.view.as_ref().map(|view| View { offset: view.offset.saturating_add(from), strides: vec![1], ..*view });
        let shape = vec![room.min(parameter.numel.saturating_sub(origin))];
        (origin, StoredTensor { dtype: flat.dtype, shape, view, ..StoredTensor::default() })
    }
}

fn lay_out(
    shapes: &[(String, Value)],
    room_for: impl Fn(usize, u64) -> Option<u64>,
) -> Option<(Vec<Parameter<'_>>, u64)> {
    let (mut parameters, mut start) = (Vec::new(), 0u64);
    for (index, (name, shape)) in shapes.iter().enumerate() {
        let Value::List(sizes) = shape else { return None };
        let shape: Vec<u64> = sizes.iter().map(Value::as_u64).collect::<Option<_>>()?;
        let numel = checkpoint::numel(&shape).filter(|_| shape.len() <= limits::DIMENSIONS)?;
        parameters.push(Parameter { name, shape, numel, start });
        start = start.checked_add(room_for(index, numel)?)?;
    }
    Some((parameters, start))
}
