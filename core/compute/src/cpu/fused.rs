//! Shares a formula's rows among the cores.

use std::array::from_fn;

use candle_core::backend::BackendStorage;
use rayon::prelude::*;

use super::span::{Source, Span};
use super::{layout, storage, values, values_mut};
use crate::backend::Map;
use crate::formula::MOST_KEPT;
use crate::layout::Walk;
use crate::unrounded::run;
use crate::{Fate, Figures, Precision, Result, Tensor};

/// Values for each parallel task.
const TASK: usize = 1 << 15;
/// The most values that are summed in float32, unless a whole row is.
const SPAN: usize = 1 << 11;

pub fn map(job: &Map) -> Result<Figures> {
    let is_strided = |at: usize| job.walk.step(at) > 1;
    let is_scattered = |result: &Tensor| !result.layout.is_contiguous();
    if !(0..job.operands.len()).any(is_strided) && !job.results.iter().flatten().any(is_scattered) {
        return Ok(in_parallel(job));
    }
    // Vectors need their values side by side, and tasks need parts of a result that do not interleave.
    let blank = |like: &Tensor| like.device().blank(like.shape(), like.precision());
    let gathered = |(at, operand): (usize, &Tensor)| {
        if !is_strided(at) {
            return Ok(operand.clone());
        }
        let copy = blank(operand)?;
        storage(operand).borrow().copy_strided_src(&mut storage(&copy).borrow_mut(), 0, &layout(operand))?;
        Ok(copy)
    };
    let operands = job.operands.iter().enumerate().map(gathered).collect::<Result<Vec<_>>>()?;
    let dense = |result: &Tensor| if is_scattered(result) { blank(result) } else { Ok(result.clone()) };
    let results = job.results.iter().map(|it| it.as_ref().map(dense).transpose()).collect::<Result<Vec<_>>>()?;
    let figures = run(job.program, &operands, &results, job.measures)?.get()?;
    let pairs = results.iter().flatten().zip(job.results.iter().flatten());
    pairs.filter(|(_, target)| is_scattered(target)).for_each(|(dense, target)| scatter(dense, target));
    Ok(figures)
}

fn scatter(dense: &Tensor, target: &Tensor) {
    let walk = Walk::new(target.shape(), [Some(&target.layout)].into_iter(), false);
    let (from, mut to) = (values(dense), values_mut(target));
    for (row, values) in from.chunks(walk.width()).enumerate() {
        let places = &mut to[walk.start(0, row)..];
        match walk.step(0) {
            0 | 1 => places[..values.len()].copy_from_slice(values),
            step => places.iter_mut().step_by(step).zip(values).for_each(|(place, value)| *place = *value),
        }
    }
}

/// Takes contiguous results, and operands whose rows are contiguous or one value.
fn in_parallel(&Map { program, operands, results, measures, ref walk }: &Map) -> Figures {
    let (width, count, fates) = (walk.width(), operands[0].count(), program.fates());
    let (task, longest) = if program.folds_rows() { (TASK.next_multiple_of(width), width) } else { (TASK, SPAN) };
    // How many of a result's values there are for so many of the first operand's.
    let share = |at: usize, values: usize| if fates[at] == Fate::Each { values } else { values / width };

    let result = |at: usize| results.get(at).and_then(Option::as_ref);
    let is_in_place = |at: usize| result(at).is_some_and(|result| result.shares_memory(&operands[at]));
    let read: Vec<_> = (0..operands.len()).map(|at| (!is_in_place(at)).then(|| values(&operands[at]))).collect();
    let read: Vec<_> = read.iter().map(Option::as_deref).collect();
    let mut written: [_; MOST_KEPT] = from_fn(|at| result(at).map(values_mut));
    let mut at = 0..;
    let mut chunks = written.each_mut().map(|values| {
        let at = at.next().unwrap_or_default();
        values.as_mut().map(|values| values[..share(at, count)].chunks_mut(share(at, task)))
    });
    let precisions = from_fn(|at| result(at).or(operands.first()).map_or(Precision::F32, Tensor::precision));

    let tasks: Vec<(usize, [Option<&mut [f32]>; MOST_KEPT])> =
        (0..count).step_by(task).map(|start| (start, from_fn(|at| chunks[at].as_mut()?.next()))).collect();
    let run_task = |(mut first, mut targets): (usize, [Option<&mut [f32]>; MOST_KEPT])| {
        let (mut figures, end) = (Figures::default(), count.min(first + task));
        while first < end {
            let (row, column) = (first / width, first % width);
            let length = longest.min(width - column).min(end - first);
            let sources = from_fn(|at| match read.get(at) {
                Some(Some(values)) if walk.step(at) == 0 => Source::One(values[walk.start(at, row)]),
                Some(Some(values)) => Source::Each(&values[walk.start(at, row) + column..][..length]),
                _ => Source::Target,
            });
            let targets = from_fn(|at| targets[at].as_mut()?.split_off_mut(..share(at, length)));
            program.run_on_cpu(Span { sources, targets, precisions, length, measures }, &mut figures);
            first += length;
        }
        figures
    };
    // Merged in order, so that the result does not depend on the threads.
    let mut all = Figures::default();
    tasks.into_par_iter().map(run_task).collect::<Vec<_>>().iter().for_each(|figures| all.merge(figures));
    all
}
