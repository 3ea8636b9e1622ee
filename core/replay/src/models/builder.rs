//! Makes modules from saved tensors, and decides each parameter's dtype and whether it trains.

use ckpt_audit_compute::Precision;
use ckpt_audit_models::Casts;
use ckpt_audit_sdk::{Value, text};

use super::lora::LoraSettings;
use super::names::Names;
use super::quantized::{self, Quantizer};
use super::{Architecture, HEAD, Model};
use crate::ops::{Embedding, Linear, Lora, Matrix, Norm};
use crate::parameters::{Kind, Parameter, ParameterId, Start};
use crate::settings::Settings;
use crate::{Caveats, Error, Result, SavedState, Source, Subject, Weight};

pub struct Builder<'a> {
    settings: &'a Settings,
    source: &'a dyn Source,
    lora: LoraSettings,
    quantizer: Quantizer<'a>,
    weights: Names<'a>,
    adapter: Names<'a>,
    parameters: Vec<Parameter>,
}

impl<'a> Builder<'a> {
    pub fn new((subject, source): (&'a Subject, &'a dyn Source), settings: &'a Settings) -> Result<Self> {
        // A checkpoint of a whole wrapped model holds its adapter among the weights.
        let (inside, weights): (Vec<_>, Vec<_>) = subject.weights.iter().partition(|it| it.name.contains(".lora_"));
        let (config, adapter) = match &subject.adapter {
            Some(adapter) => (&adapter.config, adapter.weights.iter().chain(inside).collect()),
            None => (&Value::Null, inside),
        };
        let lora = LoraSettings::new(config, &subject.config, settings)?;
        if !config.is_null() && !adapter.iter().any(|weight| weight.name.contains(".lora_")) {
            return Err(Error::Adapter(
                "it holds no LoRA tensors; replay the base model with --set lora_r=RANK to try a new adapter"
                    .to_owned(),
            ));
        }
        let (weights, adapter) = (Names::new(weights), Names::new(adapter));
        let quantizer = Quantizer::new(subject, settings);
        Ok(Self { settings, source, lora, quantizer, weights, adapter, parameters: Vec::new() })
    }

    pub fn embedding(&mut self, site: &str, rows: usize, width: usize, padding: Option<u32>) -> Result<Embedding> {
        if self.adapter.is_empty() && self.lora.names(site) {
            return Err(Error::Setting(format!(
                "replay does not implement LoRA on an embedding ({site}); leave it out with --set lora_targets=NAMES"
            )));
        }
        let weight = self.parameter(&format!("{site}.weight"), &[rows, width], Kind::Matrix)?;
        Ok(Embedding { site: site.to_owned(), weight, padding, zeroes_padding: false })
    }

    pub fn rms_norm(&mut self, site: &str, width: usize, eps: f64) -> Result<Norm> {
        let weight = self.parameter(&format!("{site}.weight"), &[width], Kind::BiasOrNorm)?;
        Ok(Norm { site: site.to_owned(), weight, bias: None, eps })
    }

    pub fn layer_norm(&mut self, site: &str, width: usize, eps: f64) -> Result<Norm> {
        let norm = self.rms_norm(site, width, eps)?;
        Ok(Norm { bias: Some(self.bias(site, width)?), ..norm })
    }

    pub fn linear(&mut self, site: &str, inputs: usize, outputs: usize, bias: bool) -> Result<Linear> {
        let weight = self.parameter(&format!("{site}.weight"), &[outputs, inputs], Kind::Matrix)?;
        self.quantize_on_load(site, weight, false);
        let bias = bias.then(|| self.bias(site, outputs)).transpose()?;
        self.adapt(Matrix { site: site.to_owned(), weight, bias, transposed: false }, inputs, outputs)
    }

    /// A linear layer whose weight is `[in, out]`: GPT-2's `Conv1D`, and any of Paddle's.
    pub fn conv1d(&mut self, site: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        let name = format!("{site}.weight");
        // bitsandbytes has only the other kind, and transposes the weight for it.
        if self.weights.take(&name).map_err(Error::Weights)?.is_some_and(|weight| weight.quantization.is_some()) {
            return self.linear(site, inputs, outputs, true);
        }
        let weight = self.parameter(&name, &[inputs, outputs], Kind::Matrix)?;
        let transposed = !self.quantize_on_load(site, weight, true);
        let bias = Some(self.bias(site, outputs)?);
        self.adapt(Matrix { site: site.to_owned(), weight, bias, transposed }, inputs, outputs)
    }

