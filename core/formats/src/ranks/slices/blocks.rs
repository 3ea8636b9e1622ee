//! Moves the parts of a slice to their places in the whole tensor.

use crate::{Checkpoint, StoredTensor, View};

/// A box of a slice's elements, and where it lies in the whole.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Block {
    pub from: Vec<u64>,
    pub sizes: Vec<u64>,
    pub to: Vec<u64>,
}

impl Block {
    pub fn all(shape: &[u64], to: Vec<u64>) -> Self {
        Self { from: vec![0; shape.len()], sizes: shape.to_vec(), to }
    }

    /// What each of the slice's parts holds of it: an origin in the whole, a rank file, and a fragment of that.
    pub fn parts(&self, holder: &Checkpoint, slice: &StoredTensor) -> Vec<(Vec<u64>, usize, StoredTensor)> {
        let mut found = Vec::new();
        for part in &slice.parts {
            let fragment = holder.fragment(part);
            let boxes = match part.origin.len() == slice.shape.len() {
                true => vec![(part.origin.clone(), fragment.clone())],
                false => boxes_of(&slice.shape, part.origin[0], fragment),
            };
            let clipped = boxes.into_iter().filter_map(|(origin, fragment)| self.clip(&origin, fragment));
            found.extend(clipped.map(|(origin, fragment)| (origin, part.file, fragment)));
        }
        found
    }

    fn clip(&self, origin: &[u64], mut fragment: StoredTensor) -> Option<(Vec<u64>, StoredTensor)> {
        let mut placed = Vec::new();
        for (dim, &at) in origin.iter().enumerate() {
            let start = at.max(self.from[dim]);
            let end = (at + fragment.shape[dim]).min(self.from[dim] + self.sizes[dim]);
            fragment.shape[dim] = end.checked_sub(start).filter(|&size| size > 0)?;
            fragment.view.iter_mut().for_each(|view| view.offset += (start - at) * view.strides[dim]);
            placed.push(self.to[dim] + start - self.from[dim]);
        }
        Some((placed, fragment))
    }
}

/// A dense run of elements in row-major order, as boxes: the end of a row, whole rows, and the start of one.
fn boxes_of(shape: &[u64], first: u64, run: &StoredTensor) -> Vec<(Vec<u64>, StoredTensor)> {
    let (strides, end) = (View::row_major(0, shape).strides, first + run.numel());
    let (mut boxes, mut next) = (Vec::new(), first);
    while next < end {
        let origin: Vec<_> = strides.iter().zip(shape).map(|(stride, size)| next / stride % size).collect();
        let mut sizes = vec![1; shape.len()];
        if let Some(dim) = strides.iter().position(|&stride| next.is_multiple_of(stride) && stride <= end - next) {
            sizes[dim..].copy_from_slice(&shape[dim..]);
            sizes[dim] = ((end - next) / strides[dim]).min(shape[dim] - origin[dim]);
        }
        let view =
            run.view.as_ref().map(|it| View { offset: it.offset + next - first, strides: strides.clone(), ..*it });
        next += sizes.iter().product::<u64>();
        boxes.push((origin, StoredTensor { dtype: run.dtype, shape: sizes, view, ..StoredTensor::default() }));
    }
    boxes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_boxes_of_any_run_hold_its_elements_in_order() {
        let (shape, strides) = ([3, 1, 2, 4], [8, 8, 4, 1]);
        for (first, end) in (0..24).flat_map(|first| (first + 1..=24).map(move |end| (first, end))) {
            let run =
                StoredTensor { shape: vec![end - first], view: Some(View::row_major(0, &[1])), ..Default::default() };
            let mut next = first;
            for (origin, fragment) in boxes_of(&shape, first, &run) {
                let view = fragment.view.as_ref().unwrap();
                assert_eq!(origin.iter().zip(strides).map(|(at, stride)| at * stride).sum::<u64>(), next);
                assert_eq!((view.offset, view.span(&fragment.shape)), (next - first, Some(fragment.numel())));
                assert!((0..4).all(|dim| origin[dim] + fragment.shape[dim] <= shape[dim]));
                next += fragment.numel();
            }
            assert_eq!(next, end);
        }
    }
}
