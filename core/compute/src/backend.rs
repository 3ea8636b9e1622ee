//! What a device has to do. Views, shapes and broadcasting are worked out before it is asked.

use std::any::Any;
use std::rc::Rc;

use crate::later::Answer;
use crate::layout::Walk;
use crate::{Precision, Program, Result, Tensor, Values};

/// A back end's own kind of memory.
pub(crate) type Buffer = Rc<dyn Any>;

/// Nothing here is given an empty tensor. Whatever is stored is rounded to its tensor's precision.
pub(crate) trait Backend {
    fn name(&self) -> String;
    fn is_gpu(&self) -> bool;
    fn free_memory(&self) -> Option<u64>;
    /// The bytes that one value takes.
    fn size_of(&self, precision: Precision) -> usize;

    fn allocate(&self, count: usize, precision: Precision, zeroed: bool) -> Result<Buffer>;
    /// Fills a new tensor.
    fn upload(&self, values: &Values, target: &Tensor) -> Result<()>;
    /// Takes a contiguous tensor.
    fn download(&self, tensor: &Tensor) -> Result<Vec<f32>>;
    /// Gives every [`Answer`] so far its figures.
    fn wait(&self) -> Result<()>;

    /// Runs a formula, which is also how a view is copied or cast.
    fn map(&self, job: &Map) -> Result<Answer>;
    /// Adds to row `r` of `result`, in order, the rows of `source` in `listed[starts[r]..starts[r + 1]]`, and then
    /// rounds. Both are contiguous matrices.
    fn add_rows(&self, source: &Tensor, starts: &[usize], listed: &[usize], result: &Tensor) -> Result<()>;
    /// `[batch, rows, depth]` times `[batch, depth, columns]`, as a contiguous tensor's memory.
    fn product(&self, left: &Tensor, right: &Tensor, to: Precision, measures: bool) -> Result<(Buffer, Answer)>;
}

pub(crate) struct Map<'a> {
    pub program: &'a dyn Program,
    pub operands: &'a [Tensor],
    /// One for each result that is not a total; `None` is not stored. It may be the very operand in its place, and
    /// shares its memory with no other.
    pub results: &'a [Option<Tensor>],
    /// Whether the first result's peak and counts are wanted.
    pub measures: bool,
    /// With strides for the operands, and then for the results.
    pub walk: Walk,
}
