//! Makes modules from saved tensors, and decides each parameter's dtype and whether it trains.

use ckpt_audit_compute::Precision;
use ckpt_audit_models::Casts;
use ckpt_audit_sdk::{Value, text};

use super::adapting::OF_EMBEDDING;
use super::lora::LoraSettings;
use super::names::Names;
use super::quantized::{self, Quantizer};
use super::{Architecture, Model};
use crate::ops::{Embedding, Linear, Matrix, Norm, NormKind};
use crate::optimizers::state;
use crate::parameters::{Kind, Parameter, ParameterId, Start};
use crate::settings::{Optimizer, Settings};
use crate::{Caveats, Error, Result, SavedState, Source, Subject, Weight};

pub struct Builder<'a> {
    pub settings: &'a Settings,
    source: &'a dyn Source,
    pub(super) lora: LoraSettings,
    quantizer: Quantizer<'a>,
    weights: Names<'a>,
    pub(super) adapter: Names<'a>,
    pub(super) parameters: Vec<Parameter>,
    /// The modules that the files lack, and that start at random.
    new_modules: Vec<String>,
    keeps_float32: bool,
}

impl<'a> Builder<'a> {
    pub fn new(
        (subject, weights, source): (&'a Subject, &'a [Weight], &'a dyn Source),
        settings: &'a Settings,
    ) -> Result<Self> {
        // A checkpoint of a whole wrapped model holds its adapter among the weights.
        let (inside, weights): (Vec<_>, Vec<_>) = weights.iter().partition(|it| it.name.contains(".lora_"));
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
        Ok(Self {
            settings,
            source,
            lora,
            quantizer,
            weights,
            adapter,
            parameters: Vec::new(),
            new_modules: Vec::new(),
            keeps_float32: false,
        })
    }

    pub fn embedding(&mut self, site: &str, rows: usize, width: usize, padding: Option<u32>) -> Result<Embedding> {
        // A Trainer spares whatever has this word in its name.
        let kind = if site.contains("bias") { Kind::BiasOrNorm } else { Kind::Matrix };
        let weight = self.parameter(&format!("{site}.weight"), &[rows, width], kind)?;
        let lora = self.low_rank(site, [rows, width], self.lora.planned_rank(site, false), &OF_EMBEDDING)?;
        if lora.is_some() && self.lora.is_dora() {
            return Err(Error::Adapter(format!("replay does not implement DoRA on an embedding ({site})")));
        }
        Ok(Embedding { site: site.to_owned(), weight, padding, zeroes_padding: false, scale: None, lora })
    }

    pub fn norm(&mut self, site: &str, kind: NormKind, width: usize, eps: f64) -> Result<Norm> {
        let weight = self.parameter(&format!("{site}.weight"), &[width], Kind::BiasOrNorm)?;
        let bias = (kind == NormKind::Layer).then(|| self.bias(site, width)).transpose()?;
        Ok(Norm { site: site.to_owned(), kind, weight, bias, eps })
    }

    /// The rows of a module's weight, if the files have one.
    pub fn saved_rows(&mut self, site: &str) -> Result<Option<usize>> {
        let name = format!("{site}.weight");
        let saved =
            self.adapter.take(&name).map_err(Error::Adapter)?.or(self.weights.take(&name).map_err(Error::Weights)?);
        Ok(saved.map(|weight| weight.stored.shape.first().map_or(1, |&rows| rows.max(1) as usize)))
    }

    /// A head's layer, which starts at random with this standard deviation if the files lack it.
    pub fn linear_or_new(
        &mut self,
        site: &str,
        [inputs, outputs]: [usize; 2],
        bias: bool,
        spread: f64,
    ) -> Result<Linear> {
        if self.saved_rows(site)?.is_some() {
            return self.linear(site, inputs, outputs, bias);
        }
        self.new_modules.push(site.to_owned());
        let trains = self.adapter.is_empty() && (!self.lora.is_planned() || self.lora.saves(&format!("{site}.")));
        let mut push = |part: &str, shape: &[usize], kind, start| {
            let id =
                self.push_new(&format!("{site}.{part}"), shape, kind, start, self.dtype(trains).or(self.model_dtype()));
            self.parameters[id].trains = trains;
            id
        };
        let weight = push("weight", &[outputs, inputs], Kind::Matrix, Start::Random((spread * 3f64.sqrt()) as f32));
        let bias = bias.then(|| push("bias", &[outputs], Kind::BiasOrNorm, Start::Zeros));
        self.adapt(Matrix { site: site.to_owned(), weight, bias, transposed: false }, inputs, outputs)
    }

    /// A linear layer that transformers neither quantizes nor loads as float16, but as float32.
    pub fn never_float16(&mut self, site: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        let weight = self.parameter(&format!("{site}.weight"), &[outputs, inputs], Kind::Matrix)?;
        let own = &mut self.parameters[weight];
        if own.precision == Precision::F16 && !self.settings.is_halved {
            (own.precision, self.keeps_float32) = (Precision::F32, true);
        }
        self.adapt(Matrix { site: site.to_owned(), weight, bias: None, transposed: false }, inputs, outputs)
    }

    /// Makes the matrices that `build` asks for an expert's.
    pub fn as_expert<T>(&mut self, build: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let first = self.parameters.len();
        let built = build(self)?;
        for matrix in self.parameters[first..].iter_mut().filter(|it| it.kind == Kind::Matrix && it.shape.len() == 2) {
            matrix.kind = Kind::Expert;
            // It would take its statistics over all of a layer's experts together.
            if matrix.trains && self.settings.optimizer == Optimizer::Adafactor {
                return Err(Error::Setting("replay does not implement optimizer=adafactor on experts".to_owned()));
            }
        }
        Ok(built)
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

    /// The output layer, which when `tied` shares the embedding's weight unless peft has made a copy of either, or the two
    /// were saved with different values.
    pub fn head(&mut self, site: &str, embedding: &Embedding, tied: bool) -> Result<Linear> {
        let shape = &self.parameters[embedding.weight].shape;
        let (outputs, inputs) = (shape[0], shape[1]);
        let name = &format!("{site}.weight");
        let has_copy = self.adapter.take(name).map_err(Error::Adapter)?.is_some() && self.lora.has_config();
        let (mut weight, table) = (embedding.weight, format!("{}.weight", embedding.site));
        if !tied || has_copy || self.are_saved_apart(name, &table)? {
            return self.linear(site, inputs, outputs, false);
        }
        if (self.lora.saves(name) || self.lora.saves(&table))
            && !self.lora.keeps_ties()
            && let Some(original) = self.weights.take(&table).map_err(Error::Weights)?
        {
            let trains = self.adapter.is_empty() && self.lora.saves(name);
            let copy = self.push_saved(name, &[outputs, inputs], Kind::Matrix, original, self.dtype(trains), trains);
            weight = copy.map_err(Error::Weights)?;
        }
        self.adapt(Matrix { site: site.to_owned(), weight, bias: None, transposed: false }, inputs, outputs)
    }

    fn are_saved_apart(&mut self, one: &str, other: &str) -> Result<bool> {
        let [one, other] = [one, other].map(|name| self.weights.take(name).map_err(Error::Weights));
        let (Some(one), Some(other)) = (one?, other?) else { return Ok(false) };
        Ok(!one.stored.equals(&other.stored, self.source)?)
    }

    /// Passes over saved tensors that are buffers, or that the loss does not use.
    pub fn leave_out(&mut self, is_meant: impl Fn(&str) -> bool) {
        self.weights.take_all(is_meant);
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
        if !self.new_modules.is_empty() {
            let modules = text::list(&self.new_modules, usize::MAX);
            notes.push(format!("the files have no {modules}, so that starts at random, as it would in training"));
        }
        if self.keeps_float32 {
            notes.push(
                "each wo stays float32, as from_pretrained keeps it; autocast=float16 shows what it does in float16"
                    .into(),
            );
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

    pub(super) fn casts(&self) -> Casts<Precision> {
        Casts { model: self.settings.dtype, trainable: self.settings.trainable_dtype }
    }

    pub(super) fn push_new(
        &mut self,
        name: &str,
        shape: &[usize],
        kind: Kind,
        start: Start,
        dtype: Option<Precision>,
    ) -> ParameterId {
        let (name, shape, saved) = (name.to_owned(), shape.into(), SavedState::default());
        let precision = dtype.unwrap_or(Precision::F32);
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

    pub(super) fn push_saved(
        &mut self,
        name: &str,
        shape: &[usize],
        kind: Kind,
        Weight { stored, state, .. }: &Weight,
        dtype: Option<Precision>,
        trains: bool,
    ) -> std::result::Result<ParameterId, String> {
        let is_resumed = trains && state::resumes(self.settings, state, shape);
        let layout = if is_resumed { state::layout(self.settings, shape) } else { Vec::new() };
        let moments =
            layout.iter().filter_map(|it| Some(("the saved optimizer state of ", state.get(it.key)?, &it.shape[..])));
        let master = state.master.as_ref().filter(|_| trains).map(|master| ("the master copy of ", master, shape));
        for (what, tensor, shape) in moments.chain(master).chain([("", stored, shape)]) {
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
