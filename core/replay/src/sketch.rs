//! A few numbers for each tensor of a pass, from which two engines' tensors can be told apart without keeping either.
//!
//! Each row is projected onto fixed random signs, and the rows are summed into buckets. The difference of two sketches
//! is then the sketch of the tensors' difference, whose size it estimates.

use ckpt_audit_compute::{Precision, Tensor};
use ckpt_audit_sdk::Value;

use crate::batch::Tokens;
use crate::pytorch::figure;
use crate::{Phase, Result};

/// How many sums of rows a sketch has.
pub const BUCKETS: usize = 64;
/// How many projections each has: one for each bit of a sign.
pub const PROJECTIONS: usize = 8;
/// A prime, so that no usual width repeats it.
const PERIOD: usize = 8191;
/// A part's difference has to be this many times the greatest before it, which rounding lets grow.
const JUMP: f64 = 5.0;

/// For each column, going round, the signs of all projections as bits.
pub fn signs() -> Vec<u8> {
    let states = std::iter::successors(Some(0x9e37_79b9_u32), |state| {
        let state = state ^ (state << 13);
        let state = state ^ (state >> 17);
        Some(state ^ (state << 5))
    });
    states.take(PERIOD).map(|state| (state >> 16) as u8).collect()
}

/// One tensor of a pass.
#[derive(Clone, Debug)]
pub struct Sketch {
    /// The module or parameter.
    pub site: String,
    /// `input`, `output`, the `gradient` of the output, or `weight gradient`.
    pub what: &'static str,
    /// It tells apart the tensors that the native engine has under one name.
    width: usize,
    rows: usize,
    /// For each bucket, its projections and then its sum of squares.
    buckets: Vec<[f64; PROJECTIONS + 1]>,
}

/// Those of one forward and backward pass, in order.
#[derive(Clone, Debug, Default)]
pub struct Sketches {
    /// Whether each position holds a token. Engines differ in what they leave in the padding.
    attended: Vec<bool>,
    /// How many rows an encoder beside the decoder has. All of those count.
    source_rows: Option<usize>,
    signs: Vec<u8>,
    /// In the order of the pass.
    pub all: Vec<Sketch>,
    pub(crate) narrowest: Option<Precision>,
}

/// How the tensors of two engines compare.
#[derive(Clone, Debug, Default)]
pub struct Parting {
    /// How many both have.
    pub compared: usize,
    /// The greatest relative difference among those that agree.
    pub agreement: f64,
    /// The first that differs, with its relative difference.
    pub at: Option<(Sketch, f64)>,
    /// The last that agreed before it.
    pub after: Option<Sketch>,
}

impl Sketch {
    /// The pass that it is part of.
    pub fn phase(&self) -> Phase {
        if self.what.ends_with("gradient") { Phase::Backward } else { Phase::Forward }
    }

    /// The greatest over the buckets, against the larger of a bucket's own size and the usual one.
    fn difference(&self, other: &Value) -> Option<f64> {
        let theirs: Vec<_> = other.items().iter().map(|it| figure(it).unwrap_or(f64::NAN)).collect();
        let theirs = Some(theirs.as_chunks::<{ PROJECTIONS + 1 }>().0).filter(|it| it.len() == BUCKETS)?;
        let filled = self.buckets.iter().map(|it| it[PROJECTIONS]).filter(|&squares| squares != 0.0);
        let usual = filled.clone().sum::<f64>() / filled.count().max(1) as f64;
        let of_bucket = |(own, theirs): (&[f64; PROJECTIONS + 1], &[f64; PROJECTIONS + 1])| {
            let apart = (0..PROJECTIONS).map(|at| (own[at] - theirs[at]).powi(2)).sum::<f64>() / PROJECTIONS as f64;
            match (own[PROJECTIONS].is_finite(), theirs[PROJECTIONS].is_finite()) {
                (true, true) if apart == 0.0 => 0.0,
                (true, true) => (apart / own[PROJECTIONS].max(usual)).sqrt(),
                (false, false) => 0.0,
                _ => f64::INFINITY,
            }
        };
        Some(self.buckets.iter().zip(theirs).map(of_bucket).fold(0.0, f64::max))
    }
}

impl Sketches {
    pub(crate) fn new(tokens: &Tokens) -> Self {
        let source_rows = tokens.source.as_ref().map(|source| source.ids.len());
        Self { attended: tokens.attended.clone(), source_rows, signs: signs(), ..Self::default() }
    }

    /// Takes a tensor with a row for each position, or the next piece of one. Of two outputs under one name the later
    /// stands, and of two gradients the earlier: those are the module's own.
    pub(crate) fn add(&mut self, site: &str, what: &'static str, tensor: &Tensor) -> Result<()> {
        let (&[rows, width], is_weight) = (tensor.shape(), what == "weight gradient") else { return Ok(()) };
        let known = self.all.iter().rposition(|it| (it.site.as_str(), it.what, it.width) == (site, what, width));
        let is_whole = |rows| rows >= self.attended.len() || Some(rows) == self.source_rows;
        let mut sketch = match known.map(|at| (at, !is_whole(self.all[at].rows))) {
            // A gradient comes in pieces from the last to the first.
            _ if what == "gradient" && (known.is_some() || !is_whole(rows)) => return Ok(()),
            Some((at, true)) if !is_weight => self.all.remove(at),
            found => {
                found.into_iter().for_each(|(at, _)| drop(self.all.remove(at)));
                Sketch { site: site.to_owned(), what, width, rows: 0, buckets: vec![[0.0; PROJECTIONS + 1]; BUCKETS] }
            }
        };
        for (row, values) in (sketch.rows..).zip(tensor.to_vec()?.chunks(width.max(1))) {
            if is_weight || self.source_rows.is_some() || self.attended.get(row) == Some(&true) {
                let bucket = &mut sketch.buckets[row % BUCKETS];
                for (&value, signs) in values.iter().zip(self.signs.iter().cycle()) {
                    let value = f64::from(value);
                    (0..PROJECTIONS).for_each(|at| bucket[at] += if signs >> at & 1 == 1 { value } else { -value });
                    bucket[PROJECTIONS] += value * value;
                }
            }
        }
        sketch.rows += rows;
        self.all.push(sketch);
        Ok(())
    }

    /// What rounding alone may come to in one step's tensors.
    pub fn tolerance(&self) -> f64 {
        match self.narrowest {
            Some(Precision::BF16) => 0.1,
            Some(Precision::F16) => 0.0125,
            _ => 5e-4,
        }
    }

    /// `theirs` has each sketch of another engine's, end to end, under its site, what it is and its width.
    pub fn against(&self, theirs: &Value) -> Parting {
        let theirs: std::collections::HashMap<_, _> = theirs.entries().iter().map(|(k, v)| (k.as_str(), v)).collect();
        let mut parting = Parting::default();
        for own in &self.all {
            let other = theirs.get(format!("{} {} {}", own.site, own.what, own.width).as_str());
            let Some(difference) = other.and_then(|other| own.difference(other)) else { continue };
            parting.compared += 1;
            // A sum over the tokens can cancel to far less than its terms, as a key's bias does to nothing.
            let slack = if own.phase() == Phase::Backward { 4.0 } else { 1.0 };
            if parting.at.is_some() {
                continue;
            } else if difference > slack * self.tolerance() && difference > JUMP * parting.agreement {
                parting.at = Some((own.clone(), difference));
            } else {
                (parting.agreement, parting.after) = (parting.agreement.max(difference), Some(own.clone()));
            }
        }
        parting
    }
}
