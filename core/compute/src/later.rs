//! Numbers that may still be on the device.

use std::cell::OnceCell;
use std::rc::Rc;

use crate::{Device, Result};

pub(crate) const MOST_TOTALS: usize = 7;

/// What one operation measured.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures {
    /// The first result's greatest magnitude before it was rounded, or NaN if any value is.
    pub peak: f32,
    /// When it was rounded to half precision, how many of its values were not 0, and how many of those became 0.
    pub non_zero: u64,
    pub lost: u64,
    /// A formula's totals in order, and then zeros.
    pub totals: [f64; MOST_TOTALS],
}

impl Figures {
    /// Makes these the figures of both operations together.
    pub fn merge(&mut self, more: &Self) {
        // As integers, magnitudes keep their order, and NaN is above infinity.
        self.peak = f32::from_bits(self.peak.to_bits().max(more.peak.to_bits()));
        self.non_zero += more.non_zero;
        self.lost += more.lost;
        self.totals.iter_mut().zip(more.totals).for_each(|(total, more)| *total += more);
    }
}

/// Where a back end puts an operation's figures once it has them.
pub(crate) type Answer = Rc<OnceCell<Figures>>;

pub(crate) fn answered(figures: Figures) -> Answer {
    Rc::new(figures.into())
}

/// Reading one waits for all the work queued so far, and so makes every other free to read. Queue much, then read.
#[derive(Clone)]
pub struct Later {
    pub(crate) answer: Answer,
    pub(crate) device: Device,
}

impl Later {
    /// Whether reading it costs nothing.
    pub fn is_known(&self) -> bool {
        self.answer.get().is_some()
    }

    pub fn get(&self) -> Result<Figures> {
        if !self.is_known() {
            self.device.backend.wait()?;
        }
        Ok(*self.answer.get().expect("a wait answers all that was asked"))
    }
}
