//! Runs a formula on neighbouring values of one row, with the widest vectors that the processor has.

use pulp::{Arch, Simd, WithSimd};

use super::lanes::{LANES, Lanes};
use crate::formula::{MOST_KEPT, MOST_OPERANDS};
use crate::{Fate, Figures, Formula, Precision, Real};

#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Each(&'a [f32]),
    One(f32),
    /// The operand is the result in its place.
    Target,
}

pub struct Span<'a> {
    pub(super) sources: [Source<'a>; MOST_OPERANDS],
    /// One value for a row's sum or maximum, as the span is then the whole row.
    pub(super) targets: [Option<&'a mut [f32]>; MOST_KEPT],
    pub(super) precisions: [Precision; MOST_KEPT],
    pub(super) length: usize,
    pub(super) measures: bool,
}

/// What each lane has seen so far.
struct Seen<const O: usize> {
    folded: [Lanes; O],
    peak: Lanes,
    non_zero: Lanes,
    lost: Lanes,
}

const ZEROS: Lanes = Lanes([0.0; LANES]);

/// What leaves a sum or a maximum as it is.
#[inline(always)]
fn neutral(fate: Fate) -> f32 {
    if fate == Fate::RowMax { f32::NEG_INFINITY } else { 0.0 }
}

#[inline(always)]
fn only_first(mut lanes: Lanes, used: usize, otherwise: f32) -> Lanes {
    lanes.0[used..].fill(otherwise);
    lanes
}

/// Not a closure, which would not be inlined and so would lose the wider instructions.
struct Pass<'a, 'b, F, const I: usize, const O: usize>(&'a mut Span<'b>, F);

impl<F: Formula<I, O>, const I: usize, const O: usize> WithSimd for Pass<'_, '_, F, I, O> {
    type Output = Seen<O>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> Seen<O> {
        let Self(span, formula) = self;
        let folded = F::FATES.map(|fate| ZEROS.constant(neutral(fate)));
        let mut seen = Seen { folded, peak: ZEROS, non_zero: ZEROS, lost: ZEROS };
        let whole = span.length - span.length % LANES;
        for start in (0..whole).step_by(LANES) {
            span.run_lanes(&formula, start, LANES, &mut seen);
        }
        if whole < span.length {
            span.run_lanes(&formula, whole, span.length - whole, &mut seen);
        }
        seen
    }
}

impl Span<'_> {
    pub(crate) fn run<const I: usize, const O: usize, F: Formula<I, O>>(mut self, formula: &F, figures: &mut Figures) {
        let seen = Arch::new().dispatch(Pass(&mut self, *formula));
        let sum = |lanes: Lanes| lanes.0.iter().sum::<f32>();
        let mut totals = figures.totals.iter_mut();
        for (at, lanes) in seen.folded.into_iter().enumerate() {
            match (F::FATES[at], self.targets.get_mut(at)) {
                (Fate::RowSum, Some(Some(target))) => target[0] = sum(lanes),
                (Fate::RowMax, Some(Some(target))) => target[0] = lanes.0.into_iter().fold(f32::NEG_INFINITY, f32::max),
                (Fate::Total, _) => totals.next().into_iter().for_each(|total| *total += f64::from(sum(lanes))),
                _ => {}
            }
        }
        if self.measures {
            let peak = f32::from_bits(seen.peak.0.map(f32::to_bits).into_iter().max().unwrap_or(0));
            let (non_zero, lost) = (sum(seen.non_zero) as u64, sum(seen.lost) as u64);
            figures.merge(&Figures { peak, non_zero, lost, ..Figures::default() });
        }
    }

    #[inline(always)]
    fn run_lanes<const I: usize, const O: usize, F: Formula<I, O>>(
        &mut self,
        formula: &F,
        start: usize,
        used: usize,
        seen: &mut Seen<O>,
    ) {
        let mut operands = [ZEROS; I];
        for (at, operand) in operands.iter_mut().enumerate() {
            match (self.sources[at], self.targets.get(at)) {
                (Source::Each(values), _) => operand.0[..used].copy_from_slice(&values[start..][..used]),
                (Source::One(value), _) => *operand = ZEROS.constant(value),
                (Source::Target, Some(Some(values))) => operand.0[..used].copy_from_slice(&values[start..][..used]),
                (Source::Target, _) => {}
            }
        }
        let results = formula.apply(operands);
        // Written out, since the compiler does not unroll a loop this long, and would then not know each fate.
        macro_rules! each_result {
            ($($at:literal)*) => {$(
                if let Some(&result) = results.get($at) {
                    self.keep(($at, F::FATES[$at % O]), result, (start, used), seen);
                }
            )*};
        }
        each_result!(0 1 2 3 4 5 6 7 8 9);
    }

    #[inline(always)]
    fn keep<const O: usize>(
        &mut self,
        (at, fate): (usize, Fate),
        result: Lanes,
        (start, used): (usize, usize),
        seen: &mut Seen<O>,
    ) {
        let (result, so_far) = (only_first(result, used, neutral(fate)), seen.folded[at]);
        match fate {
            Fate::RowSum | Fate::Total => seen.folded[at] = so_far + result,
            Fate::RowMax => seen.folded[at] = result.exceeds(so_far).pick(result, so_far),
            Fate::Each => {
                let stored = result.round(self.precisions[at]);
                if at == 0 && self.measures {
                    seen.peak = seen.peak.widen_peak(result);
                    if self.precisions[0] != Precision::F32 {
                        seen.non_zero = seen.non_zero + result.is_non_zero();
                        seen.lost = seen.lost + result.is_non_zero() * stored.is_zero();
                    }
                }
                if let Some(target) = &mut self.targets[at] {
                    target[start..][..used].copy_from_slice(&stored.0[..used]);
                }
            }
        }
    }
}
