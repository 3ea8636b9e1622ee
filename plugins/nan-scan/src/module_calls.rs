//! The calls of modules that a captured step lists, and the search among them for where NaN began.

use std::collections::HashSet;

use ckpt_audit_sdk::text::{count, grouped, number};
use ckpt_audit_sdk::{Dtype, Value};

/// Masks hide at least this share of a tensor, as a rule, and overflows touch less.
const MASKED_SHARE: f64 = 0.1;
const MASKING_OPS: [&str; 6] = ["MaskedFill", "Where", "Triu", "IndexPut", "Scatter", "CopySlices"];
/// Classes that only do arithmetic, so that minus infinity from one is never a mask.
const ARITHMETIC: [&str; 6] = ["Linear", "Conv1d", "Conv1D", "Conv2d", "Conv3d", "Norm"];

/// What was measured of one tensor.
#[derive(Clone, Copy)]
pub struct Measured<'a>(pub &'a Value);

impl<'a> Measured<'a> {
    fn count(self, key: &str) -> u64 {
        self.0.get(key).as_u64().unwrap_or(0)
    }

    pub fn name(self) -> &'a str {
        self.0.get("name").as_str().unwrap_or_default()
    }

    pub fn dtype(self) -> Dtype {
        self.0.get("dtype").as_str().and_then(Dtype::parse).unwrap_or_default()
    }

    /// The autograd node that made it.
    pub fn op(self) -> Option<&'a str> {
        self.0.get("op").as_str()
    }

    /// Whether a gradient's non-finite values stopped short of every weight.
    pub fn is_absorbed(self) -> bool {
        self.0.get("absorbed").as_bool() == Some(true)
    }

    pub fn size(self) -> f64 {
        self.0.get("shape").items().iter().filter_map(Value::as_f64).product()
    }

    /// The greatest finite magnitude.
    pub fn peak(self) -> f64 {
        ["min", "max"].iter().filter_map(|key| self.0.get(key).as_f64()).fold(0.0, |peak, end| peak.max(end.abs()))
    }

    /// The least and the greatest finite value, if there is any.
    pub fn range(self) -> Option<(f64, f64)> {
        self.0.get("min").as_f64().zip(self.0.get("max").as_f64())
    }

    pub fn nan(self) -> u64 {
        self.count("nan")
    }

    pub fn inf(self) -> u64 {
        self.count("pos_inf").saturating_add(self.count("neg_inf"))
    }

    pub fn is_finite(self) -> bool {
        self.nan() == 0 && self.inf() == 0
    }

    /// Whether it holds what no mask does. Minus infinity as a whole result, such as a loss, is no mask either.
    pub fn is_bad(self) -> bool {
        self.nan() > 0 || self.count("pos_inf") > 0 || !self.is_finite() && self.0.get("shape").items().is_empty()
    }

    fn looks_masked(self) -> bool {
        match self.op() {
            Some(op) if MASKING_OPS.iter().any(|masking| op.starts_with(masking)) => true,
            Some(op) if op.starts_with("Log") && !op.starts_with("LogSoftmax") => false,
            _ => self.inf() as f64 >= MASKED_SHARE * self.size() || self.0.get("max").as_f64() == Some(0.0),
        }
    }

    /// `12 NaN values of 1,024 (float16)`.
    pub fn damage(self) -> String {
        let what = match (self.nan(), self.inf()) {
            (0, _) if self.size() == 1.0 && self.count("neg_inf") > 0 => {
                return format!("minus infinity ({})", self.dtype());
            }
            (0, _) if self.size() == 1.0 => return format!("infinity ({})", self.dtype()),
            _ if self.size() == 1.0 => return format!("NaN ({})", self.dtype()),
            (nan, 0) => count(nan, "NaN value"),
            (0, inf) => count(inf, "infinite value"),
            (nan, inf) => format!("{} NaN and {}", grouped(nan), count(inf, "infinite value")),
        };
        format!("{what} of {} ({})", grouped(self.size() as u64), self.dtype())
    }
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// Its place in the step's list.
    pub index: usize,
    entry: &'a Value,
}

impl<'a> Call<'a> {
    /// `None` for code outside the model, and empty for the model itself.
    pub fn module(self) -> Option<&'a str> {
        self.entry.get("module").as_str()
    }

    pub fn class(self) -> &'a str {
        self.entry.get("class").as_str().unwrap_or_default()
    }

    /// The module's name or, for the model itself, its class.
    pub fn site(self) -> &'a str {
        self.module().map_or("loss", |module| if module.is_empty() { self.class() } else { module })
    }

    /// `layers.3.norm (RMSNorm)`.
    pub fn title(self) -> String {
        match self.module() {
            None => "the code outside the model".to_owned(),
            Some("") => format!("the model itself ({})", self.class()),
            Some(module) => format!("{module} ({})", self.class()),
        }
    }

    pub fn depth(self) -> u64 {
        self.entry.get("depth").as_u64().unwrap_or(0)
    }

    pub fn inputs(self) -> impl Iterator<Item = Measured<'a>> {
        self.entry.get("inputs").items().iter().map(Measured)
    }

    pub fn outputs(self) -> impl Iterator<Item = Measured<'a>> {
        self.entry.get("outputs").items().iter().map(Measured)
    }

    /// `finite inputs (up to 312)`, leaving out masks.
    pub fn describe_inputs(self, noun: &str) -> String {
        let values = self.inputs().filter(|input| input.is_finite() && !input.name().contains("mask"));
        match values.map(Measured::peak).reduce(f64::max) {
            Some(peak) => format!("finite {noun} (up to {})", number(peak)),
            None => format!("finite {noun}"),
        }
    }

    /// An output with minus infinity that the module made itself, and that is no mask.
    fn sunk_output(self) -> Option<Measured<'a>> {
        let is_arithmetic = ARITHMETIC.iter().any(|class| self.class().ends_with(class));
        let is_masker = [self.class(), self.site().rsplit('.').next().unwrap_or_default()]
            .iter()
            .any(|name| name.to_lowercase().contains("mask"));
        let is_unmeant = |output: &Measured| !is_masker && (is_arithmetic || !output.looks_masked());
        let mut sunk = self.outputs().filter(|output| !output.is_finite());
        sunk.find(is_unmeant).filter(|_| self.inputs().all(Measured::is_finite))
    }
}

