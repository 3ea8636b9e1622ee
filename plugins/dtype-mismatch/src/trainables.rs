//! The plan's trainables, with their tensors at hand, and what the rules say of them.

use ckpt_audit_sdk::text::{self, count, fold_names};
use ckpt_audit_sdk::{Dtype, Finding, Recipe, Report, Role, Rule, Run, Source, Tensor};

/// The settings that decide what trains, and in which dtype.
const DECIDING: [&str; 4] = ["dtype", "trainable_dtype", "master_weights", "lora_r"];

pub struct Trainable<'a> {
    pub weight: Option<&'a Tensor>,
    pub moments: Vec<&'a Tensor>,
    pub dtype: Dtype,
    pub set_by: Option<&'a str>,
}

pub struct Trainables<'a> {
    pub all: Vec<Trainable<'a>>,
    /// Whether an adapter trains, on a frozen model.
    pub is_adapter: bool,
}

pub fn is_lora(tensor: &Tensor) -> bool {
    text::is_lora(tensor.key())
}

/// Whether this is a captured step, whose tensors have the dtypes that they trained in.
pub fn is_captured(run: &Run) -> bool {
    run.captured_step().is_some()
}

/// The dtype that a setting casts tensors to. What was observed in a captured step only sums up their own.
pub fn cast_by(run: &Run, key: &str) -> Option<Dtype> {
    let is_observed = key != "autocast" && is_captured(run) && run.recipe().get(key)?.source <= Source::Checkpoint;
    run.recipe().dtype(key).filter(|_| !is_observed)
}

/// The float weights of the model, with its base.
pub fn weights<'a>(run: &'a Run) -> impl Iterator<Item = &'a Tensor> {
    run.tensors().iter().filter(|tensor| tensor.role == Role::Weight && tensor.dtype.is_float())
}

/// Whether its dtype is more than a guess at a plain loop.
pub fn is_certain(run: &Run, trainable: &Trainable) -> bool {
    trainable.set_by.is_none_or(|key| run.recipe().known(key).is_some())
}

impl<'a> Trainables<'a> {
    pub fn of(run: &'a Run) -> Self {
        let tensors = run.tensors();
        let all = run.plan().trainables.iter().map(|planned| Trainable {
            weight: planned.weight.map(|index| &tensors[index]),
            moments: planned.moments.iter().map(|&index| &tensors[index]).collect(),
            dtype: planned.dtype,
            set_by: Some(planned.set_by.as_str()).filter(|key| !key.is_empty()),
        });
        Self { all: all.collect(), is_adapter: run.plan().trains_adapter }
    }

    /// Whether a rule about half-precision trainables has something to judge. It needs the settings that decide them
    /// and, if any is in half precision, `others`.
    pub fn can_judge(&self, rule: &Rule, run: &Run, others: &[&str], report: &mut Report) -> bool {
        let recipe = run.recipe();
        if !recipe.training {
            report.inapplicable(rule, "no training settings");
        } else if self.all.is_empty() {
            report.inapplicable(rule, "no trainable weights");
        }
        let has_half = self.all.iter().any(|trainable| trainable.dtype.is_half());
        let has_half = has_half || run.plan().master_dtype.is_some_and(Dtype::is_half);
        // An adapter keeps its own dtype, whatever its base is loaded as.
        let is_only_lora = self.is_adapter && self.all.iter().all(|it| it.weight.is_none_or(is_lora));
        let deciding = &DECIDING[usize::from(is_only_lora)..if has_half { DECIDING.len() } else { 2 }];
        report.needs(rule, recipe, &[deciding, if has_half { others } else { &[] }].concat())
    }

    /// Adds the settings that keep what trains in float32.
    pub fn cure(&self, run: &Run, mut finding: Finding) -> Finding {
        let recipe = run.recipe();
        if self.is_adapter || recipe.get("trainable_dtype").is_some() {
            finding = finding.change("trainable_dtype", "float32");
        }
        if self.is_adapter {
            let is_float16 = |tensor: &Tensor| cast_by(run, "dtype").unwrap_or(tensor.dtype) == Dtype::F16;
            let needs_scale = recipe.is("autocast", "float16") || weights(run).any(is_float16);
            // PEFT casts an adapter's input, and a model's own code needs autocast to mix dtypes.
            if is_captured(run) && recipe.is("autocast", "none") && run.file_named("adapter_config.json").is_none() {
                finding = finding.change("autocast", if needs_scale { "float16" } else { "bfloat16" });
            }
            if needs_scale && is_unscaled(recipe) { finding.change("loss_scale", "dynamic") } else { finding }
        } else if recipe.dtype("autocast").is_some() {
            finding.change("dtype", "float32")
        } else {
            finding.change("dtype", "float32").change("autocast", "bfloat16")
        }
    }
}

pub fn is_unscaled(recipe: &Recipe) -> bool {
    !recipe.is("loss_scale", "dynamic") && recipe.value("loss_scale").as_f64().is_none_or(|scale| scale <= 1.0)
}

/// `272 trainable tensors are float16 (train.sh:4, --torch_dtype)`.
pub fn describe(run: &Run, some: &[&Trainable]) -> String {
    let as_found = if is_captured(run) { "as captured" } else { "as stored" };
    let why = some[0].set_by.map_or(as_found.to_owned(), |key| run.recipe().cite(key));
    match some {
        [Trainable { weight: None, moments, dtype, .. }] if moments.is_empty() => {
            format!("the new LoRA adapter will be {dtype} ({why})")
        }
        _ => format!(
            "{} {} {} ({why})",
            count(some.len(), "trainable tensor"),
            if some.len() == 1 { "is" } else { "are" },
            some[0].dtype
        ),
    }
}

/// The tensors that stand for these trainables: their weights or, failing that, a moment.
pub fn tensors<'a>(some: &[&Trainable<'a>]) -> Vec<&'a Tensor> {
    some.iter().filter_map(|trainable| trainable.weight.or(trainable.moments.first().copied())).collect()
}

/// Their names as a closing sentence, unless they are all of the model.
pub fn naming(run: &Run, some: &[&Trainable]) -> String {
    match tensors(some) {
        named
            if named.is_empty()
                || named.len() >= weights(run).count() && !named.iter().any(|tensor| is_lora(tensor)) =>
        {
            String::new()
        }
        named => format!(". They are {}", fold_names(named.iter().map(|tensor| run.describe(tensor)))),
    }
}
