//! One judge and one search, for any way of running a step. A job only measures; what that means is decided here.

mod divergence;
mod rates;
mod search;
mod update;
mod verdict;

use ckpt_audit_compute::Precision;
pub use divergence::{Level, Trend};
pub use rates::{WARMUP, put_best_last};
pub use search::{Candidates, change, for_loss, for_precision, search};
pub use update::{Group, Sums, Update};
pub use verdict::judge;

use crate::settings::Settings;
use crate::{Assignments, Fault, Phase, Result, Run, Step};

pub trait Job {
    /// Typed settings, with whatever else the job works out from them before it runs.
    type Plan;

    /// The user's settings with `change` made.
    fn plan(&self, change: &Assignments) -> Result<Self::Plan>;

    fn setup(plan: &Self::Plan) -> &Setup;

    /// Runs the plan and, if it stays finite, compares its update with that of its [`Settings::reference`].
    fn measure(&mut self, plan: &Self::Plan, asked: &Asked<Self::Plan>) -> Result<Outcome>;

    /// Whether this job could not tell the two apart.
    fn are_alike(one: &Self::Plan, other: &Self::Plan) -> bool {
        Self::setup(one).settings == Self::setup(other).settings
    }

    /// The changes that fit a failure.
    fn candidates(&self, setup: &Setup, fault: &Fault) -> Candidates {
        let by_memory =
            if fault.phase == Phase::Loss { for_loss(&setup.settings) } else { for_precision(setup, fault) };
        let rows = fault.are_rows_to_blame.then(|| [&setup.settings.drop_rows[..], &fault.rows].concat());
        Candidates { by_memory, last: rows.map(|rows| Assignments::from_iter([("drop_rows", rows.into())])) }
    }

    /// Whether a run can take more steps than one, as a warm-up does.
    fn has_many_steps(&self) -> bool {
        false
    }

    /// Why a search cannot try this change.
    fn obstacle(_change: &Assignments) -> Option<&'static str> {
        None
    }
}

/// What some settings come to for one model.
#[derive(Clone)]
pub struct Setup {
    pub settings: Settings,
    /// What the model and its trainable weights are held in, whether that was set or is as they are stored.
    pub dtype: Precision,
    pub trainable_dtype: Precision,
    /// The settings that are known to be in effect, as `--set` spells them.
    pub in_effect: Assignments,
    pub has_adapter: bool,
    pub trains_everything: bool,
    /// What a trainer would hold for weights, gradients and optimizer state.
    pub training_bytes: u64,
}

pub struct Asked<'a, Plan> {
    /// For progress.
    pub name: &'a str,
    /// The user's own settings, whose eps the reference takes.
    pub baseline: &'a Plan,
    /// The rows that the baseline failed on, which the run has to reach.
    pub failed_on: &'a [u64],
    /// Whether the steps after a fault are of no interest.
    pub stops_at_fault: bool,
}

pub struct Outcome {
    pub run: Run,
    /// Every step, with those that were run beyond the ones asked for.
    pub steps: Vec<Step>,
    /// It means nothing if the run was not finite.
    pub reference: Reference,
}

/// What the same training did in float32.
#[derive(Default)]
pub struct Reference {
    pub is_finite: bool,
    pub has_gradient: bool,
    pub sums: Sums,
}
