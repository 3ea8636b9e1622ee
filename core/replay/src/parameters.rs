//! A model's parameters. Those that train are held on the device; frozen ones stay in their file, unless a GPU has
//! room for them.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use ckpt_audit_sdk::Dtype;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use crate::device::Resident;
use crate::kernel::{self, Formula, Round};
use crate::precision::Precision;
use crate::{Error, Quantization, Result, SavedState, Source, Stored};

/// The most elements of a frozen weight that are widened at once. Tests split even their tiny models.
pub const BLOCK: usize = if cfg!(test) { 40 } else { 1 << 21 };
/// Elements for each read: few enough that the bytes are still in the cache when they are widened.
const READ: usize = if cfg!(test) { 25 } else { 1 << 17 };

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
    /// Uniform within one over the root of the row length, as peft starts `lora_A`.
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Matrix,
    BiasOrNorm,
    LoraA,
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

pub struct Parameters<'a> {
    pub list: &'a [Parameter],
    pub device: &'a Device,
    pub resident: Resident,
    source: &'a dyn Source,
    /// The current values of those that train. With master weights, these are the float32 copies.
    values: Vec<Option<Tensor>>,
    master_weights: bool,
}

impl<'a> Parameters<'a> {
    pub fn load(list: &'a [Parameter], source: &'a dyn Source, device: &'a Device, master: bool) -> Result<Self> {
        let resident = Resident::default();
        let mut loaded = Self { list, device, resident, source, values: Vec::new(), master_weights: master };
        let values = (0..list.len()).map(|id| list[id].trains.then(|| loaded.at_start(id)).transpose());
        loaded.values = values.collect::<Result<_>>()?;
        Ok(loaded)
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
    pub fn at_start(&self, id: ParameterId) -> Result<Tensor> {
        self.rows_at_start(id, 0..self.list[id].shape[0])
    }

    /// The whole parameter as the model sees it.
    pub fn get(&self, id: ParameterId) -> Result<Tensor> {
        self.rows(id, 0..self.list[id].shape[0], self.list[id].precision)
    }

    /// Some rows of the parameter, cast to `precision`.
    pub fn rows(&self, id: ParameterId, rows: Range<usize>, precision: Precision) -> Result<Tensor> {
        let own = self.list[id].precision;
        let values = match &self.values[id] {
            Some(master) if self.master_weights => kernel::round(&master.narrow(0, rows.start, rows.len())?, own)?,
            Some(values) => values.narrow(0, rows.start, rows.len())?,
            None => self.resident.rows(self, id, rows, |rows| self.rows_at_start(id, rows))?,
        };
        Ok(if precision.holds(own) { values } else { kernel::round(&values, precision)? })
    }

    /// The ranges of rows in which to use a matrix, so that a frozen one is never widened whole.
    pub fn blocks(&self, id: ParameterId) -> impl Iterator<Item = Range<usize>> {
        let parameter = &self.list[id];
        let rows = parameter.shape[0];
        let step = if parameter.trains { rows } else { (BLOCK / (parameter.count() / rows)).max(1) };
        (0..rows).step_by(step).map(move |start| start..rows.min(start + step))
    }

    /// Whether every value is finite when cast to `precision`.
    pub fn is_finite_as(&self, id: ParameterId, precision: Precision) -> Result<bool> {
        for rows in self.blocks(id) {
            if !kernel::peak(&self.rows(id, rows, precision)?)?.is_finite() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Saved optimizer state for a parameter, cast as `load_state_dict` casts it; zeros when there is none.
    pub fn state(&self, id: ParameterId, saved: Option<&Stored>) -> Result<Tensor> {
        let shape = self.list[id].shape.as_slice();
        match saved {
            Some(stored) => self.read(stored, 0, shape, self.optimizer_precision(id)),
            None => Ok(Tensor::zeros(shape, DType::F32, self.device)?),
        }
    }

    fn rows_at_start(&self, id: ParameterId, rows: Range<usize>) -> Result<Tensor> {
        let parameter = &self.list[id];
        let width = parameter.count() / parameter.shape[0];
        let shape = [&[rows.len()], &parameter.shape[1..]].concat();
        match &parameter.start {
            Start::Stored(stored) => self.read(stored, rows.start * width, &shape, parameter.precision),
            &Start::Quantizing { ref stored, kind, transposed } => {
                let (wanted, count) = (rows.start * width..rows.end * width, parameter.count());
                let around = kind.around(wanted.clone(), count);
                let mut values = if transposed {
                    let whole = self.widened(stored, 0, count)?;
                    around.clone().map(|at| whole[at % width * parameter.shape[0] + at / width]).collect()
                } else {
                    self.widened(stored, around.start, around.len())?
                };
                values.par_chunks_mut(kind.group(width)).for_each(|group| kind.round(group));
                let values =
                    Tensor::from_slice(&values[wanted.start - around.start..][..wanted.len()], shape, self.device)?;
                Ok(kernel::round(&values, parameter.precision)?)
            }
            Start::Zeros => Ok(Tensor::zeros(shape, DType::F32, self.device)?),
            Start::Random => {
                let bound = (width as f32).sqrt().recip();
                let values =
                    (rows.start * width..rows.end * width).map(|at| parameter.precision.round(noise(id, at) * bound));
                Ok(Tensor::from_vec(values.collect(), shape, self.device)?)
            }
        }
    }

    fn read(&self, stored: &Stored, first: usize, shape: &[usize], precision: Precision) -> Result<Tensor> {
        let tensor = Tensor::from_vec(self.widened(stored, first, shape.iter().product())?, shape, self.device)?;
        if !Precision::of(stored.dtype).is_some_and(|stored| precision.holds(stored)) {
            Round { to: precision }.update::<1>([&tensor])?;
        }
        Ok(tensor)
    }

    fn widened(&self, stored: &Stored, first: usize, count: usize) -> Result<Vec<f32>> {
        let (source, mut values) = (self.source, vec![0.0; count]);
        let read = values.par_chunks_mut(READ).enumerate().try_for_each_init(Vec::new, |bytes, (index, values)| {
            bytes.resize(values.len() * stored.dtype.size(), 0);
            source.read(stored.id, (first + index * READ) as u64, bytes)?;
            widen(stored.dtype, bytes, values)
        });
        read.map(|()| values).map_err(Error::Read)
    }
}

fn widen(dtype: Dtype, bytes: &[u8], values: &mut [f32]) -> std::result::Result<(), String> {
    fn each<const N: usize>(bytes: &[u8], values: &mut [f32], decode: impl Fn([u8; N]) -> f32) {
        values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, bytes)| *value = decode(*bytes));
    }
    match dtype {
        Dtype::F32 => each(bytes, values, f32::from_le_bytes),
        Dtype::F64 => each(bytes, values, |bytes| f64::from_le_bytes(bytes) as f32),
        Dtype::BF16 => each(bytes, values, |bytes| f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16)),
        Dtype::F16 => {
            let halves: Vec<_> = bytes.as_chunks().0.iter().map(|bytes| half::f16::from_le_bytes(*bytes)).collect();
            halves.convert_to_f32_slice(values);
        }
        other => return Err(format!("replay cannot read {other} values")),
    }
    Ok(())
}

/// A value from -1 to 1 that depends only on its place (SplitMix64), so that every run starts from the same adapter.
fn noise(id: ParameterId, at: usize) -> f32 {
    let mut bits = (((id as u64) << 40) + at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (bits >> 40) as f32 / (1 << 23) as f32 - 1.0
}
