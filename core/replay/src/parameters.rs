//! A model's parameters. Those that train are held on the device; frozen ones stay in their file, unless a GPU has
//! room for them.

use std::ops::Range;

use ckpt_audit_compute::formulas::{Difference, Same};
use ckpt_audit_compute::{Device, Formula, Precision, Tensor, Values};
use rayon::prelude::*;

use crate::ops::{Matrix, row_norms};
use crate::places::{Place, split};
use crate::residual::Removal;
use crate::settings::Settings;
use crate::watch::peaks;
use crate::{Error, Quantization, Result, SavedState, Source, Stored};

/// A place in [`Parameters::list`].
pub type ParameterId = usize;

#[derive(Clone, Debug)]
pub enum Start {
    Stored(Stored),
    /// Quantized as it is read. A `Conv1D` becomes a linear layer first, so its weight is stored `transposed`.
    Quantizing {
        stored: Stored,
        kind: Quantization,
        transposed: bool,
    },
    Zeros,
    /// Uniform within this bound.
    Random(f32),
    /// Less the part that an adapter's start took out of it.
    Residual(Stored, Removal),
    /// The norms of a layer's rows, as DoRA's magnitude starts.
    NormsOf(Matrix),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Matrix,
    BiasOrNorm,
    /// One of an expert's, which gets a gradient of 0 when no token is routed to it.
    Expert,
    LoraA,
    /// The half of a LoRA that starts at zero.
    LoraB,
}

#[derive(Clone, Debug)]
pub struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub kind: Kind,
    pub start: Start,
    /// The dtype that the model holds it in.
    pub precision: Precision,
    pub trains: bool,
    pub quantization: Option<Quantization>,
    pub saved: SavedState,
}

impl Parameter {
    pub fn count(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }
}

/// Whether a save is from the middle of a run in which only adapters have moved, so that the model without them is the
/// one that the run began with.
pub fn began_without_adapter(list: &[Parameter]) -> bool {
    let is_kept =
        |it: &Parameter| if it.trains { it.name.contains(".lora_") } else { !matches!(it.start, Start::Residual(..)) };
    list.iter().any(|parameter| parameter.saved.step > 0) && list.iter().all(is_kept)
}

pub struct Parameters<'a> {
    pub list: &'a [Parameter],
    pub place: &'a Place,
    source: &'a dyn Source,
    /// The current values of those that train. With master weights, these are the float32 copies.
    values: Vec<Option<Tensor>>,
    master_weights: bool,
    /// The float32 run that a fix is held against starts where that does.
    starts_from_masters: bool,
}

impl<'a> Parameters<'a> {
    /// `tick` is told each time that one more is loaded.
    pub fn load(
        list: &'a [Parameter],
        (source, place): (&'a dyn Source, &'a Place),
        settings: &Settings,
        tick: &dyn Fn(usize, usize),
    ) -> Result<Self> {
        let &Settings { master_weights, starts_from_masters, .. } = settings;
        let mut loaded =
            Self { list, place, source, values: vec![None; list.len()], master_weights, starts_from_masters };
        for (id, parameter) in list.iter().enumerate() {
            tick(id, list.len());
            if parameter.trains {
                let (start, precision) = (loaded.stepped_at_start(id)?, loaded.optimizer_precision(id));
                let is_ready = start.precision() == precision;
                loaded.values[id] = Some(if is_ready { start } else { Same {}.of([&start]).rounded(precision)? });
            }
        }
        Ok(loaded)
    }

