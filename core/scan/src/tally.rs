use ckpt_audit_sdk::Stats;
use serde::{Deserialize, Serialize};

/// The statistics of some elements, in a form that merges.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Tally {
    pub finite: u64,
    pub nan: u64,
    pub pos_inf: u64,
    pub neg_inf: u64,
    pub zeros: u64,
    /// How many of them are known to lie in no long run.
    pub scattered: u64,
    pub min: f64,
    pub max: f64,
    /// `sum` and `squares` are of the values divided by this. It is 1 unless float64 squares would leave the range.
    pub unit: f64,
    pub sum: f64,
    pub squares: f64,
}

impl Default for Tally {
    fn default() -> Self {
        let (min, max) = (f64::INFINITY, f64::NEG_INFINITY);
        Self {
            finite: 0,
            nan: 0,
            pos_inf: 0,
            neg_inf: 0,
            zeros: 0,
            scattered: 0,
            min,
            max,
            unit: 1.0,
            sum: 0.0,
            squares: 0.0,
        }
    }
}

impl Tally {
    /// Counts `value` as `times` elements.
    #[inline(always)]
    pub fn add(&mut self, value: f64, times: u64) {
        if value.is_finite() {
            let scaled = value / self.unit;
            self.finite += times;
            self.zeros += times * u64::from(value == 0.0);
            self.min = if value < self.min { value } else { self.min };
            self.max = if value > self.max { value } else { self.max };
            self.sum += scaled * times as f64;
            self.squares += scaled * scaled * times as f64;
        } else if value.is_nan() {
            self.nan += times;
        } else if value > 0.0 {
            self.pos_inf += times;
        } else {
            self.neg_inf += times;
        }
    }

    pub fn max_abs(&self) -> f64 {
        if self.finite == 0 { 0.0 } else { self.max.max(-self.min) }
    }

    pub fn merge(&mut self, other: &Self) {
        let unit = if other.max_abs() > self.max_abs() { other.unit } else { self.unit };
        let in_unit = |part: &Self| match part.unit {
            same if same == unit => (part.sum, part.squares),
            _ if part.max_abs() == 0.0 => (0.0, 0.0),
            own => (part.sum * (own / unit), part.squares * (own / unit) * (own / unit)),
        };
        let (ours, theirs) = (in_unit(self), in_unit(other));
        *self = Self {
            finite: self.finite + other.finite,
            nan: self.nan + other.nan,
            pos_inf: self.pos_inf + other.pos_inf,
            neg_inf: self.neg_inf + other.neg_inf,
            zeros: self.zeros + other.zeros,
            scattered: self.scattered + other.scattered,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            unit,
            sum: ours.0 + theirs.0,
            squares: ours.1 + theirs.1,
        };
    }

    /// The statistics of a tensor that holds each of these elements `repeats` times.
    pub fn finish(&self, repeats: u64) -> Stats {
        let mut stats = Stats::default();
        [stats.finite, stats.nan, stats.pos_inf, stats.neg_inf, stats.zeros] =
            [self.finite, self.nan, self.pos_inf, self.neg_inf, self.zeros].map(|count| count * repeats);
        stats.has_no_blank_run = self.scattered == self.zeros;
        let count = self.finite as f64;
        // Adding zero turns -0 into 0, on which the instruction sets' min and max disagree.
        [stats.min, stats.max, stats.mean, stats.rms] = match self.finite {
            0 => [f64::NAN; 4],
            _ => [
                self.min + 0.0,
                self.max + 0.0,
                self.sum / count * self.unit,
                (self.squares / count).sqrt() * self.unit,
            ],
        };
        stats
    }
}
