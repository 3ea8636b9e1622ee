//! Tensors and their views. Shapes that do not fit are the caller's mistake, and panic.

use std::ops::Range;
use std::rc::Rc;

use crate::backend::Buffer;
use crate::formulas::Same;
use crate::layout::Layout;
use crate::{Device, Formula, Later, Precision, Result, Unrounded};

/// A view of memory on a device. Clones and views share that memory.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) buffer: Buffer,
    pub(crate) layout: Layout,
    precision: Precision,
    device: Device,
}

impl Tensor {
    pub(crate) fn over(buffer: Buffer, shape: &[usize], precision: Precision, device: &Device) -> Self {
        Self { buffer, layout: Layout::contiguous(shape, 0), precision, device: device.clone() }
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The shape of a tensor of `N` dimensions.
    pub fn sizes<const N: usize>(&self) -> [usize; N] {
        self.shape().try_into().expect("the tensor has as many dimensions")
    }

    pub fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// What all of its values have been rounded to.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn shares_memory(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.buffer, &other.buffer)
    }

    fn view(&self, change: impl FnOnce(&mut Layout)) -> Self {
        let mut view = self.clone();
        change(&mut view.layout);
        view
    }

    pub fn narrow(&self, dimension: usize, part: Range<usize>) -> Self {
        assert!(part.start <= part.end && part.end <= self.shape()[dimension], "{part:?} of {:?}", self.shape());
        self.view(|layout| {
            layout.offset += part.start * layout.strides[dimension];
            layout.shape[dimension] = part.len();
        })
    }

    /// One place along the first dimension, without that dimension.
    pub fn get(&self, place: usize) -> Self {
        self.narrow(0, place..place + 1).view(|layout| _ = (layout.shape.remove(0), layout.strides.remove(0)))
    }

    /// With one more dimension, of size 1, at this place.
    pub fn unsqueeze(&self, dimension: usize) -> Self {
        self.view(|layout| _ = (layout.shape.insert(dimension, 1), layout.strides.insert(dimension, 0)))
    }

    /// With a dimension of size 1 repeated. It is not to be written to.
    pub fn repeat(&self, dimension: usize, times: usize) -> Self {
        assert_eq!(self.shape()[dimension], 1);
        self.view(|layout| (layout.shape[dimension], layout.strides[dimension]) = (times, 0))
    }

    pub fn transpose(&self, one: usize, other: usize) -> Self {
        self.view(|layout| _ = (layout.shape.swap(one, other), layout.strides.swap(one, other)))
    }

    /// With its last two dimensions exchanged.
    pub fn t(&self) -> Self {
        self.transpose(self.shape().len() - 2, self.shape().len() - 1)
    }

    /// A view if it is contiguous, and otherwise a copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        assert_eq!(self.count(), shape.iter().product::<usize>(), "{:?} as {shape:?}", self.shape());
        let whole = if self.layout.is_contiguous() { self.clone() } else { self.copy()? };
        Ok(whole.view(|layout| *layout = Layout::contiguous(shape, layout.offset)))
    }

    /// A contiguous tensor that shares its memory with nothing.
    pub fn copy(&self) -> Result<Self> {
        Same {}.of([self]).rounded(self.precision)
    }

    /// Rounded to `precision`, which copies nothing if that would change nothing.
    pub fn rounded(&self, precision: Precision) -> Result<Self> {
        Unrounded::from(self).rounded(precision)
    }

    /// Writes these values over those of a view of other memory.
    pub fn copy_to(&self, target: &Self) -> Result<()> {
        Same {}.of([self]).round_into(target)
    }

    /// One or more tensors, end to end along a dimension.
    pub fn join(parts: &[Self], dimension: usize) -> Result<Self> {
        let [first, _, ..] = parts else { return Ok(parts[0].clone()) };
        let mut shape = first.shape().to_vec();
        shape[dimension] = parts.iter().map(|part| part.shape()[dimension]).sum();
        let precision = parts.iter().map(Self::precision).fold(first.precision, Precision::promote);
        let (whole, mut start) = (first.device.blank(&shape, precision)?, 0);
        for part in parts {
            let end = start + part.shape()[dimension];
            part.copy_to(&whole.narrow(dimension, start..end))?;
            start = end;
        }
        Ok(whole)
    }

    /// The matrix product, or with a first dimension on both, one for each place along it.
    pub fn times(&self, right: &Self) -> Unrounded {
        Unrounded::product(self, right)
    }

    /// The sum over the rows of a matrix, as one row.
    pub fn column_sums(&self) -> Result<Unrounded> {
        Ok(self.device.full(&[1, self.sizes::<2>()[0]], 1.0)?.times(self))
    }

    /// These rows of a matrix, and zeros for a `None`.
    pub fn gather(&self, rows: &[Option<usize>]) -> Result<Self> {
        let pairs: Vec<_> = rows.iter().enumerate().filter_map(|(to, from)| Some((to, (*from)?))).collect();
        let result = self.device.zeros(&[rows.len(), self.sizes::<2>()[1]], self.precision)?;
        self.add_rows(&pairs, &result).map(|()| result)
    }

    /// Adds each row of a matrix, in order, to the row of `target` at its place, if it has one. The target is
    /// contiguous, and other memory.
    pub fn scatter_add(&self, places: &[Option<usize>], target: &Self) -> Result<()> {
        let mut pairs: Vec<_> = places.iter().enumerate().filter_map(|(from, to)| Some(((*to)?, from))).collect();
        pairs.sort_unstable();
        self.add_rows(&pairs, target)
    }

    /// Takes sorted pairs of a row of the target and a row of this matrix.
    fn add_rows(&self, pairs: &[(usize, usize)], target: &Self) -> Result<()> {
        let ([rows, width], [height, target_width]) = (self.sizes(), target.sizes());
        assert!(width == target_width && target.layout.is_contiguous() && !target.shares_memory(self));
        assert!(pairs.iter().all(|&(to, from)| to < height && from < rows));
        if pairs.is_empty() || width == 0 {
            return Ok(());
        }
        let starts: Vec<_> = (0..=height).map(|row| pairs.partition_point(|pair| pair.0 < row)).collect();
        let listed: Vec<_> = pairs.iter().map(|pair| pair.1).collect();
        self.device.backend.add_rows(&self.reshape(&[rows, width])?, &starts, &listed, target)
    }

    /// Its greatest magnitude is the `peak` of these figures.
    pub fn measure(&self) -> Result<Later> {
        Ok(Unrounded::from(self).measured(self.precision)?.1)
    }

    /// Its values in order. It waits for the device.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        match self.count() {
            0 => Ok(Vec::new()),
            count => self.device.backend.download(&self.reshape(&[count])?),
        }
    }
}
