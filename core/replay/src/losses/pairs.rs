//! TRL's losses on pairs: DPO's kinds and their mixtures, CPO, SimPO and ORPO.

use super::objective::{Objective, Term};
use super::{Loss, Part, at_least_zero, sigmoid};

/// A micro-batch, in which each chosen sequence is followed by its rejected one.
pub struct Pairs<'a> {
    /// The policy's log-probabilities, and under ORPO then those of the prompts.
    pub sums: &'a [f64],
    /// How many tokens each is over.
    pub counts: &'a [usize],
    /// For each sequence, less the reference's where there is one.
    pub scores: &'a [f64],
}

/// `-logsigmoid(x)` and its derivative.
fn surprise(x: f64) -> (f64, f64) {
    (at_least_zero(-x) + (-x.abs()).exp().ln_1p(), -sigmoid(-x))
}

/// The same with the weight `other` on the opposite outcome.
fn hedged(x: f64, own: f64, other: f64) -> (f64, f64) {
    let (right, wrong) = (surprise(x), surprise(-x));
    (own * right.0 + other * wrong.0, own * right.1 - other * wrong.1)
}

pub fn mean(loss: Loss, objective: &Objective, beta: f64, pairs: &Pairs) -> Part {
    let mut part = Part { slopes: vec![0.0; pairs.sums.len()], ..Part::default() };
    for &(term, weight) in &objective.terms {
        match term {
            Term::Sft => pairs.add_likelihood(weight, &mut part),
            _ => pairs.add_margins(term, (loss, objective, beta), weight, &mut part),
        }
    }
    // DPO counts an answer with no label as one token, and the others divide by 0.
    if !loss.has_reference() && part.loss.is_nan() && pairs.counts[..pairs.scores.len()].contains(&0) {
        part.undefined = Some("an answer has no supervised token, so the mean over its tokens is 0/0");
    }
    part
}

impl Pairs<'_> {
    /// The mean loss on the tokens of the chosen sequences.
    fn add_likelihood(&self, weight: f64, part: &mut Part) {
        let chosen = || (0..self.sums.len()).step_by(2);
        let tokens = chosen().map(|at| self.counts[at]).sum::<usize>() as f64;
        if tokens == 0.0 {
            part.undefined = Some("no chosen token is supervised, so the mean over them is 0/0");
        }
        for at in chosen() {
            part.loss -= weight * self.sums[at] / tokens;
            part.slopes[at] -= weight / tokens;
        }
    }

    fn add_margins(&self, term: Term, (loss, objective, beta): (Loss, &Objective, f64), weight: f64, part: &mut Part) {
        let (share, noise) = (weight / (self.scores.len() / 2) as f64, objective.pair_smoothing);
        // A sequence's reward, and the derivative of that by its log-probability.
        let reward = |at: usize| {
            let tokens = self.counts[at].max(usize::from(loss.has_reference())) as f64;
            let mean = self.scores[at] / tokens;
            match term {
                Term::Odds => (mean - (-mean.exp_m1()).ln(), -1.0 / mean.exp_m1() / tokens),
                Term::Ipo | Term::SigmoidNorm | Term::Simpo => (mean, 1.0 / tokens),
                _ => (self.scores[at], 1.0),
            }
        };
        for chosen in (0..self.scores.len()).step_by(2) {
            let [(good, by_good), (bad, by_bad)] = [chosen, chosen + 1].map(reward);
            let (gap, by_beta) = (good - bad, |(value, slope): (f64, f64)| (value, slope * beta));
            let (value, slope) = match term {
                Term::Odds => hedged(gap, beta, 0.0),
                Term::Ipo => ((gap - 0.5 / beta).powi(2), 2.0 * gap - 1.0 / beta),
                Term::Hinge => (at_least_zero(1.0 - beta * gap), if beta * gap < 1.0 { -beta } else { 0.0 }),
                Term::Robust => {
                    by_beta(hedged(beta * gap, (1.0 - noise) / (1.0 - 2.0 * noise), -noise / (1.0 - 2.0 * noise)))
                }
                Term::Simpo => by_beta(hedged(beta * gap - objective.simpo_gamma, 1.0 - noise, noise)),
                // DPO's own sigmoid takes no smoothing.
                _ if loss.has_reference() => by_beta(surprise(beta * gap)),
                _ => by_beta(hedged(beta * gap, 1.0 - noise, noise)),
            };
            part.loss += share * value;
            part.slopes[chosen] += share * slope * by_good;
            part.slopes[chosen + 1] -= share * slope * by_bad;
        }
    }
}
