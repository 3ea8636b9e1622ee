//! Saved optimizers, and which algorithm each one is. A state dict does not name its class, so its keys have to.

use std::collections::{HashMap, HashSet};

use ckpt_audit_sdk::Value;

use super::last_word;

/// The entry beside `param_groups` under which plugins find [`SavedOptimizer::kind`].
const KIND: &str = "audit_kind";

/// Keys of a group or of a parameter's state that give an algorithm away. The first that fits decides.
const SIGNS: &[(&str, &[&str])] = &[
    ("schedule-free", &["weight_lr_power"]),
    ("prodigy", &["d_coef"]),
    ("d-adaptation", &["numerator_weighted", "gsq_weighted"]),
    ("apollo", &["scale_type"]),
    ("galore", &["update_proj_gap", "projector"]),
    ("soap", &["shampoo_beta"]),
    ("muon", &["ns_steps", "use_muon"]),
    ("came", &["exp_avg_res_row"]),
    ("adafactor", &["decay_rate", "beta2_decay", "exp_avg_sq_row", "row_var"]),
    ("adamax", &["exp_inf"]),
    ("nadam", &["momentum_decay", "schedule_decay", "mu_product"]),
    ("ademamix", &["exp_avg_slow", "t_alpha_beta3", "beta3_warmup"]),
    ("adan", &["exp_avg_diff", "no_prox"]),
    ("adabelief", &["exp_avg_var"]),
    ("lars", &["trust_coeff", "trust_coefficient"]),
    ("lamb", &["trust_ratio", "always_adapt", "max_coeff", "grad_averaging"]),
    ("rmsprop", &["centered"]),
    ("adagrad", &["lr_decay"]),
    ("adadelta", &["acc_delta"]),
    ("rprop", &["etas"]),
    ("asgd", &["lambd"]),
    ("lbfgs", &["history_size"]),
];

/// All that Adam and SGD keep for a parameter, with the master copies that some libraries put there.
const PLAIN_STATE: &[&str] = &[
    "step",
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    "kahan_comp",
    "master_param",
    "master_weight",
    "fp32_param",
    "param",
];

/// Options of relatives that keep the same state as Adam or SGD, and step otherwise.
const OF_VARIANTS: &[&str] =
    &["weight_decouple", "final_lr", "clip_exp", "wd_ratio", "mars_type", "initial_accumulator", "rectify"];

/// The `state_dict()` of a PyTorch optimizer, somewhere in a metadata tree.
pub struct SavedOptimizer<'a> {
    pub path: String,
    pub groups: &'a [Value],
    /// For each group, the state of each of its parameters; `Null` where none was created yet.
    pub states: Vec<Vec<&'a Value>>,
}

pub fn saved_optimizers(metadata: &Value) -> Vec<SavedOptimizer<'_>> {
    let mut found = Vec::new();
    metadata.walk(&mut |path, node| found.extend(SavedOptimizer::at(path, node)));
    found
}

/// Writes each optimizer's kind into the tree, so that no rule has to work it out again.
pub(super) fn label(node: &mut Value) {
    let kind = SavedOptimizer::at("", node).and_then(|optimizer| optimizer.kind());
    match node {
        Value::Map(entries) => {
            entries.iter_mut().for_each(|(_, child)| label(child));
            if let Some(kind) = kind {
                entries.retain(|(key, _)| key != KIND);
                entries.push((KIND.to_owned(), kind.into()));
            }
        }
        Value::List(items) => items.iter_mut().for_each(label),
        _ => {}
    }
}

impl<'a> SavedOptimizer<'a> {
    fn at(path: &str, node: &'a Value) -> Option<Self> {
        let (Value::List(groups), Value::Map(state)) = (node.get("param_groups"), node.get("state")) else {
            return None;
        };
        // Keys are positions today, and were addresses before PyTorch 1.6.
        let mut by_key: HashMap<_, _> = state.iter().map(|(key, state)| (key.as_str(), state)).collect();
        // Each state is given out once, or a file could list one large state a million times.
        let mut state_of = |param: &Value| by_key.remove(param.to_string().as_str()).unwrap_or(&Value::Null);
        let states =
            groups.iter().map(|group| group.get("params").items().iter().map(&mut state_of).collect()).collect();
        Some(Self { path: path.to_owned(), groups, states })
    }

