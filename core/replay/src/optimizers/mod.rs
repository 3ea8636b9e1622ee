//! Unscaling, clipping and the optimizer's step.

mod adafactor;
mod adam;
mod lion;
mod rmsprop;
mod sgd;
pub mod state;

use ckpt_audit_compute::{Formula, Later, Precision, Program, Real, Tensor, formula};
use ckpt_audit_sdk::text::{self, percent};

use crate::parameters::{Kind, Parameter, ParameterId, Parameters};
use crate::settings::{Optimizer, Settings};
use crate::tape::Gradients;
use crate::watch::{Tally, Watch, magnitude, peaks};
use crate::{Phase, Result, Step};
pub use rmsprop::KEEP as RMSPROP_ALPHA;

/// What happens to a gradient between the backward pass and the optimizer.
#[derive(Clone, Copy)]
pub struct Prepare {
    pub unscale: f32,
    pub clip: f32,
    pub precision: Precision,
}

impl Prepare {
    #[inline(always)]
    fn apply<R: Real>(self, gradient: R) -> R {
        ((gradient * self.unscale).round(self.precision) * self.clip).round(self.precision)
    }
}

formula! { pub PreparedSquare { prepare: Prepare } (gradient) -> [Total] {
    let gradient = prepare.apply(gradient);
    [gradient * gradient]
} }

pub fn formulas() -> Vec<Box<dyn Program>> {
    let prepare = Prepare { unscale: 0.5, clip: 0.7, precision: Precision::F16 };
    let all = [adafactor::formulas, adam::formulas, lion::formulas, rmsprop::formulas, sgd::formulas];
    [PreparedSquare { prepare }.program()].into_iter().chain(all.into_iter().flat_map(|it| it(prepare))).collect()
}

/// How many of one parameter's elements met each fate.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub updates: f64,
    pub rounded_away: f64,
    pub bad_weights: f64,
    pub bad_state: f64,
    zero_denominators: f64,
    with_momentum: f64,
    second_lost: f64,
}

/// A parameter that has been updated, with its gradient and its new state.
type Stepped = (ParameterId, Tensor, State);

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.updates += more.updates;
        self.rounded_away += more.rounded_away;
        self.bad_weights += more.bad_weights;
        self.bad_state += more.bad_state;
        self.zero_denominators += more.zero_denominators;
        self.with_momentum += more.with_momentum;
        self.second_lost += more.second_lost;
    }
}

impl Counts {
    /// Reads the totals of an optimizer's formula, which are its fields in order.
    pub fn of(update: &Later) -> Result<Self> {
        let [updates, rounded_away, bad_weights, bad_state, zero_denominators, with_momentum, second_lost] =
            update.get()?.totals;
        Ok(Self { updates, rounded_away, bad_weights, bad_state, zero_denominators, with_momentum, second_lost })
    }

    pub fn second_moments_lost(&self) -> f64 {
        Tally { hit: self.second_lost, of: self.with_momentum }.share()
    }

    /// Why the update of a parameter with `elements` values was not finite, when its state was before.
    pub fn explain(&self, elements: f64, eps: f64, precision: Precision) -> String {
        let (share, dtype) = (|count: f64| percent(count / elements), precision.name());
        if self.zero_denominators > 0.0 {
            let (share, eps) = (share(self.zero_denominators), text::number(eps));
            format!("{share} of its updates divide by zero: their second moment and eps = {eps} are both 0 in {dtype}")
        } else if self.bad_state > 0.0 {
            format!("{} of its optimizer state overflowed {dtype}", share(self.bad_state))
        } else {
            format!("the update made {} of it NaN or infinite in {dtype}", share(self.bad_weights))
        }
    }
}

/// What may differ from one parameter group to the next.
#[derive(Clone, Copy)]
pub struct Group {
    pub lr: f64,
    pub decay: f64,
}

/// Takes step number `step`, counted from 1, in place. The moments are those of [`state::layout`].
pub fn update(
    (settings, group): (&Settings, Group),
    step: u64,
    prepare: Prepare,
    [weight, gradient]: [&Tensor; 2],
    moments: &[Tensor],
) -> Result<Later> {
    match settings.optimizer {
        Optimizer::AdamW | Optimizer::Adam => adam::step((settings, group), step, prepare, [weight, gradient], moments),
        Optimizer::Adafactor => adafactor::step(group, step, prepare, [weight, gradient], moments),
        Optimizer::Sgd => sgd::step(settings, group, prepare, [weight, &moments[0], gradient]),
        Optimizer::Lion => lion::step(settings, group, prepare, [weight, &moments[0], gradient]),
        Optimizer::RmsProp => rmsprop::step(settings, group, prepare, [weight, &moments[0], &moments[1], gradient]),
    }
}

struct State {
    moments: Vec<Tensor>,
    steps: u64,
}

pub struct Stepper<'a> {
    settings: &'a Settings,
    parameters: &'a Parameters<'a>,
    /// By parameter; made at its first step.
    states: Vec<Option<State>>,
}

impl<'a> Stepper<'a> {
    pub fn new(settings: &'a Settings, parameters: &'a Parameters<'a>) -> Self {
        Self { settings, parameters, states: parameters.list.iter().map(|_| None).collect() }
    }

    /// The norm of all gradients once `scale` is divided out.
    pub fn norm(&self, gradients: &Gradients, scale: f64) -> Result<f64> {
        let mut squares = Vec::new();
        for (id, gradient) in gradients.iter().enumerate() {
            if let Some(gradient) = gradient {
                squares.push(PreparedSquare { prepare: self.prepare(id, scale, 1.0) }.totals([gradient])?);
            }
        }
        root_of_sum(&squares)
    }

