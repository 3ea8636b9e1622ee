//! A mixture of experts: the router's choice, each expert's tokens, and the loss that keeps the experts' loads even.
//!
//! The choice decides which weights are read, so it is made on the host.

use std::cell::OnceCell;
use std::rc::Rc;

use ckpt_audit_compute::{Precision, Tensor};

use crate::Result;
use crate::tape::{Backward, Forward, Var};

#[derive(Clone, Copy)]
pub struct Routing {
    /// How many experts each token goes to.
    pub chosen: usize,
    /// Whether their weights are made to add up to 1.
    pub normalises: bool,
    /// Whether those stay in float32, or take the logits' dtype.
    pub keeps_float32: bool,
}

/// Where one layer's tokens go.
pub struct Routes {
    /// The softmax of the router's logits.
    chances: Var,
    values: Vec<f32>,
    /// Each expert with one of its tokens, in order.
    pairs: Vec<(usize, usize)>,
}

impl Forward<'_> {
    pub fn route(&mut self, site: &str, logits: &Var, Routing { chosen, .. }: Routing) -> Result<Routes> {
        let (shape @ [_, experts], slot) = (logits.tensor.sizes(), logits.slot);
        let (mut values, mut pairs) = (logits.tensor.to_vec()?, Vec::new());
        for (token, row) in values.chunks_mut(experts).enumerate() {
            let largest = row.iter().copied().fold(f32::MIN, f32::max);
            row.iter_mut().for_each(|value| *value = (*value - largest).exp());
            let total: f32 = row.iter().sum();
            row.iter_mut().for_each(|value| *value /= total);
            let mut best: Vec<_> = (0..experts).collect();
            best.sort_by(|&one, &other| row[other].total_cmp(&row[one]));
            pairs.extend(best[..chosen].iter().map(|&expert| (expert, token)));
        }
        pairs.sort_unstable();

        let (tensor, kept) = (logits.tensor.device().tensor(&values, &shape, Precision::F32)?, values.clone());
        let chances = self.unwatched(site, (tensor, Precision::F32), slot.wants_gradient(), move |back, gradient| {
            let mut to_logits = gradient.to_vec()?;
            for (row, chances) in to_logits.chunks_mut(experts).zip(kept.chunks(experts)) {
                let mean: f32 = row.iter().zip(chances).map(|(slope, chance)| slope * chance).sum();
                row.iter_mut().zip(chances).for_each(|(slope, chance)| *slope = (*slope - mean) * chance);
            }
            back.give(slot, gradient.device().tensor(&to_logits, &shape, Precision::F32)?)
        });
        Ok(Routes { chances, values, pairs })
    }

    /// Runs each expert that has tokens on those alone, and adds up the results by their weights.
    pub fn mix(
        &mut self,
        site: &str,
        x: &Var,
        (routes, routing): (&Routes, Routing),
        mut expert: impl FnMut(&mut Self, usize, &Var) -> Result<Var>,
    ) -> Result<Var> {
        let (slot, shape) = (x.slot, x.tensor.sizes::<2>());
        let tokens_of = |pairs: &[(usize, usize)]| pairs.iter().map(|pair| Some(pair.1)).collect::<Vec<_>>();
        // The experts share one gradient, which the first hands on, since its turn comes last.
        let (shared, mut results) = (Rc::new(OnceCell::<Tensor>::new()), Vec::new());
        for pairs in routes.pairs.chunk_by(|one, other| one.0 == other.0) {
            let (tokens, shared, is_first) = (tokens_of(pairs), shared.clone(), results.is_empty());
            let own = x.tensor.gather(&tokens)?;
            let own = self.unwatched(site, (own, slot.precision), slot.wants_gradient(), move |back, gradient| {
                let sums = shared
                    .get()
                    .map_or_else(|| gradient.device().zeros(&shape, Precision::F32), |it| Ok(it.clone()))?;
                gradient.scatter_add(&tokens, shared.get_or_init(|| sums.clone()))?;
                if is_first { back.give(slot, sums) } else { Ok(()) }
            });
            results.push(expert(self, pairs[0].0, &own)?);
        }
        let results = self.join(site, &results, 0)?;
        let precision = if routing.keeps_float32 { Precision::F32 } else { results.slot.precision };
        let weights = self.weights(site, routes, routing.normalises, precision)?;
        let weighted = self.multiply(site, &results, &weights)?;

        let (tokens, sums) = (tokens_of(&routes.pairs), x.tensor.device().zeros(&shape, Precision::F32)?);
        weighted.tensor.scatter_add(&tokens, &sums)?;
        let to = weighted.slot;
        self.output((site, "sum"), sums, slot.precision, to.wants_gradient(), move |back, gradient| {
            back.pass_on(to, gradient.gather(&tokens)?, slot.precision)
        })
    }

    /// A column, with the weight of each of the routes' pairs.
    fn weights(&mut self, site: &str, routes: &Routes, normalises: bool, precision: Precision) -> Result<Var> {
        let (shape @ [tokens, experts], slot) = (routes.chances.tensor.sizes(), routes.chances.slot);
        let (pairs, mut totals) = (routes.pairs.clone(), vec![if normalises { 0.0 } else { 1.0 }; tokens]);
        let chance = |&(expert, token): &(usize, usize)| routes.values[token * experts + expert];
        pairs.iter().filter(|_| normalises).for_each(|pair| totals[pair.1] += chance(pair));
        let weights: Vec<_> = pairs.iter().map(|pair| chance(pair) / totals[pair.1]).collect();
        let column = self.parameters.device().tensor(&weights, &[weights.len(), 1], precision)?;
        Ok(self.unwatched(site, (column, precision), slot.wants_gradient(), move |back, gradient| {
            let (slopes, mut means) = (gradient.to_vec()?, vec![0.0; tokens]);
            for ((pair, slope), weight) in pairs.iter().zip(&slopes).zip(&weights).filter(|_| normalises) {
                means[pair.1] += slope * weight;
            }
            let mut to_chances = vec![0.0; tokens * experts];
            for (&(expert, token), slope) in pairs.iter().zip(slopes) {
                to_chances[token * experts + expert] = (slope - means[token]) / totals[token];
            }
            back.give(slot, gradient.device().tensor(&to_chances, &shape, Precision::F32)?)
        }))
    }

    /// Adds a layer to the loads of the layers before: each expert's summed chances, and then its count of tokens.
    pub fn add_loads(&mut self, site: &str, routes: &Routes, before: Option<&Var>) -> Result<Var> {
        let (shape @ [_, experts], slot) = (routes.chances.tensor.sizes(), routes.chances.slot);
        let attended = self.inputs.tokens.attended.clone();
        let mut loads = before.map_or(Ok(vec![0.0; 2 * experts]), |before| before.tensor.to_vec())?;
        for (chances, _) in routes.values.chunks(experts).zip(&attended).filter(|(_, is_attended)| **is_attended) {
            loads.iter_mut().zip(chances).for_each(|(load, chance)| *load += chance);
        }
        routes.pairs.iter().filter(|pair| attended[pair.1]).for_each(|pair| loads[experts + pair.0] += 1.0);

        let loads = self.parameters.device().tensor(&loads, &[2, experts], Precision::F32)?;
        let before = before.map(|before| before.slot).filter(|before| before.wants_gradient());
        let rule = move |back: &mut Backward, gradient: Tensor| {
            let rows: Vec<_> = attended.iter().map(|is_attended| is_attended.then_some(0)).collect();
            back.give(slot, gradient.gather(&rows)?.reshape(&shape)?)?;
            before.map_or(Ok(()), |before| back.pass_on(before, gradient, Precision::F32))
        };
        Ok(self.unwatched(site, (loads, Precision::F32), slot.wants_gradient() || before.is_some(), rule))
    }
}

/// The router's loss for the loads of all layers, and its derivative by each of them.
pub fn balance(loads: &[f32]) -> (f64, Vec<f64>) {
    let (chances, counts) = loads.split_at(loads.len() / 2);
    // Each token's chances add up to 1.
    let tokens = chances.iter().copied().map(f64::from).sum::<f64>().round();
    let slopes = counts.iter().map(|&count| f64::from(count) * counts.len() as f64 / (tokens * tokens));
    let slopes: Vec<_> = slopes.chain(counts.iter().map(|_| 0.0)).collect();
    (slopes.iter().zip(chances).map(|(slope, &chance)| slope * f64::from(chance)).sum(), slopes)
}
