//! Where runs compute, and what happens to one that its GPU cannot do.

use std::cell::OnceCell;
use std::ops::Range;

use ckpt_audit_compute::Device;

use crate::resident::Resident;
use crate::residual::Removals;
use crate::{Error, Result, Run};

/// How many values of something large are worked on at once.
#[derive(Clone, Copy)]
pub struct Pieces {
    /// Of a frozen weight that is read from its file for each use.
    pub weight: usize,
    /// Of attention scores. None is kept: the backward pass computes them again.
    pub scores: usize,
    pub logits: usize,
}

/// `0..count` in ranges of `most`, and then what is left.
pub fn split(count: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).step_by(most).map(move |first| first..count.min(first + most))
}

pub struct Place {
    pub device: Device,
    /// The bytes that it had free at the start. A run that would need more is refused before it starts.
    pub memory: Option<u64>,
    pub pieces: Pieces,
    pub resident: Resident,
    pub removals: Removals,
}

impl Place {
    fn new(device: Device) -> Self {
        // A GPU needs large pieces to be busy. On the CPU they would only take memory.
        let pieces = match device.is_gpu() {
            true => Pieces { weight: 1 << 26, scores: 1 << 25, logits: 1 << 27 },
            false => Pieces { weight: 1 << 21, scores: 1 << 22, logits: 1 << 25 },
        };
        Self {
            memory: device.free_memory(),
            device,
            pieces,
            resident: Resident::default(),
            removals: Removals::default(),
        }
    }
}

/// A device, and perhaps the CPU behind it.
pub struct Places {
    pub(crate) first: Place,
    fallback: Option<Place>,
    /// Why the first is not to be tried again.
    failure: OnceCell<String>,
}

impl Places {
    /// A run that this device cannot do is an error.
    pub fn only(device: Device) -> Self {
        Self { first: Place::new(device), fallback: None, failure: OnceCell::new() }
    }

    /// The CPU takes each run that does not fit on this GPU, and all of them once the GPU has failed.
    pub fn before_the_cpu(gpu: Device) -> Self {
        Self { fallback: Some(Place::new(Device::cpu())), ..Self::only(gpu) }
    }

    /// Does `work` in the first place that can, and writes that place into the run that `run_of` finds in its result.
    pub(crate) fn attempt<T>(
        &self,
        mut work: impl FnMut(&Place) -> Result<T>,
        run_of: impl Fn(&mut T) -> &mut Run,
    ) -> Result<T> {
        let mut in_place = |place: &Place| {
            let mut result = loop {
                match work(place) {
                    Err(Error::Exhausted) if place.resident.give_way() => {}
                    outcome => break outcome?,
                }
            };
            run_of(&mut result).device = place.device.to_string();
            Ok(result)
        };
        let (gpu, advice) = (&self.first.device, if self.fallback.is_some() { "" } else { ". Or use --device cpu" });
        let error =
            match self.failure.get().map_or_else(|| in_place(&self.first), |why| Err(Error::Device(why.clone()))) {
                Err(why @ (Error::Memory(_) | Error::Exhausted)) if gpu.is_gpu() => {
                    Error::Memory(format!("on {gpu}, {why}{advice}"))
                }
                Err(Error::Device(why)) if gpu.is_gpu() => {
                    Error::Device(format!("{gpu} could not run the step: {}{advice}", self.failure.get_or_init(|| why)))
                }
                outcome => return outcome,
            };
        let Some(cpu) = &self.fallback else { return Err(error) };
        let mut result = in_place(cpu)?;
        run_of(&mut result).notes.push(Self::note_on_passing_over(&error));
        Ok(result)
    }

    /// What a run says when it did not get the GPU that the machine has.
    pub fn note_on_passing_over(why: &dyn std::fmt::Display) -> String {
        format!("this ran on the CPU, as --device cuda would fail: {why}")
    }
}