    /// Updates the weights in place, and fills in what `step` says of that. It already holds the gradients' norm.
    pub fn step(
        &mut self,
        (mut gradients, scale): (Gradients, f64),
        rate: f64,
        step: &mut Step,
        watch: &mut Watch,
    ) -> Result<()> {
        let (settings, parameters) = (self.settings, self.parameters);
        let clip = self.clip(step.grad_norm.0);
        let (mut rounded_away, mut non_finite) = (Tally::default(), Tally::default());
        let mut review = |stepper: &mut Self, stepped: &mut Vec<(Stepped, Later)>| -> Result<()> {
            for (stepped, counts) in stepped.drain(..) {
                let counts = Counts::of(&counts)?;
                rounded_away.add(counts.rounded_away, counts.updates);
                non_finite.add(counts.bad_weights, parameters.list[stepped.0].count() as f64);
                step.second_moments_lost = step.second_moments_lost.max(counts.second_moments_lost());
                stepper.finish(stepped, &counts, watch)?;
            }
            Ok(())
        };
        let mut stepped = Vec::new();
        for (id, weight) in parameters.trainable() {
            let Some(gradient) = gradients[id].take() else { continue };
            let (parameter, prepare) = (&parameters.list[id], self.prepare(id, scale, clip));
            let mut state = self.states[id].take().map_or_else(|| self.first_state(id), Ok)?;
            state.steps += 1;
            let group = self.group(parameter, rate);
            let counts = update((settings, group), state.steps, prepare, [weight, &gradient], &state.moments)?;
            // On the CPU the counts are there at once, and the gradient can be freed. A GPU is waited for only once.
            let is_known = counts.is_known();
            stepped.push(((id, gradient, state), counts));
            if is_known {
                review(self, &mut stepped)?;
            }
        }
        review(self, &mut stepped)?;
        (step.updates_rounded_away, step.weights_non_finite) = (rounded_away.share(), non_finite.share());
        Ok(())
    }

    /// Blames the update if it is the first to make something that is not finite, and keeps the new state.
    fn finish(&mut self, (id, gradient, state): Stepped, counts: &Counts, watch: &mut Watch) -> Result<()> {
        if counts.bad_weights + counts.bad_state > 0.0 && watch.fault.is_none() {
            let (name, precision) = (&self.parameters.list[id].name, self.parameters.optimizer_precision(id));
            let peaks = peaks([&gradient].into_iter().chain(&state.moments))?;
            let kept = state::layout(self.settings, gradient.shape());
            let trail = ["gradient"].into_iter().chain(kept.iter().map(|kept| kept.what)).zip(peaks);
            watch.set_trail(trail.map(|(what, peak)| magnitude(Phase::Optimizer, name, what, peak, precision)));
            watch.fail(Phase::Optimizer, name, self.explain(id, counts)?);
        }
        // Without momentum SGD keeps nothing, and its buffer was only scratch space.
        self.states[id] = (self.settings.optimizer != Optimizer::Sgd || self.settings.momentum > 0.0).then_some(state);
        Ok(())
    }

    fn prepare(&self, id: ParameterId, scale: f64, clip: f32) -> Prepare {
        Prepare { unscale: scale.recip() as f32, clip, precision: self.parameters.optimizer_precision(id) }
    }

    /// The factor that `clip_grad_norm_` applies. It works in the gradients' dtype, and keeps NaN.
    fn clip(&self, norm: f64) -> f32 {
        let precisions = self.parameters.trainable().map(|(id, _)| self.parameters.optimizer_precision(id));
        let precision = precisions.reduce(Precision::promote).unwrap_or(Precision::F32);
        let Some(most) = self.settings.max_grad_norm else { return 1.0 };
        let factor = precision.round(most as f32 / precision.round(precision.round(norm as f32) + 1e-6));
        if factor > 1.0 { 1.0 } else { factor }
    }

    fn group(&self, parameter: &Parameter, rate: f64) -> Group {
        let spared = self.settings.is_trainers && parameter.kind == Kind::BiasOrNorm;
        Group {
            lr: rate * parameter.saved.rate_share.unwrap_or(1.0),
            decay: if parameter.saved.decays.unwrap_or(!spared) { self.settings.weight_decay } else { 0.0 },
        }
    }

    fn first_state(&self, id: ParameterId) -> Result<State> {
        let Parameter { saved, shape, .. } = &self.parameters.list[id];
        let saved = Some(saved).filter(|saved| state::resumes(self.settings, saved, shape));
        let precision = state::precision(self.settings, self.parameters.optimizer_precision(id));
        let load = |kept: state::Kept| {
            self.parameters.load_or_zeros(saved.and_then(|it| it.get(kept.key)), &kept.shape, precision)
        };
        let moments = state::layout(self.settings, shape).into_iter().map(load).collect::<Result<_>>()?;
        Ok(State { moments, steps: saved.map_or(0, |saved| saved.step) })
    }

    fn explain(&self, id: ParameterId, counts: &Counts) -> Result<String> {
        let precision = self.parameters.optimizer_precision(id);
        for moment in self.first_state(id)?.moments {
            if !peaks([&moment])?[0].is_finite() {
                return Ok(state_was_bad(precision));
            }
        }
        Ok(counts.explain(self.parameters.list[id].count() as f64, self.settings.eps, precision))
    }
}

/// The norm of some gradients, from their [`PreparedSquare`].
pub fn root_of_sum(squares: &[Later]) -> Result<f64> {
    Ok(squares.iter().try_fold(0.0, |sum, square| square.get().map(|square| sum + square.totals[0]))?.sqrt())
}

pub fn state_was_bad(precision: Precision) -> String {
    format!("its saved optimizer state is already NaN or infinite in {}", precision.name())
}
