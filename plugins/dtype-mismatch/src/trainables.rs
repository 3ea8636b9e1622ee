//! Which tensors will train, and in what dtype.

use std::collections::HashMap;

use ckpt_audit_sdk::text::{self, count, fold_names};
use ckpt_audit_sdk::{Dtype, Finding, Recipe, Role, Run, Source, Tensor};

pub struct Trainable<'a> {
    /// `None` for optimizer state whose parameter is not certain, and for an adapter that is only planned.
    pub weight: Option<&'a Tensor>,
    pub moments: Vec<&'a Tensor>,
    pub dtype: Dtype,
    /// The setting that decided the dtype; `None` when it is as stored.
    pub set_by: Option<&'static str>,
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
    run.tensors().iter().filter(|tensor| is_float_weight(tensor))
}

fn is_float_weight(tensor: &Tensor) -> bool {
    tensor.role == Role::Weight && tensor.dtype.is_float()
}

impl<'a> Trainables<'a> {
    pub fn find(run: &'a Run) -> Self {
        let recipe = run.recipe();
        let own: Vec<_> = run.subjects().filter(|tensor| is_float_weight(tensor)).collect();
        let has_adapter = own.iter().any(|tensor| is_lora(tensor));
        // A saved adapter stays as stored, whatever its base is loaded as.
        let deciding = |is_lora: bool, least: Source| {
            let keys = ["trainable_dtype", "dtype"].into_iter().take(if is_lora { 1 } else { 2 });
            keys.filter(|key| recipe.get(key).is_some_and(|setting| setting.source >= least))
                .find_map(|key| Some((recipe.dtype(key)?, Some(key))))
        };

        let is_moment = |t: &&Tensor| matches!(t.role, Role::FirstMoment | Role::SecondMoment) && t.dtype.is_float();
        let mut moments: Vec<_> = run.subjects().filter(is_moment).collect();
        if is_captured(run) {
            let mut by_parameter = HashMap::<_, Vec<_>>::new();
            moments.iter().for_each(|&moment| by_parameter.entry(moment.parameter).or_default().push(moment));
            let of_weight = |weight: &'a Tensor| {
                let (dtype, set_by) = deciding(is_lora(weight), Source::Config).unwrap_or((weight.dtype, None));
                let moments = by_parameter.remove(&Some(weight.index)).unwrap_or_default();
                Trainable { weight: Some(weight), moments, dtype, set_by }
            };
            let trained = run.captured_weights().filter(|weight| is_float_weight(weight));
            return Self { all: trained.map(of_weight).collect(), is_adapter: recipe.get("trainable_dtype").is_some() };
        }
        if !moments.is_empty() {
            // PyTorch keeps moments in their parameter's dtype, so they show it even if the weights were cast on saving.
            let of_parameter = |moments: &[&'a Tensor]| {
                let weight = run.parameter_of(moments[0]);
                let (dtype, set_by) =
                    deciding(weight.map_or(has_adapter, is_lora), Source::Config).unwrap_or((moments[0].dtype, None));
                Trainable { weight, moments: moments.to_vec(), dtype, set_by }
            };
            let owner = |moment: &&'a Tensor| (moment.file, moment.position, moment.container());
            moments.sort_by_key(|moment| (moment.file, moment.position));
            let same_parameter = |a: &&'a Tensor, b: &&'a Tensor| owner(a) == owner(b);
            return Self { all: moments.chunk_by(same_parameter).map(of_parameter).collect(), is_adapter: has_adapter };
        }
        if !has_adapter && recipe.get("lora_r").is_some() {
            let (dtype, set_by) = deciding(true, Source::Default).unwrap_or((Dtype::F32, None));
            let mut all = vec![Trainable { weight: None, moments: Vec::new(), dtype, set_by }];
            let is_saved_whole = |weight: &&Tensor| {
                let module = format!(".{}.", weight.key());
                recipe.value("modules_to_save").items().iter().any(|name| module.contains(&format!(".{name}.")))
            };
            all.extend(own.into_iter().filter(is_saved_whole).map(|weight| {
                let (dtype, set_by) = deciding(false, Source::Default).unwrap_or((weight.dtype, None));
                Trainable { weight: Some(weight), moments: Vec::new(), dtype, set_by }
            }));
            return Self { all, is_adapter: true };
        }
        let of_weight = |weight: &'a Tensor| {
            let (dtype, set_by) = deciding(has_adapter, Source::Default).unwrap_or((weight.dtype, None));
            Trainable { weight: Some(weight), moments: Vec::new(), dtype, set_by }
        };
        Self {
            all: own.into_iter().filter(|tensor| !has_adapter || is_lora(tensor)).map(of_weight).collect(),
            is_adapter: has_adapter,
        }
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
