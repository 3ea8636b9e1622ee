//! Frozen weights that stay on a GPU from one run to the next. Those that find no room are read from their file for
//! each use, as all are on the CPU.

use std::cell::RefCell;
use std::collections::HashMap;

use ckpt_audit_compute::{Precision, Tensor};

use crate::parameters::{Parameter, Start};
use crate::{Quantization, Result};

/// The stored tensor, how it is quantized as it is read, and the precision that it is kept in.
type Key = (usize, Option<Quantization>, Precision);

/// A weight that has room is `None` until it is first used, so that it arrives while earlier layers compute.
#[derive(Default)]
pub struct Resident(RefCell<HashMap<Key, Option<Tensor>>>);

/// A weight is kept as it is stored, which serves a run in any dtype. Dequantized values have no stored form.
fn key(parameter: &Parameter) -> Option<Key> {
    match &parameter.start {
        _ if parameter.trains => None,
        Start::Quantizing { stored, kind, .. } => Some((stored.id, Some(*kind), parameter.precision)),
        Start::Stored(stored) if parameter.quantization.is_some() => Some((stored.id, None, parameter.precision)),
        Start::Stored(stored) => Some((stored.id, None, Precision::of(stored.dtype)?)),
        Start::Zeros | Start::Random => None,
    }
}

/// The bytes that it takes to keep a parameter.
pub fn size(parameter: &Parameter) -> u64 {
    key(parameter)
        .map_or(0, |(.., precision)| (parameter.count() as u64).saturating_mul(precision.dtype().size() as u64))
}

impl Resident {
    /// Makes room for as many of these as fit in `room` bytes, and frees all others.
    pub fn plan(&self, parameters: &[Parameter], mut room: u64) {
        let mut earlier = self.0.take();
        for (parameter, key) in parameters.iter().filter_map(|parameter| Some((parameter, key(parameter)?))) {
            if let Some(left) = room.checked_sub(size(parameter)) {
                room = left;
                self.0.borrow_mut().entry(key).or_insert(earlier.remove(&key).flatten());
            }
        }
    }

    pub fn has_room_for(&self, parameter: &Parameter) -> bool {
        key(parameter).is_some_and(|key| self.0.borrow().contains_key(&key))
    }

    /// The whole weight, if it has room. `read` gives it from its file in some precision.
    pub fn get(&self, parameter: &Parameter, read: impl FnOnce(Precision) -> Result<Tensor>) -> Result<Option<Tensor>> {
        let mut all = self.0.borrow_mut();
        let Some((key, kept)) = key(parameter).and_then(|key| Some((key, all.get_mut(&key)?))) else { return Ok(None) };
        if kept.is_none() {
            *kept = Some(read(key.2)?);
        }
        Ok(kept.clone())
    }
}
