//! The plan's adapter, with its tensors at hand.

use std::ops::Deref;

use ckpt_audit_sdk::text::fold_names;
use ckpt_audit_sdk::{File, Lora, Origin, Run, Tensor};

/// One adapted module. A is `[rank, inputs...]` and B is `[outputs, rank, ...]`.
pub struct Module<'a> {
    lora: &'a Lora,
    pub a: Option<&'a Tensor>,
    pub b: Option<&'a Tensor>,
    pub weight: Option<&'a Tensor>,
}

pub struct Adapter<'a> {
    pub modules: Vec<Module<'a>>,
    /// `adapter_config.json`, if it describes LoRA.
    pub config: Option<&'a File>,
}

impl Deref for Module<'_> {
    type Target = Lora;

    fn deref(&self) -> &Lora {
        self.lora
    }
}

impl<'a> Module<'a> {
    /// A and B, if both are there and are matrices or kernels.
    pub fn pair(&self) -> Option<(&'a Tensor, &'a Tensor)> {
        self.a.zip(self.b).filter(|(a, b)| a.shape.len() >= 2 && b.shape.len() >= 2 && a.numel() > 0 && b.numel() > 0)
    }

    /// The rank, if A and B agree on it.
    pub fn saved_rank(&self) -> Option<u64> {
        self.pair().filter(|(a, b)| a.shape[0] == b.shape[1]).map(|(a, _)| a.shape[0])
    }

    fn tensors(&self) -> impl Iterator<Item = &'a Tensor> + use<'a> {
        self.a.into_iter().chain(self.b)
    }
}

pub fn names<'a>(modules: impl IntoIterator<Item = &'a Module<'a>>) -> String {
    fold_names(modules.into_iter().map(|module| &module.name))
}

pub fn tensors<'a>(modules: impl IntoIterator<Item = &'a Module<'a>>) -> impl Iterator<Item = &'a Tensor> {
    modules.into_iter().flat_map(Module::tensors)
}

impl<'a> Adapter<'a> {
    pub fn of(run: &'a Run) -> Self {
        let (adapter, tensor) = (&run.plan().adapter, |index: Option<usize>| run.tensors().get(index?));
        let module =
            |lora: &'a Lora| Module { lora, a: tensor(lora.a), b: tensor(lora.b), weight: tensor(lora.weight) };
        Self {
            modules: adapter.modules.iter().map(module).collect(),
            config: adapter.config.map(|it| &run.files()[it]),
        }
    }

    /// Whether it adapts stacked expert weights, whose matrices hold one rank for each expert.
    pub fn stacks_experts(&self) -> bool {
        self.config.is_some_and(|file| !file.metadata.get("target_parameters").items().is_empty())
    }
}

/// Why a module may have no weight here through no fault of its own.
pub fn lack_of_base(run: &Run) -> Option<&'static str> {
    match (run.is_whole(Origin::Base), run.tensors().iter().any(|tensor| tensor.origin == Origin::Base)) {
        (false, _) => Some("not all of the base was read"),
        (true, false) => Some("no --base"),
        (true, true) => None,
    }
}

/// Whether B·A has the weight's shape. GPT-2's layers and embeddings store it transposed.
pub fn fits(a: &Tensor, b: &Tensor, weight: &Tensor) -> bool {
    let (outputs, inputs) = (b.shape[0], a.numel() / a.shape[0]);
    match weight.shape[..] {
        [rows, columns] if (rows, columns) == (inputs, outputs) => true,
        [rows, ..] => {
            rows == outputs
                && (weight.numel() == outputs.saturating_mul(inputs)
                    || weight.shape.len() > 2 && weight.shape[1] == a.shape[1])
        }
        [] => false,
    }
}