    pub fn device(&self) -> &'a Device {
        &self.place.device
    }

    /// The parameters that train, with the values that the optimizer updates in place.
    pub fn trainable(&self) -> impl Iterator<Item = (ParameterId, &Tensor)> {
        self.values.iter().enumerate().filter_map(|(id, value)| Some((id, value.as_ref()?)))
    }

    /// The dtype that the optimizer works in for this parameter.
    pub fn optimizer_precision(&self, id: ParameterId) -> Precision {
        if self.master_weights { Precision::F32 } else { self.list[id].precision }
    }

    /// A fresh copy of the parameter as it was before any step.
    fn at_start(&self, id: ParameterId) -> Result<Tensor> {
        self.read(id, 0..self.list[id].shape[0], self.list[id].precision)
    }

    /// The same as the optimizer had it, which under master weights is the saved master copy if there is one.
    pub fn stepped_at_start(&self, id: ParameterId) -> Result<Tensor> {
        let Parameter { saved, shape, .. } = &self.list[id];
        match saved.master.as_ref().filter(|_| self.starts_from_masters) {
            Some(master) => self.load_or_zeros(Some(master), shape, Precision::F32),
            None => self.at_start(id),
        }
    }

    /// The whole parameter as the model sees it.
    pub fn get(&self, id: ParameterId) -> Result<Tensor> {
        self.rows(id, 0..self.list[id].shape[0], self.list[id].precision)
    }

    /// Some rows of the parameter, cast to `precision`.
    pub fn rows(&self, id: ParameterId, rows: Range<usize>, precision: Precision) -> Result<Tensor> {
        let own = self.list[id].precision;
        let values = match self.on_device(id)? {
            Some(whole) => whole.narrow(0, rows).rounded(own)?,
            None => self.read(id, rows, own)?,
        };
        Ok(values.rounded(precision)?)
    }

    /// Any rows of a table as the model sees them, and zeros for a `None`.
    pub fn gather(&self, id: ParameterId, rows: &[Option<usize>]) -> Result<Tensor> {
        let own = self.list[id].precision;
        if let Some(whole) = self.on_device(id)? {
            return Ok(whole.gather(rows)?.rounded(own)?);
        }
        // Only the rows in use are read, and neighbours together.
        let (used, among_used) = distinct(rows);
        let runs = used.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len());
        let runs = runs.chain(used.is_empty().then_some(0..1)).map(|run| self.read(id, run, own));
        Ok(Tensor::join(&runs.collect::<Result<Vec<_>>>()?, 0)?.gather(&among_used)?)
    }

    /// The ranges of rows in which to use a matrix, so that one that stays in its file is never read whole.
    pub fn blocks(&self, id: ParameterId) -> Vec<Range<usize>> {
        let parameter = &self.list[id];
        let (rows, is_whole) = (parameter.shape[0], parameter.trains || self.place.resident.has_room_for(parameter));
        let step = if is_whole { rows } else { (self.place.pieces.weight / (parameter.count() / rows)).max(1) };
        split(rows, step).collect()
    }

    /// Whether every value is finite when cast to `precision`.
    pub fn is_finite_as(&self, id: ParameterId, precision: Precision) -> Result<bool> {
        for rows in self.blocks(id) {
            if !peaks([&self.rows(id, rows, precision)?])?[0].is_finite() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn load_or_zeros(&self, saved: Option<&Stored>, shape: &[usize], precision: Precision) -> Result<Tensor> {
        match saved {
            Some(stored) => stored.load((self.source, self.device()), 0, shape, precision),
            None => Ok(self.device().zeros(shape, precision)?),
        }
    }

    /// The whole parameter if the device holds it, perhaps in another precision than the model's.
    fn on_device(&self, id: ParameterId) -> Result<Option<Tensor>> {
        let read = |precision| self.read(id, 0..self.list[id].shape[0], precision);
        self.values[id].clone().map_or_else(|| self.place.resident.get(&self.list[id], read), |values| Ok(Some(values)))
    }

    /// Some rows as they were before any step.
    fn read(&self, id: ParameterId, rows: Range<usize>, precision: Precision) -> Result<Tensor> {
        let (parameter, device) = (&self.list[id], self.device());
        let width = parameter.count() / parameter.shape[0];
        let (shape, wanted) = ([&[rows.len()], &parameter.shape[1..]].concat(), rows.start * width..rows.end * width);
        match &parameter.start {
            Start::Stored(stored) => stored.load((self.source, device), wanted.start as u64, &shape, precision),
            &Start::Quantizing { ref stored, kind, transposed } => {
                let around = kind.around(wanted.clone(), parameter.count());
                let mut values = if transposed {
                    let whole = self.floats(stored, 0..parameter.count())?;
                    around.clone().map(|at| whole[at % width * parameter.shape[0] + at / width]).collect()
                } else {
                    self.floats(stored, around.clone())?
                };
                values.par_chunks_mut(kind.group(width)).for_each(|group| kind.round(group));
                Ok(device.tensor(&values[wanted.start - around.start..][..wanted.len()], &shape, precision)?)
            }
            Start::Zeros => Ok(device.zeros(&shape, precision)?),
            Start::NormsOf(matrix) => Ok(device.tensor(&row_norms(self, matrix, None)?[rows], &shape, precision)?),
            Start::Residual(stored, removal) => {
                let whole = || self.floats(stored, 0..parameter.count());
                let [left, right] = self.place.removals.factors(stored, *removal, width, whole, device)?;
                let values = stored.load((self.source, device), wanted.start as u64, &shape, parameter.precision)?;
                Ok(Difference {}.of([&values, &left.narrow(0, rows).times(&right).exact()?]).rounded(precision)?)
            }
            Start::Random(bound) => {
                let floats = |first: usize, out: &mut [f32]| {
                    out.iter_mut().zip(wanted.start + first..).for_each(|(value, at)| *value = noise(id, at) * bound);
                    Ok(())
                };
                Ok(device.upload(&Values { floats: &floats, stored: None }, &shape, precision)?)
            }
        }
    }

    fn floats(&self, stored: &Stored, elements: Range<usize>) -> Result<Vec<f32>> {
        /// Values for each thread's read.
        const READ: usize = 1 << 17;
        let (source, mut values) = (self.source, vec![0.0; elements.len()]);
        let read = |(index, out)| source.floats(stored.id, stored.first + (elements.start + index * READ) as u64, out);
        values.par_chunks_mut(READ).enumerate().try_for_each(read).map_err(Error::Read)?;
        Ok(values)
    }
}

/// The rows that are named, in order and once each, and the place of each name among those.
pub fn distinct(rows: &[Option<usize>]) -> (Vec<usize>, Vec<Option<usize>>) {
    let mut used: Vec<_> = rows.iter().flatten().copied().collect();
    used.sort_unstable();
    used.dedup();
    let places = rows.iter().map(|row| used.binary_search(row.as_ref()?).ok()).collect();
    (used, places)
}

/// A value from -1 to 1 that depends only on its place (SplitMix64), so that every run starts from the same adapter.
pub fn noise(id: ParameterId, at: usize) -> f32 {
    let mut bits = (((id as u64) << 40) + at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (bits >> 40) as f32 / (1 << 23) as f32 - 1.0
}
