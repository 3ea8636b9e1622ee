//! Looks at every result as it is stored: finds the first that is not finite, and keeps the magnitudes around it.
//!
//! What is seen is judged only by [`Watch::settle`], so that no operation waits for the device.

use std::collections::{BTreeMap, VecDeque};

use ckpt_audit_compute::{Figures, Later, Precision, Tensor, Unrounded};
use ckpt_audit_sdk::text::{number, split_layer};

use crate::sketch::Sketches;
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

/// Which of a module's or a parameter's tensors.
#[derive(Clone, Copy)]
pub enum Seen {
    /// By its name in reports.
    Forward(&'static str),
    ActivationGradient,
    WeightGradient,
    SummedGradient,
}

/// A result that is yet to be judged.
#[derive(Clone)]
struct Sighting {
    site: String,
    seen: Seen,
    precision: Precision,
    pieces: Vec<Later>,
}

#[derive(Clone, Default)]
pub struct Watch {
    pub step: usize,
    pub rows: Vec<u64>,
    pub fault: Option<Fault>,
    pub weight_underflow: Tally,
    pub activation_underflow: Tally,
    /// Kept only for a comparison with another engine.
    pub sketches: Option<Sketches>,
    trail: VecDeque<Magnitude>,
    /// The highest of each kind of module, whatever its layer: a large residual shows in every layer after it.
    highest: BTreeMap<(Phase, String), Magnitude>,
    /// The highest of each result, in the order first seen, and where each is in that list.
    pub ranges: Vec<Magnitude>,
    places: BTreeMap<(Phase, String, &'static str), usize>,
    unjudged: Vec<Sighting>,
    is_blind: bool,
}

impl Watch {
    /// One that only rounds, for a stage that is run a second time.
    pub fn blind() -> Self {
        Self { is_blind: true, ..Self::default() }
    }

    /// Rounds a result to `precision`, and notes what it was before.
    pub fn store(&mut self, site: &str, seen: Seen, unrounded: Unrounded, precision: Precision) -> Result<Tensor> {
        if self.is_blind {
            return Ok(unrounded.rounded(precision)?);
        }
        let (tensor, later) = unrounded.measured(precision)?;
        self.note(site, seen, later, precision);
        Ok(tensor)
    }

    pub fn note(&mut self, site: &str, seen: Seen, later: Later, precision: Precision) {
        self.unjudged.push(Sighting { site: site.to_owned(), seen, precision, pieces: vec![later] });
    }

    pub fn sketch(&mut self, site: &str, what: &'static str, tensor: &Tensor) -> Result<()> {
        self.sketches.as_mut().map_or(Ok(()), |sketches| sketches.add(site, what, tensor))
    }

    /// Where the next result will be, for [`Watch::join_pieces`].
    pub fn mark(&self) -> usize {
        self.unjudged.len()
    }

    /// Takes what was seen since `mark` as the same results, `count` times over for as many pieces of them.
    pub fn join_pieces(&mut self, mark: usize, count: usize) {
        let each = (self.unjudged.len() - mark) / count;
        for (at, later) in self.unjudged.split_off(mark + each).into_iter().enumerate() {
            self.unjudged[mark + at % each].pieces.extend(later.pieces);
        }
    }

    /// Whether [`Watch::settle`] would not have to wait.
    pub fn is_ready(&self) -> bool {
        self.unjudged.last().is_none_or(|last| last.pieces.iter().all(Later::is_known))
    }

    /// Brings `fault`, the magnitudes and the tallies up to date. Every pass ends with this.
    pub fn settle(&mut self) -> Result<()> {
        for Sighting { site, seen, precision, pieces } in std::mem::take(&mut self.unjudged) {
            let mut figures = Figures::default();
            for piece in pieces {
                figures.merge(&piece.get()?);
            }
            let (phase, what, underflow) = match seen {
                Seen::Forward(what) => (Phase::Forward, what, None),
                Seen::ActivationGradient => (Phase::Backward, "gradient", Some(&mut self.activation_underflow)),
                Seen::WeightGradient => (Phase::Backward, "gradient", Some(&mut self.weight_underflow)),
                Seen::SummedGradient => (Phase::Backward, "summed gradient", None),
            };
            if let Some(underflow) = underflow.filter(|_| precision != Precision::F32) {
                underflow.add(figures.lost as f64, figures.non_zero as f64);
            }
            if self.fault.is_none() {
                self.judge(phase, &site, what, figures.peak, precision);
            }
        }
        Ok(())
    }

    fn judge(&mut self, phase: Phase, site: &str, what: &'static str, peak: f32, precision: Precision) {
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
            are_rows_to_blame: false,
            lead_up: std::mem::take(&mut self.trail).into(),
            op: None,
            source: None,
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

/// The greatest magnitude of each tensor, or NaN where any value is. It waits for the device once.
pub fn peaks<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<Vec<f32>> {
    let queued = tensors.into_iter().map(Tensor::measure).collect::<std::result::Result<Vec<_>, _>>()?;
    queued.iter().map(|later| Ok(later.get()?.peak)).collect()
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