/// Where a value that is not finite first shows in a forward pass.
#[derive(Clone, Copy)]
pub enum Origin<'a> {
    /// The module made `damage`: its output or else, in its own code, an input of `before`.
    Module { call: Call<'a>, damage: Measured<'a>, before: Option<Call<'a>> },
    /// The outermost module was given it.
    Input { call: Call<'a>, damage: Measured<'a> },
}

/// The calls of one phase. Forward calls are listed as they return, so a module follows those inside it.
pub struct Calls<'a>(Vec<Call<'a>>);

impl<'a> Calls<'a> {
    pub fn of(manifest: &'a Value, phase: &str) -> Self {
        let all = manifest.get("calls").items().iter().enumerate().map(|(index, entry)| Call { index, entry });
        Self(all.filter(|call| call.entry.get("phase").as_str() == Some(phase)).collect())
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Call<'a>> {
        self.0.iter().copied()
    }

    /// The first fault that reaches the end of its pass or, with `even_absorbed`, the first of all.
    pub fn origin(&self, even_absorbed: bool) -> Option<Origin<'a>> {
        let parents = self.parents();
        let mut is_absorbed = vec![false; self.0.len()];
        for (at, parent) in parents.iter().enumerate().rev().filter(|_| !even_absorbed) {
            let is_clean = |call: Call| call.outputs().next().is_some() && !call.outputs().any(Measured::is_bad);
            is_absorbed[at] = parent.is_some_and(|parent| is_absorbed[parent] || is_clean(self.0[parent]));
        }
        let has_fault = |call: Call| {
            // A module that raised, or that samples tokens, has no output to measure.
            call.outputs().any(Measured::is_bad)
                || call.outputs().next().is_none() && call.inputs().any(Measured::is_bad)
        };
        let first = (0..self.0.len()).find(|&at| !is_absorbed[at] && has_fault(self.0[at]))?;

        let (mut at, mut inner) = (first, None);
        while let Some(damage) = self.0[at].inputs().find(|input| input.is_bad()) {
            inner = Some((self.0[at], damage));
            let Some(parent) = parents[at] else { return Some(Origin::Input { call: self.0[at], damage }) };
            at = parent;
        }
        let call = self.0[at];
        let damage = inner.map(|(_, damage)| damage).or(call.outputs().find(|output| output.is_bad()))?;
        // Minus infinity from an overflow turns to NaN further on. It may have come through a module inside.
        let pass_start = self.0[..first].iter().rposition(|call| call.depth() == 0).map_or(0, |end| end + 1);
        let is_inside_first = |&earlier: &usize| parents[earlier] == Some(first) || parents[earlier] == Some(at);
        let has_met_it = self.0[first].inputs().any(|input| !input.is_finite())
            || (pass_start..first).filter(is_inside_first).any(|it| self.0[it].outputs().any(|out| !out.is_finite()));
        let from =
            if self.0[first].depth() == 0 && self.0[first].inputs().any(|it| !it.is_finite()) { 0 } else { pass_start };
        let sunk = Self(self.0[from..first].to_vec()).first_sunk().filter(|_| has_met_it);
        sunk.or(Some(Origin::Module { call, damage, before: inner.map(|(call, _)| call) }))
    }

    /// The first module that made minus infinity which is no mask.
    pub fn first_sunk(&self) -> Option<Origin<'a>> {
        let has_sunk = |call: &Call| call.outputs().any(|output| !output.is_finite());
        let passing_on: HashSet<_> =
            self.0.iter().zip(self.parents()).filter(|(it, _)| has_sunk(it)).map(|(_, parent)| parent).collect();
        let mut makers = self.iter().enumerate().filter(|(at, _)| !passing_on.contains(&Some(*at)));
        makers.find_map(|(_, call)| Some(Origin::Module { call, damage: call.sunk_output()?, before: None }))
    }

    fn parents(&self) -> Vec<Option<usize>> {
        let (mut parents, mut waiting) = (vec![None; self.0.len()], Vec::<usize>::new());
        for (at, call) in self.0.iter().enumerate() {
            while let Some(child) = waiting.pop_if(|child| self.0[*child].depth() > call.depth()) {
                parents[child] = Some(at);
            }
            waiting.push(at);
        }
        parents
    }
}