    /// `lm_head`, which when `tied` shares the embedding's weight unless peft has made a copy of either, or the two
    /// were saved with different values.
    pub fn head(&mut self, embedding: &Embedding, tied: bool) -> Result<Linear> {
        let shape = &self.parameters[embedding.weight].shape;
        let (outputs, inputs) = (shape[0], shape[1]);
        let has_copy = self.adapter.take(HEAD).map_err(Error::Adapter)?.is_some() && self.lora.has_config();
        let (mut weight, table) = (embedding.weight, format!("{}.weight", embedding.site));
        if !tied || has_copy || self.are_saved_apart(HEAD, &table)? {
            return self.linear("lm_head", inputs, outputs, false);
        }
        if (self.lora.saves(HEAD) || self.lora.saves(&table))
            && !self.lora.keeps_ties()
            && let Some(original) = self.weights.take(&table).map_err(Error::Weights)?
        {
            let trains = self.adapter.is_empty() && self.lora.saves(HEAD);
            let copy = self.push_saved(HEAD, &[outputs, inputs], Kind::Matrix, original, self.dtype(trains), trains);
            weight = copy.map_err(Error::Weights)?;
        }
        self.adapt(Matrix { site: "lm_head".to_owned(), weight, bias: None, transposed: false }, inputs, outputs)
    }

    fn are_saved_apart(&mut self, one: &str, other: &str) -> Result<bool> {
        let [one, other] = [one, other].map(|name| self.weights.take(name).map_err(Error::Weights));
        let (Some(one), Some(other)) = (one?, other?) else { return Ok(false) };
        Ok(!one.stored.equals(&other.stored, self.source)?)
    }

    /// Passes over a layer that the model has and the loss does not use, so that it gets no gradient.
    pub fn leave_out(&mut self, site: &str) -> Result<()> {
        let mut parts = ["weight", "bias"].into_iter();
        parts.try_for_each(|part| self.weights.take(&format!("{site}.{part}")).map(drop)).map_err(Error::Weights)
    }

    pub fn finish(self, architecture: Box<dyn Architecture>) -> Result<Model> {
        let any_trains = self.parameters.iter().any(|parameter| parameter.trains);
        // A file of whatever trains may hold modules around the language model, such as a vision projection.
        let unused = self.adapter.left();
        let is_misfit = self.lora.has_config() || !any_trains || unused.iter().any(|name| name.contains(".lora_"));
        if !unused.is_empty() && is_misfit {
            return Err(Error::Adapter(format!(
                "replay has no place in the model for {}; check that --base is the model it was trained on",
                text::fold_names(unused)
            )));
        }
        if !any_trains {
            return Err(Error::Setting(format!(
                "lora_targets={} names no linear module, so nothing would train; choose with --set lora_targets=NAMES",
                self.settings.lora_targets.join(",")
            )));
        }
        let (mut notes, mut caveats) = (Vec::new(), Caveats::default());
        if let unused @ [_, ..] = [self.weights.left(), unused].concat().as_slice() {
            notes.push(format!("config.json has no place for {}, which replay left out", text::fold_names(unused)));
            caveats.left_out.push(text::count(unused.len(), "saved tensor"));
        }
        if !self.lora.has_alpha() && self.parameters.iter().any(|parameter| parameter.kind == Kind::LoraA) {
            notes.push("no lora_alpha was found, so replay took peft's default of 8".to_owned());
            caveats.assumed.push("lora_alpha=8".to_owned());
        }
        notes.extend(quantized::notes(&self.parameters));
        if self.parameters.iter().any(|parameter| parameter.quantization.is_some()) {
            caveats.left_out.push("bitsandbytes' kernels".to_owned());
        }
        Ok(Model { architecture, parameters: self.parameters, notes, caveats })
    }

    fn bias(&mut self, site: &str, width: usize) -> Result<ParameterId> {
        self.parameter(&format!("{site}.bias"), &[width], Kind::BiasOrNorm)
    }

    fn parameter(&mut self, name: &str, shape: &[usize], kind: Kind) -> Result<ParameterId> {
        let in_base = self.weights.take(name).map_err(Error::Weights)?;
        if let Some(weight) = self.adapter.take(name).map_err(Error::Adapter)? {
            let trains = self.lora.trains_whole(name);
            return self.push_saved(name, shape, kind, weight, self.dtype(trains), trains).map_err(Error::Adapter);
        }
        let weight = in_base.ok_or_else(|| {
            Error::Weights(format!("config.json calls for {name}, which is not there; check that they belong together"))
        })?;
        let is_chosen = if self.lora.is_planned() { self.lora.saves(name) } else { !weight.state.is_left_out };
        let trains = self.adapter.is_empty() && is_chosen;
        let model_dtype = self.model_dtype();
        let dtype = self.dtype(trains).or(weight.quantization.and(model_dtype));
        let id = self.push_saved(name, shape, kind, weight, dtype, trains).map_err(Error::Weights)?;
        self.quantizer.as_saved(&mut self.parameters[id], weight.quantization, model_dtype);
        Ok(id)
    }

