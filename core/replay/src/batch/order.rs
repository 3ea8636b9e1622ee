//! Which rows each micro-batch has.

use std::borrow::Cow;
use std::ops::Range;

use super::cut::cut;
use crate::places::split;
use crate::settings::{self, Settings};
use crate::{Course, Error, Result, Row};

pub struct Order<'a> {
    rows: Vec<Cow<'a, Row>>,
    settings: &'a Settings,
    /// In a run's own order, each step's micro-batches, which are short at the end of an epoch. Otherwise the rows go
    /// round without end.
    steps: Option<Vec<Vec<Range<usize>>>>,
}

impl<'a> Order<'a> {
    pub fn new(rows: &'a [Row], course: &Course, settings: &'a Settings) -> Result<Self> {
        let longest = settings.max_length.unwrap_or(usize::MAX);
        let wanted = || rows.iter().filter_map(|row| row.without(&settings.drop_rows));
        let cut = |row| cut(row, settings).transpose();
        let mut order: Vec<_> = wanted().filter_map(cut).collect::<Result<_>>()?;
        let are_all_too_long = order.is_empty();
        order.retain(|row| !settings.drop_empty || row.is_supervised(settings.loss, longest));
        if order.is_empty() {
            return Err(Error::Data(match rows {
                [] => "it has no rows; give --data a file that has some".to_owned(),
                _ if wanted().next().is_none() => "drop_rows leaves no row; drop fewer".to_owned(),
                _ if are_all_too_long => {
                    format!("every row is too long for max_length={longest}, and is dropped; raise it")
                }
                _ => "no row has a supervised token, so drop_empty leaves none; check the labels and max_length".into(),
            }));
        }
        if settings.order == settings::Order::Balanced {
            order = alternate(order);
        }
        let steps = course.processes.map(|processes| {
            let (mut steps, mut first) = (Vec::new(), 0);
            for epoch in order.chunk_by(|one, other| one.epoch == other.epoch) {
                let batches: Vec<_> =
                    split(epoch.len(), settings.batch_size).map(|it| first + it.start..first + it.end).collect();
                steps.extend(batches.chunks(settings.grad_accum * processes).map(<[_]>::to_vec));
                first += epoch.len();
            }
            steps
        });
        Ok(Self { rows: order, settings, steps })
    }

    pub fn rows(&self) -> impl ExactSizeIterator<Item = &Row> {
        self.rows.iter().map(|row| &**row)
    }

    /// How many steps there are before they repeat, at most.
    pub fn period(&self) -> usize {
        self.steps.as_ref().map_or(self.rows.len(), Vec::len)
    }

    /// The rows of each of its micro-batches.
    pub fn step(&self, step: usize) -> Vec<Vec<&Row>> {
        let (step, &Settings { batch_size: size, grad_accum: count, .. }) = (step % self.period(), self.settings);
        let rows = |places: Range<usize>| places.map(|at| &*self.rows[at % self.rows.len()]).collect();
        match &self.steps {
            Some(steps) => steps[step].iter().cloned().map(rows).collect(),
            None => (step * count..(step + 1) * count).map(|index| rows(index * size..(index + 1) * size)).collect(),
        }
    }

    /// How many steps it takes to reach all of these rows, leaving aside any that are dropped.
    pub fn steps_to_reach(&self, numbers: &[u64]) -> usize {
        let place = |number| self.rows.iter().position(|row| row.numbers().contains(number));
        numbers.iter().filter_map(place).max().map_or(0, |last| match &self.steps {
            Some(steps) => steps.partition_point(|step| step[0].start <= last),
            None => last / (self.settings.batch_size * self.settings.grad_accum) + 1,
        })
    }
}

/// Desirable and undesirable rows in turn. The smaller class repeats, so that every pair has both.
fn alternate(rows: Vec<Cow<Row>>) -> Vec<Cow<Row>> {
    let (good, bad): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.label == Some(true));
    if good.is_empty() || bad.is_empty() {
        return rows;
    }
    (0..good.len().max(bad.len())).flat_map(|at| [good[at % good.len()], bad[at % bad.len()]]).cloned().collect()
}
