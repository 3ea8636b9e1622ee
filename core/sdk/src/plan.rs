use crate::{Dtype, Origin};

/// What the host has worked out from the files and the recipe: which parameters the model has, and which of them train.
/// Files and tensors are given by their places in the run's tables.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Plan {
    /// The weights that lie beside a `config.json`, of the subject and of its base.
    pub models: Vec<Model>,
    /// The LoRA adapter. It is empty when there is none.
    pub adapter: Adapter,
    /// What trains.
    pub trainables: Vec<Trainable>,
    /// Whether that is an adapter, on a frozen model.
    pub trains_adapter: bool,
    /// The dtype of the copies that the optimizer updates, if it keeps any.
    pub master_dtype: Option<Dtype>,
}

/// What `from_pretrained` would make of a `config.json` and the weights beside it.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Model {
    /// Whether it is the subject or its base.
    pub origin: Origin,
    /// Its `config.json`.
    pub config: usize,
    /// The class of transformers that loads it. If this is empty, the parameters are those that the weights' own
    /// structure calls for.
    pub class: String,
    /// Under a known class, they are in the order of their registration.
    pub parameters: Vec<Parameter>,
    /// The tensors that load into none of them.
    pub strays: Vec<Stray>,
}

coded_enum! {
    /// How a parameter gets its values.
    Loading {
        /// Nothing was saved for it, and nothing is known to be wrong with that.
        Optional = 0 "optional",
        /// From its tensors.
        Saved = 1 "saved",
        /// From a parameter that it is tied to.
        Tied = 2 "tied",
        /// Nothing was saved for it, so it stays random.
        Missing = 3 "missing",
        /// It is joined from several tensors, such as one for each expert, and they are too few or too many.
        OtherCount = 4 "other-count",
        /// Its tensors have another shape.
        OtherShape = 5 "other-shape",
    }
}

/// A parameter or running statistic of a [`Model`].
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Parameter {
    /// Its name in the loaded model, which may not be the one that it is saved under.
    pub name: String,
    /// The shape that the config gives it, with 0 for a size that is not known.
    pub shape: Vec<u64>,
    /// The tensors that it is loaded from.
    pub tensors: Vec<usize>,
    /// The place among the model's parameters of the one that the config ties it to.
    pub tied_to: Option<usize>,
    /// How it gets its values.
    pub loading: Loading,
    /// For another count or shape, what the config gives and what was found: `vocab_size = 36, but the size is 40`.
    pub detail: String,
}

coded_enum! {
    /// Whether saved values find their place in the model.
    Fit {
        /// There is no model to tell by.
        Unknown = 0 "unknown",
        /// They do.
        Fits = 1 "fits",
        /// The model has nothing of that name.
        NoPlace = 2 "no-place",
        /// They would, but for the `detail` in their name, such as `_orig_mod.`.
        Wrapped = 3 "wrapped",
        /// They would, if their name began with the `detail`.
        Unprefixed = 4 "unprefixed",
        /// The setting in `detail` leaves their place out.
        LeftOut = 5 "left-out",
    }
}

/// A tensor that loading would pass over.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Stray {
    /// The tensor.
    pub tensor: usize,
    /// Why.
    pub fit: Fit,
    /// What `fit` refers to.
    pub detail: String,
}

/// A LoRA adapter, saved or only planned.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Adapter {
    /// Its `adapter_config.json`.
    pub config: Option<usize>,
    /// The modules that have a saved matrix.
    pub modules: Vec<Lora>,
    /// The modules that its targets name and that have none. For a planned adapter, that is all of them.
    pub unsaved: Vec<Lora>,
    /// The rank and scale of an adapter that has no saved matrix, under no name. Its `fit` says whether its targets
    /// name any module.
    pub planned: Option<Lora>,
    /// The other tensors beside it that PEFT would pass over.
    pub strays: Vec<Stray>,
    /// The parameters that its task or its `modules_to_save` need, and that neither it nor its base supplies.
    pub missing: Vec<Parameter>,
}

/// One adapted module. A is `[rank, inputs...]` and B is `[outputs, rank, ...]`.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Lora {
    /// As it is saved, without PEFT's prefix.
    pub name: String,
    /// Its A matrix.
    pub a: Option<usize>,
    /// Its B matrix.
    pub b: Option<usize>,
    /// The weight that it adapts.
    pub weight: Option<usize>,
    /// Whether that is an embedding, for which A starts at zero in place of B.
    pub is_embedding: bool,
    /// The rank that it is said to have.
    pub rank: Option<u64>,
    /// Where that is said, for a message.
    pub rank_place: String,
    /// Its alpha. What was saved with the adapter outranks a config, and `--set` outranks `adapter_config.json`.
    pub alpha: Option<f64>,
    /// Where that is said.
    pub alpha_place: String,
    /// What alpha is divided by to give the scale: the rank, or its root under rsLoRA.
    pub divisor: Option<f64>,
    /// Whether it would load.
    pub fit: Fit,
    /// What `fit` refers to.
    pub detail: String,
}

impl Lora {
    /// What B·A is multiplied by.
    pub fn scale(&self) -> Option<f64> {
        Some(self.alpha? / self.divisor?)
    }
}

/// A parameter that trains.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Trainable {
    /// `None` for optimizer state whose parameter is no one tensor for certain, and for an adapter that is only planned.
    pub weight: Option<usize>,
    /// Its optimizer's moments.
    pub moments: Vec<usize>,
    /// The dtype that it trains in.
    pub dtype: Dtype,
    /// The key of the setting that decided the dtype; empty when it is as stored.
    pub set_by: String,
}
