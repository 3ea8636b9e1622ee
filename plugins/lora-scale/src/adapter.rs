//! Finds LoRA's pairs of matrices under the names that PEFT, kohya, diffusers, loralib and torchtune give them.

use std::collections::HashMap;

use ckpt_audit_sdk::text::{fold_names, is_lora};
use ckpt_audit_sdk::{File, Origin, Role, Run, Source, Tensor, Value};
use regex_lite::Regex;

/// What follows a module's name, for A and for B.
const MARKERS: [[&str; 2]; 7] = [
    [".lora_A", ".lora_B"],
    [".lora_embedding_A", ".lora_embedding_B"],
    [".lora_a", ".lora_b"],
    [".lora_down", ".lora_up"],
    [".lora.down", ".lora.up"],
    ["_lora.down", "_lora.up"],
    [".lora_linear_layer.down", ".lora_linear_layer.up"],
];

/// One adapted module. A is `[rank, inputs...]` and B is `[outputs, rank, ...]`.
#[derive(Default)]
pub struct Module<'a> {
    /// With any containers around it.
    pub name: &'a str,
    pub a: Option<&'a Tensor>,
    pub b: Option<&'a Tensor>,
    pub is_embedding: bool,
    /// What the config says; `None` where it does not.
    pub configured_rank: Option<u64>,
    pub alpha: Option<f64>,
}

pub struct Adapter<'a> {
    pub modules: Vec<Module<'a>>,
    /// `adapter_config.json`, if it describes LoRA.
    pub config: Option<&'a File>,
    pub is_rank_stabilised: bool,
}

impl<'a> Module<'a> {
    /// A and B, if both are there and are matrices or kernels.
    pub fn pair(&self) -> Option<(&'a Tensor, &'a Tensor)> {
        self.a.zip(self.b).filter(|(a, b)| a.shape.len() >= 2 && b.shape.len() >= 2 && a.numel() > 0 && b.numel() > 0)
    }

    /// The rank, if A and B agree on it.
    pub fn rank(&self) -> Option<u64> {
        self.pair().filter(|(a, b)| a.shape[0] == b.shape[1]).map(|(a, _)| a.shape[0])
    }

    fn tensors(&self) -> impl Iterator<Item = &'a Tensor> + use<'a> {
        self.a.into_iter().chain(self.b)
    }
}

pub fn names<'a>(modules: impl IntoIterator<Item = &'a Module<'a>>) -> String {
    fold_names(modules.into_iter().map(|module| module.name.strip_prefix("base_model.model.").unwrap_or(module.name)))
}

pub fn tensors<'a>(modules: impl IntoIterator<Item = &'a Module<'a>>) -> impl Iterator<Item = &'a Tensor> {
    modules.into_iter().flat_map(Module::tensors)
}

impl<'a> Adapter<'a> {
    pub fn find(run: &'a Run) -> Self {
        let describes_lora =
            |file: &&File| file.metadata.get("peft_type").as_str().is_none_or(|kind| kind.eq_ignore_ascii_case("lora"));
        let own_config =
            run.file_named("adapter_config.json").filter(|file| file.origin == Origin::Subject && !file.is_damaged());
        let config = own_config.filter(describes_lora);
        let settings = config.map_or(&Value::Null, |file| &file.metadata);
        let mut modules = pair_up(run);

        let (ranks, alphas) =
            (Patterns::new(settings.get("rank_pattern")), Patterns::new(settings.get("alpha_pattern")));
        let stored_alphas: HashMap<_, _> = run
            .subjects()
            .filter_map(|t| Some((t.name.strip_suffix(".alpha")?, run.number(&Value::Tensor(t.index))?)))
            .collect();
        let given = |key| {
            run.recipe()
                .get(key)
                .filter(|setting| setting.source >= Source::Checkpoint)
                .and_then(|setting| setting.value.as_f64())
        };
        for module in &mut modules {
            let in_header = || {
                let header = &run.files()[module.tensors().next()?.file].metadata;
                ["ss_network_alpha", "lora_alpha"].iter().find_map(|key| header.get(key).as_str()?.parse().ok())
            };
            module.alpha = stored_alphas
                .get(module.name)
                .copied()
                .or(alphas.get(module.name))
                .or(given("lora_alpha"))
                .or_else(in_header);
            module.configured_rank = ranks.get(module.name).or(given("lora_r")).map(|rank| rank as u64);
        }
        Self { modules, config, is_rank_stabilised: settings.get("use_rslora").as_bool() == Some(true) }
    }

    pub fn scale_of(&self, alpha: f64, rank: u64) -> f64 {
        alpha / if self.is_rank_stabilised { (rank as f64).sqrt() } else { rank as f64 }
    }

    /// What B·A is multiplied by.
    pub fn scale(&self, module: &Module) -> Option<f64> {
        Some(self.scale_of(module.alpha?, module.rank()?))
    }

    /// Whether it adapts stacked expert weights, whose matrices hold one rank for each expert.
    pub fn stacks_experts(&self) -> bool {
        self.config.is_some_and(|file| !file.metadata.get("target_parameters").items().is_empty())
    }
}

fn pair_up<'a>(run: &'a Run) -> Vec<Module<'a>> {
    let mut modules: Vec<Module> = Vec::new();
    let mut places = HashMap::new();
    for tensor in run
        .subjects()
        .filter(|tensor| tensor.role == Role::Weight && is_lora(&tensor.name) && !tensor.name.ends_with(".bias"))
    {
        let mut markers = MARKERS.iter().flat_map(|pair| pair.iter().enumerate());
        let found = markers.find_map(|(side, marker)| {
            let (name, adapter) =
                tensor.name.rsplit_once(marker).filter(|(_, rest)| rest.is_empty() || rest.starts_with('.'))?;
            Some((name, adapter, side, marker.contains("embedding")))
        });
        let Some((name, adapter, side, is_embedding)) = found else { continue };
        let place = *places.entry((name, adapter)).or_insert(modules.len());
        if place == modules.len() {
            modules.push(Module { name, is_embedding, ..Module::default() });
        }
        *(if side == 0 { &mut modules[place].a } else { &mut modules[place].b }) = Some(tensor);
    }
    modules
}

/// PEFT's `rank_pattern` and `alpha_pattern`: the first expression that matches the end of a module's name decides.
struct Patterns(Vec<(Regex, f64)>);

impl Patterns {
    fn new(config: &Value) -> Self {
        let compile = |(pattern, value): &(String, Value)| {
            Some((Regex::new(&format!(r"^(.*\.)?({pattern})$")).ok()?, value.as_f64()?))
        };
        Self(config.entries().iter().filter_map(compile).collect())
    }

    fn get(&self, module: &str) -> Option<f64> {
        let module = module.rsplit_once("base_model.model.").map_or(module, |(_, inner)| inner);
        self.0.iter().find(|(pattern, _)| pattern.is_match(module)).map(|(_, value)| *value)
    }
}