    fn quantize_on_load(&mut self, site: &str, weight: ParameterId, transposed: bool) -> bool {
        let model_dtype = self.model_dtype();
        let is_copy = self.lora.saves(&self.parameters[weight].name);
        !is_copy && self.quantizer.on_load(site, &mut self.parameters[weight], transposed, model_dtype)
    }

    /// For weights whose stored dtype says nothing of the model's, as that of dequantized values does not.
    fn model_dtype(&self) -> Option<Precision> {
        self.settings.dtype.or(self.parameters.first().map(|embedding| embedding.precision))
    }

    fn dtype(&self, trains: bool) -> Option<Precision> {
        self.casts().of(trains, false)
    }

    fn casts(&self) -> Casts<Precision> {
        Casts { model: self.settings.dtype, trainable: self.settings.trainable_dtype }
    }

    /// Wraps a matrix in its saved or planned LoRA, if it has one.
    fn adapt(&mut self, base: Matrix, inputs: usize, outputs: usize) -> Result<Linear> {
        let sites = ["lora_A", "lora_B"].map(|half| format!("{}.{half}", base.site));
        let [name_a, name_b] = sites.each_ref().map(|site| format!("{site}.weight"));
        let [saved_a, saved_b] = [&name_a, &name_b].map(|name| self.adapter.take(name).map_err(Error::Adapter));
        let planned = self.lora.planned_rank(&base.site).filter(|_| self.adapter.is_empty());
        let (rank, a, b) = match (saved_a?, saved_b?, planned) {
            (None, None, None) => return Ok(Linear { base, lora: None }),
            (None, None, Some(rank)) => {
                let a = self.push_new(name_a, [rank, inputs], Kind::LoraA, Start::Random);
                (rank, a, self.push_new(name_b, [outputs, rank], Kind::LoraB, Start::Zeros))
            }
            (Some(a), Some(b), _) => {
                let rank = a.stored.shape.first().map_or(1, |&rank| rank.max(1) as usize);
                let dtype = self.casts().of(true, true);
                let a = self.push_saved(&name_a, &[rank, inputs], Kind::LoraA, a, dtype, true);
                let b = self.push_saved(&name_b, &[outputs, rank], Kind::LoraB, b, dtype, true);
                (rank, a.map_err(Error::Adapter)?, b.map_err(Error::Adapter)?)
            }
            _ => return Err(Error::Adapter(format!("it has only one of {name_a} and {name_b}; save it again"))),
        };
        let [site_a, site_b] = sites;
        let matrix = |site, weight| Matrix { site, weight, bias: None, transposed: false };
        let lora = Lora { a: matrix(site_a, a), b: matrix(site_b, b), scale: self.lora.scale(&base.site, rank) };
        Ok(Linear { base, lora: Some(lora) })
    }

    fn push_new(&mut self, name: String, shape: [usize; 2], kind: Kind, start: Start) -> ParameterId {
        let precision = self.casts().of(true, true).unwrap_or(Precision::F32);
        let (shape, saved) = (shape.into(), SavedState::default());
        self.parameters.push(Parameter {
            name,
            shape,
            kind,
            start,
            precision,
            trains: true,
            quantization: None,
            saved,
        });
        self.parameters.len() - 1
    }

    fn push_saved(
        &mut self,
        name: &str,
        shape: &[usize],
        kind: Kind,
        Weight { stored, state, .. }: &Weight,
        dtype: Option<Precision>,
        trains: bool,
    ) -> std::result::Result<ParameterId, String> {
        let moments = [&state.first_moment, &state.second_moment].into_iter().flatten().filter(|_| trains);
        for (what, tensor) in moments.map(|moment| ("the saved optimizer state of ", moment)).chain([("", stored)]) {
            if !tensor.shape.iter().copied().eq(shape.iter().map(|&size| size as u64)) {
                let found = &tensor.shape;
                return Err(format!(
                    "{what}{name} is {found:?} where config.json calls for {shape:?}; check that they belong together"
                ));
            } else if Precision::of(tensor.dtype).is_none() {
                return Err(format!(
                    "{what}{name} is {}, which replay does not implement; replay an unquantized copy",
                    tensor.dtype
                ));
            }
        }
        self.parameters.push(Parameter {
            name: name.to_owned(),
            shape: shape.to_vec(),
            kind,
            start: Start::Stored(stored.clone()),
            precision: dtype.or(Precision::of(stored.dtype)).unwrap_or(Precision::F32),
            trains,
            quantization: None,
            saved: state.clone(),
        });
        Ok(self.parameters.len() - 1)
    }
}