    /// The algorithm, as the recipe's `optimizer` names it. `None` when no hyperparameter was saved, as in an elastic
    /// ZeRO checkpoint.
    pub fn kind(&self) -> Option<&'static str> {
        let first = self.groups.first().filter(|group| group.entries().len() > 1)?;
        let state = self.state_keys();
        let in_groups = |key: &str| self.groups.iter().any(|group| group.has(key));
        let signed = SIGNS.iter().find(|(_, signs)| signs.iter().any(|sign| state.contains(sign) || in_groups(sign)));
        if let Some((kind, _)) = signed {
            return Some(kind);
        } else if self.is_bitsandbytes() {
            return Some(of_bitsandbytes(first, &state));
        }
        let is_quantized = state.contains("codes");
        let is_plain = (is_quantized || state.iter().all(|key| PLAIN_STATE.contains(key)))
            && !OF_VARIANTS.iter().any(|option| in_groups(option));
        let has_betas = first.has("betas") || first.has("beta2");
        let keeps_squares = state.contains("exp_avg_sq") || state.is_empty() && first.has("eps");
        let is_off = |key: &str| first.get(key).as_bool() == Some(false);
        Some(match () {
            _ if !has_betas && is_plain && (first.has("nesterov") || state.contains("momentum_buffer")) => "sgd",
            _ if !has_betas && first.has("rho") => "adadelta",
            _ if !has_betas => "other",
            _ if !keeps_squares && is_plain && !first.has("eps") => "lion",
            _ if !keeps_squares => "other",
            _ if is_quantized => "adamw-8bit",
            _ if first.has("kahan_sum") && !is_off("kahan_sum") => "adamw-compensated",
            _ if !is_plain => "adam-variant",
            // PyTorch's own Adam always has `amsgrad`. RAdam has the same state and its other options.
            _ if first.has("differentiable") && !first.has("amsgrad") => "radam",
            _ if first.has("maximize") && !first.has("amsgrad") => "adam-variant",
            // Before PyTorch 2.6 the state of Adam and of AdamW look the same.
            _ if is_off("decoupled_weight_decay") || is_off("decouple_wd") => "adam",
            _ => "adamw",
        })
    }

    /// Whether it is one of bitsandbytes', whose groups have `betas` and an `eps` whatever the algorithm uses.
    pub fn is_bitsandbytes(&self) -> bool {
        let has_its_state = |state: &&Value| state.has("state1") || state.has("__bnb_optimizer_quant_state__");
        // Before their first step, its Lion and SGD are known by an eps of 0 among just these options.
        let is_unstepped = |group: &Value| {
            self.states.iter().flatten().all(|state| state.entries().is_empty())
                && ["lr", "betas", "weight_decay"].iter().all(|key| group.has(key))
                && !["amsgrad", "bias_correction", "correct_bias", "t_alpha"].iter().any(|key| group.has(key))
                && group.get("eps").as_f64() == Some(0.0)
        };
        self.states.iter().flatten().any(has_its_state) || self.groups.first().is_some_and(is_unstepped)
    }

    /// The names under which anything is kept for a parameter, at any depth.
    fn state_keys(&self) -> HashSet<&'a str> {
        let mut keys = HashSet::new();
        for state in self.states.iter().flatten() {
            state.walk(&mut |_, node| keys.extend(node.entries().iter().map(|(key, _)| last_word(key))));
        }
        keys
    }
}

/// bitsandbytes keeps SGD's momentum and RMSprop's alpha in `betas`.
fn of_bitsandbytes(group: &Value, state: &HashSet<&str>) -> &'static str {
    let betas = group.get("betas").items();
    let is_zero = |value: Option<&Value>| value.and_then(Value::as_f64) == Some(0.0);
    let (has_two_moments, has_no_eps) = (state.contains("state2"), is_zero(Some(group.get("eps"))));
    match () {
        _ if betas.len() == 3 => "ademamix",
        _ if state.contains("unorm_vec") => ["lars", "lamb"][usize::from(has_two_moments)],
        _ if has_two_moments => ["adamw-32bit", "adamw-8bit"][usize::from(state.contains("qmap1"))],
        _ if has_no_eps && is_zero(betas.get(1)) => "sgd",
        _ if has_no_eps => "lion",
        _ if is_zero(betas.first()) => "adagrad",
        _ => "rmsprop",
    }
}
