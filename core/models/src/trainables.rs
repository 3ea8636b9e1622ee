//! What trains, and in which dtype.

use std::collections::HashMap;

use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::text::is_lora;
use ckpt_audit_sdk::{Dtype, Origin, Recipe, Role, Source, Tensor, Trainable};

use crate::LoraConfig;

/// The settings `dtype` and `trainable_dtype`, in whatever form the caller has them.
#[derive(Clone, Copy, Debug)]
pub struct Casts<T> {
    pub model: Option<T>,
    pub trainable: Option<T>,
}

impl<T> Casts<T> {
    /// What a parameter is cast to, if it does not stay as stored. An adapter does, whatever its base is loaded as.
    pub fn of(self, trains: bool, is_lora: bool) -> Option<T> {
        self.trainable.filter(|_| trains).or(self.model.filter(|_| !is_lora))
    }
}

fn casts(recipe: &Recipe, least: Source) -> Casts<(Dtype, &'static str)> {
    let cast = |key| recipe.dtype(key).filter(|_| recipe.get(key).is_some_and(|it| it.source >= least)).zip(Some(key));
    Casts { model: cast("dtype"), trainable: cast("trainable_dtype") }
}

fn is_float_weight(tensor: &&Tensor) -> bool {
    tensor.origin == Origin::Subject && tensor.role == Role::Weight && tensor.dtype.is_float()
}

/// What trains, and whether that is an adapter. Optimizer state shows it best, then a saved adapter, then the recipe.
pub(crate) fn find(tables: &Tables, lora: &LoraConfig) -> (Vec<Trainable>, bool) {
    let recipe = &tables.recipe;
    let own = || tables.tensors.iter().filter(is_float_weight);
    let has_adapter = own().any(|tensor| is_lora(tensor.key()));
    let trainable = |weight: Option<&Tensor>, moments: &[&Tensor], stored, is_lora, least| {
        let (dtype, set_by) = casts(recipe, least).of(true, is_lora).unwrap_or((stored, ""));
        let mut trainable = Trainable::default();
        (trainable.weight, trainable.dtype, trainable.set_by) = (weight.map(|it| it.index), dtype, set_by.to_owned());
        trainable.moments = moments.iter().map(|moment| moment.index).collect();
        trainable
    };
    let of_weight = |weight: &Tensor, moments: &[&Tensor], least| {
        trainable(Some(weight), moments, weight.dtype, is_lora(weight.key()), least)
    };

    let is_moment = |t: &&Tensor| matches!(t.role, Role::FirstMoment | Role::SecondMoment) && t.dtype.is_float();
    let mut moments: Vec<_> = tables.tensors.iter().filter(|t| t.origin == Origin::Subject).filter(is_moment).collect();
    if tables.captured_step().is_some() {
        let mut by_parameter = HashMap::<_, Vec<_>>::new();
        moments.iter().for_each(|&moment| by_parameter.entry(moment.parameter).or_default().push(moment));
        let with_moments = |weight: &Tensor| {
            of_weight(weight, &by_parameter.remove(&Some(weight.index)).unwrap_or_default(), Source::Config)
        };
        let trained = tables.captured_weights().filter(is_float_weight).map(with_moments);
        return (trained.collect(), recipe.get("trainable_dtype").is_some());
    }
    if !moments.is_empty() {
        // PyTorch keeps moments in their parameter's dtype, so they show it even if the weights were cast on saving.
        let of_parameter = |moments: &[&Tensor]| {
            let weight = moments[0].parameter.map(|index| &tables.tensors[index]);
            let is_lora = weight.map_or(has_adapter, |weight| is_lora(weight.key()));
            trainable(weight, moments, moments[0].dtype, is_lora, Source::Config)
        };
        moments.sort_by_key(|moment| (moment.file, moment.position));
        let same_parameter =
            |a: &&Tensor, b: &&Tensor| (a.file, a.position, a.container()) == (b.file, b.position, b.container());
        return (moments.chunk_by(same_parameter).map(of_parameter).collect(), has_adapter);
    }
    let is_planned = !has_adapter && lora.is_planned();
    let trains =
        |weight: &&Tensor| !has_adapter && !is_planned || is_lora(weight.key()) || lora.saves(weight.plain_key());
    let new_adapter = is_planned.then(|| trainable(None, &[], Dtype::F32, true, Source::Default));
    let stored = own().filter(trains).map(|weight| of_weight(weight, &[], Source::Default));
    (new_adapter.into_iter().chain(stored).collect(), has_adapter || is_planned)
}

/// Saved copies show it. Otherwise they are float32, unless the recipe says not.
pub(crate) fn master_dtype(tables: &Tables) -> Option<Dtype> {
    let recipe = &tables.recipe;
    let saved = tables.tensors.iter().find(|tensor| tensor.role == Role::MasterCopy && tensor.dtype.is_float());
    let overriding = recipe.get("master_dtype").is_some_and(|setting| setting.source == Source::CommandLine);
    let dtype = saved.map(|copy| copy.dtype).filter(|_| !overriding).or(recipe.dtype("master_dtype"));
    recipe.flag("master_weights").then_some(dtype.unwrap_or(Dtype::F32))
}
