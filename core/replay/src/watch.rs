//! Looks at every result as it is stored: finds the first that is not finite, and keeps the magnitudes around it.
//!
//! On a GPU, what is seen is judged only by [`Watch::settle`], so that no operation waits for the device.

use std::collections::{BTreeMap, VecDeque};

use candle_core::Tensor;
use ckpt_audit_sdk::text::{number, split_layer};

use crate::kernel::{self, Later, Peak};
use crate::precision::Precision;
use crate::{Fault, Magnitude, Number, Phase, Result};

const LEAD_UP: usize = 6;
const CLOSEST: usize = 3;

/// How many of some values something befell.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub hit: f64,
    pub of: f64,
}

impl Tally {
    pub fn add(&mut self, hit: f64, of: f64) {
        self.hit += hit;
        self.of += of;
    }

    pub fn share(self) -> f64 {
        if self.of > 0.0 { self.hit / self.of } else { 0.0 }
    }
}

/// Whose gradient was rounded.
#[derive(Clone, Copy)]
pub enum GradientOf {
    Weight,
    Activation,
}

/// A result whose peak is yet to be judged.
#[derive(Clone)]
struct Sighting {
    phase: Phase,
    site: String,
    what: &'static str,
    precision: Precision,
}

#[derive(Clone, Default)]
pub struct Watch {
    pub step: usize,
    pub rows: Vec<u64>,
    pub fault: Option<Fault>,
    pub weight_underflow: Tally,
    pub activation_underflow: Tally,
    trail: VecDeque<Magnitude>,
    /// The highest of each kind of module, whatever its layer: a large residual shows in every layer after it.
    highest: BTreeMap<(Phase, String), Magnitude>,
    /// The highest of each result, in the order first seen, and where each is in that list.
    pub ranges: Vec<Magnitude>,
    places: BTreeMap<(Phase, String, &'static str), usize>,
    unjudged: Vec<(Sighting, Peak)>,
    uncounted: Vec<(GradientOf, Later<3>)>,
}

impl Watch {
    /// Notes a result that is about to be rounded to `precision`.
    pub fn see(
        &mut self,
        phase: Phase,
        site: &str,
        what: &'static str,
        unrounded: &Tensor,
        precision: Precision,
    ) -> Result<()> {
        if self.fault.is_some() {
            return Ok(());
        }
        let peak = kernel::peak_later(unrounded)?;
        let is_known = peak.is_known() && self.unjudged.is_empty();
        self.unjudged.push((Sighting { phase, site: site.to_owned(), what, precision }, peak));
        if is_known { self.settle() } else { Ok(()) }
    }

    /// Notes how many values rounding turned to 0, and how many were not 0 before, as the last two of `counts`.
    pub fn count_underflow(&mut self, of: GradientOf, counts: Later<3>) {
        self.uncounted.push((of, counts));
    }

    /// Brings `fault`, the magnitudes and the tallies up to date. Every pass ends with this.
    pub fn settle(&mut self) -> Result<()> {
        let (sightings, peaks): (Vec<_>, Vec<_>) = self.unjudged.drain(..).unzip();
        for (sighting, peak) in sightings.into_iter().zip(Peak::get_all(peaks)?) {
            if self.fault.is_none() {
                self.judge(sighting, peak);
            }
        }
        let (owners, counts): (Vec<_>, Vec<_>) = self.uncounted.drain(..).unzip();
        for (of, [_, lost, non_zero]) in owners.into_iter().zip(Later::get_all(counts)?) {
            match of {
                GradientOf::Weight => self.weight_underflow.add(lost, non_zero),
                GradientOf::Activation => self.activation_underflow.add(lost, non_zero),
            }
        }
        Ok(())
    }

    fn judge(&mut self, Sighting { phase, ref site, what, precision }: Sighting, peak: f32) {
        let seen = magnitude(phase, site, what, peak, precision);
        self.widen_range(&seen);
        if precision.round(peak).is_finite() {
            self.remember(seen);
        } else if peak.is_finite() {
            let (peak, dtype, largest) = (number(peak.into()), precision.name(), number(precision.largest().into()));
            self.fail(phase, site, format!("its {what} would reach {peak}, and {dtype} ends at {largest}"));
        } else {
            let kind = if peak.is_nan() { "NaN" } else { "infinity" };
            self.fail(phase, site, format!("it made {kind} in its {what} from finite inputs"));
        }
    }

    /// Records a fault, unless there already is one.
    pub fn fail(&mut self, phase: Phase, site: &str, cause: String) {
        debug_assert!(
            self.unjudged.is_empty() || self.fault.is_some(),
            "an earlier fault may be waiting to be settled"
        );
        self.fault.get_or_insert_with(|| Fault {
            step: self.step,
            phase,
            site: site.to_owned(),
            cause,
            rows: self.rows.clone(),
            lead_up: std::mem::take(&mut self.trail).into(),
        });
    }

    /// Replaces what would be shown as leading up to a fault.
    pub fn set_trail(&mut self, trail: impl IntoIterator<Item = Magnitude>) {
        self.trail = trail.into_iter().collect();
    }

    pub fn closest_to_overflow(&self) -> Vec<Magnitude> {
        let mut all: Vec<_> = self.highest.values().cloned().collect();
        all.sort_by(|a, b| b.share_of_range.0.total_cmp(&a.share_of_range.0));
        let of_phase = |phase| all.iter().filter(move |seen| seen.phase == phase).take(CLOSEST).cloned();
        let mut closest: Vec<_> = of_phase(Phase::Forward).chain(of_phase(Phase::Backward)).collect();
        closest.sort_by(|a, b| b.share_of_range.0.total_cmp(&a.share_of_range.0));
        closest
    }

    fn widen_range(&mut self, seen: &Magnitude) {
        let place = *self.places.entry((seen.phase, seen.site.clone(), seen.what)).or_insert(self.ranges.len());
        match self.ranges.get_mut(place) {
            None => self.ranges.push(seen.clone()),
            Some(range) if seen.peak.0.is_nan() || seen.share_of_range.0 > range.share_of_range.0 => {
                *range = seen.clone()
            }
            Some(_) => {}
        }
    }

    fn remember(&mut self, seen: Magnitude) {
        let kind = split_layer(&seen.site).map_or(seen.site.clone(), |(before, _, after)| [before, after].concat());
        let highest = self.highest.entry((seen.phase, kind)).or_insert_with(|| seen.clone());
        if seen.share_of_range.0 > highest.share_of_range.0 {
            *highest = seen.clone();
        }
        if self.trail.len() == LEAD_UP {
            self.trail.pop_front();
        }
        self.trail.push_back(seen);
    }
}

pub fn magnitude(phase: Phase, site: &str, what: &'static str, peak: f32, precision: Precision) -> Magnitude {
    Magnitude {
        site: site.to_owned(),
        what,
        phase,
        peak: Number(peak.into()),
        dtype: precision.name(),
        share_of_range: Number(f64::from(peak) / f64::from(precision.largest())),
    }
}
