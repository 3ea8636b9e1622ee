//! A recipe, checked and with PyTorch's defaults filled in.

use ckpt_audit_compute::Precision;
use ckpt_audit_sdk::{Cutting, IGNORE_INDEX, LongRows, Recipe, Side, Value};

use crate::losses::{Loss, Objective};
use crate::{Assignments, Error, Quantization, Result, Row, Sequence};

/// More rows a step than this is a typing mistake, and would exhaust memory before the estimate could say so.
const MOST_ROWS_A_STEP: usize = 1 << 20;

/// A label beyond this is no class's number, and its row is refused.
const MOST_CLASSES: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LossScale {
    None,
    Dynamic,
    Fixed(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Optimizer {
    AdamW,
    Adam,
    Sgd,
    Adafactor,
    Lion,
    RmsProp,
}

impl Optimizer {
    pub fn has_eps(self) -> bool {
        matches!(self, Self::AdamW | Self::Adam | Self::RmsProp)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    File,
    Shuffled,
    Balanced,
}

const LIKE_TRAINER: [&str; 7] =
    ["transformers", "trl", "axolotl", "llama-factory", "openrlhf", "ms-swift", "videochat2"];
const OPTIMIZERS: &[(&str, Optimizer)] = &[
    ("adamw", Optimizer::AdamW),
    ("adam", Optimizer::Adam),
    ("sgd", Optimizer::Sgd),
    ("adafactor", Optimizer::Adafactor),
    ("lion", Optimizer::Lion),
    ("rmsprop", Optimizer::RmsProp),
];
const ORDERS: &[(&str, Order)] = &[("file", Order::File), ("shuffled", Order::Shuffled), ("balanced", Order::Balanced)];
const ATTENTIONS: &[(&str, bool)] = &[("sdpa", false), ("eager", true)];
const REDUCTIONS: &[(&str, bool)] = &[("micro-batch", false), ("step", true)];

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `None` keeps each tensor as stored.
    pub dtype: Option<Precision>,
    /// Whether a call of `.half()` gives it that, which unlike loading spares no layer.
    pub is_halved: bool,
    pub trainable_dtype: Option<Precision>,
    pub autocast: Option<Precision>,
    pub loss_scale: LossScale,
    pub master_weights: bool,
    /// Whether what trains starts from saved master copies, where there are any.
    pub starts_from_masters: bool,
    /// How linear layers are quantized as they are loaded.
    pub quantize: Option<Quantization>,
    /// Whether weights that were saved quantized become ordinary ones.
    pub dequantizes: bool,
    /// Whether even 4-bit layers, which have a dtype of their own, compute in float32.
    pub is_reference: bool,
    /// Whether the model runs without its adapter, as the reference of a preference loss may.
    pub is_adapter_off: bool,
    pub optimizer: Optimizer,
    pub fused: bool,
    pub amsgrad: bool,
    pub nesterov: bool,
    pub lr: f64,
    /// A loss that runs away at a rate which nobody gave says nothing of their run.
    pub is_rate_given: bool,
    /// The steps over which the rate rises, which come on top of those asked for.
    pub warmup: usize,
    pub eps: f64,
    pub betas: (f64, f64),
    pub weight_decay: f64,
    /// Whether the framework does as a Trainer does, which spares biases and norms their weight decay.
    pub is_trainers: bool,
    pub momentum: f64,
    pub max_grad_norm: Option<f64>,
    pub loss: Loss,
    pub objective: Objective,
    pub beta: f64,
    /// The weight of the router's loss, unless it is the model's own.
    pub router_loss: Option<f64>,
    /// How many outputs a new classifier needs for the rows.
    pub classes_in_rows: usize,
    pub eager_attention: bool,
    pub batch_size: usize,
    pub grad_accum: usize,
    pub max_length: Option<usize>,
    pub cutting: Cutting,
    pub order: Order,
    /// Whether the loss is divided by the whole step's token count.
    pub reduces_by_step: bool,
    pub is_trl: bool,
    pub drop_empty: bool,
    pub drop_rows: Vec<u64>,
    pub float32_modules: Vec<String>,
    pub lora_r: Option<usize>,
    pub lora_alpha: Option<f64>,
    pub lora_rslora: Option<bool>,
    pub lora_dora: bool,
    pub lora_targets: Vec<String>,
    pub modules_to_save: Vec<String>,
}

impl Settings {
    pub fn new(recipe: &Recipe, rows: &[Row]) -> Result<Self> {
        let read = Reader(recipe);
        let optimizer = read.choice("optimizer", OPTIMIZERS)?.unwrap_or(Optimizer::AdamW);
        let default_decay = if optimizer == Optimizer::AdamW { 0.01 } else { 0.0 };
        let loss = read.choice("loss", Loss::NAMES)?.unwrap_or_else(|| loss_for(rows));
        let names = |key| recipe.value(key).items().iter().map(Value::to_string).collect();
        let is_trainers = LIKE_TRAINER.iter().any(|name| recipe.is("framework", name));
        let settings = Self {
            dtype: read.precision("dtype")?,
            is_halved: recipe.get("dtype").is_some_and(|it| it.spelling.contains("half")),
            trainable_dtype: read.precision("trainable_dtype")?,
            autocast: read.precision("autocast")?.filter(|&precision| precision != Precision::F32),
            loss_scale: read.loss_scale()?,
            master_weights: recipe.flag("master_weights"),
            starts_from_masters: recipe.flag("master_weights"),
            quantize: read.choice("quantize", Quantization::NAMES)?,
            dequantizes: recipe.is("quantize", "none"),
            is_reference: false,
            is_adapter_off: false,
            optimizer,
            fused: recipe.flag("fused"),
            amsgrad: recipe.flag("amsgrad"),
            nesterov: recipe.flag("nesterov"),
            lr: read.number("lr")?.unwrap_or(match optimizer {
                Optimizer::Lion => 1e-4,
                Optimizer::RmsProp => 1e-2,
                _ => 1e-3,
            }),
            is_rate_given: !recipe.value("lr").is_null(),
            warmup: read.count("warmup")?.unwrap_or(0),
            eps: read.number("eps")?.unwrap_or(1e-8),
            betas: read
                .betas()?
                .unwrap_or((0.9, if optimizer == Optimizer::Lion && !is_trainers { 0.99 } else { 0.999 })),
            weight_decay: read.number("weight_decay")?.unwrap_or(default_decay),
            is_trainers,
            momentum: read.number("momentum")?.unwrap_or(0.0),
            max_grad_norm: read.number("max_grad_norm")?.filter(|&norm| norm > 0.0),
            loss,
            objective: Objective::new(&read, loss)?,
            beta: read.number("beta")?.unwrap_or(0.1),
            router_loss: read.number("router_loss")?,
            classes_in_rows: classes_in(rows),
            eager_attention: read.choice("attention", ATTENTIONS)?.unwrap_or(false),
            batch_size: read.count("batch_size")?.unwrap_or(1),
            grad_accum: read.count("grad_accum")?.unwrap_or(1),
            max_length: read.count("max_length")?,
            cutting: Cutting::of(recipe),
            order: read.choice("order", ORDERS)?.unwrap_or(Order::File),
            reduces_by_step: read.choice("loss_reduction", REDUCTIONS)?.unwrap_or(false),
            is_trl: recipe.is("framework", "trl"),
            drop_empty: recipe.flag("drop_empty"),
            drop_rows: recipe.value("drop_rows").items().iter().filter_map(Value::as_u64).collect(),
            float32_modules: names("float32_modules"),
            lora_r: read.count("lora_r")?,
            lora_alpha: read.number("lora_alpha")?,
            lora_rslora: recipe.value("lora_rslora").as_bool(),
            lora_dora: recipe.flag("lora_dora"),
            lora_targets: names("lora_targets"),
            modules_to_save: names("modules_to_save"),
        };
        if settings.master_weights {
            read.choice("master_dtype", &[("float32", ())])?;
        }
        if settings.batch_size.saturating_mul(settings.grad_accum) > MOST_ROWS_A_STEP {
            return Err(Error::Setting(format!(
                "batch_size times grad_accum is over the limit of {MOST_ROWS_A_STEP} rows a step; lower one with --set"
            )));
        }
        Ok(settings)
    }

    /// Without those of the settings that `may_go` which native replay cannot run, for a job that does not run them.
    pub fn leaving_out(recipe: &Recipe, rows: &[Row], may_go: impl Fn(&str) -> bool) -> Result<Self> {
        let mut known = recipe.clone();
        known.settings.retain(|setting| {
            let alone = Assignments::from_iter([
                (&setting.key, setting.value.clone()),
                (&"master_weights".into(), true.into()),
            ]);
            // Together these have a limit, which is about rows.
            let is_of_batch = rows.is_empty() && ["batch_size", "grad_accum"].contains(&setting.key.as_str());
            // Whether these can be run depends on one another.
            let is_of_loss = Objective::KEYS.contains(&setting.key.as_str());
            let runs = || !is_of_batch && !is_of_loss && Self::new(&alone.applied_to(&Recipe::default()), &[]).is_ok();
            !may_go(&setting.key) || runs()
        });
        Self::new(&known, rows)
    }

    /// The same training wholly in float32, with this `eps`: what a fix is measured against.
    pub fn reference(&self, eps: f64) -> Self {
        Self {
            dtype: Some(Precision::F32),
            trainable_dtype: Some(Precision::F32),
            autocast: None,
            loss_scale: LossScale::None,
            master_weights: false,
            is_reference: true,
            fused: false,
            eager_attention: false,
            eps,
            ..self.clone()
        }
    }

    /// The settings that bear on the run, given the dtypes that it turned out to use.
    pub fn describe(&self, dtype: Precision, trainable_dtype: Precision) -> Assignments {
        let when = |used: bool, value: Value| if used { value } else { Value::Null };
        let is = |kinds: &[Optimizer]| kinds.contains(&self.optimizer);
        let (adam, when_on) = (is(&[Optimizer::AdamW, Optimizer::Adam]), |is_on: bool| when(is_on, true.into()));
        let loss_scale = match self.loss_scale {
            LossScale::None => "none".into(),
            LossScale::Dynamic => "dynamic".into(),
            LossScale::Fixed(scale) => scale.into(),
        };
        let entries = [
            ("dtype", dtype.name().into()),
            ("trainable_dtype", trainable_dtype.name().into()),
            ("autocast", self.autocast.map_or("none", Precision::name).into()),
            ("loss_scale", loss_scale),
            ("master_weights", self.master_weights.into()),
            ("quantize", self.quantize.map(Quantization::name).into()),
            ("optimizer", name_of(OPTIMIZERS, self.optimizer)),
            ("fused", self.fused.into()),
            ("lr", self.lr.into()),
            ("warmup", when(self.warmup > 0, self.warmup.into())),
            ("eps", when(self.optimizer.has_eps(), self.eps.into())),
            ("betas", when(adam || is(&[Optimizer::Lion]), vec![self.betas.0, self.betas.1].into())),
            ("momentum", when(is(&[Optimizer::Sgd, Optimizer::RmsProp]), self.momentum.into())),
            ("amsgrad", when_on(adam && self.amsgrad)),
            ("nesterov", when_on(is(&[Optimizer::Sgd]) && self.nesterov)),
            ("weight_decay", self.weight_decay.into()),
            ("max_grad_norm", self.max_grad_norm.into()),
            ("loss", self.loss.name().into()),
            ("beta", when(self.loss.is_preference(), self.beta.into())),
            ("router_loss", self.router_loss.into()),
            ("attention", name_of(ATTENTIONS, self.eager_attention)),
            ("batch_size", self.batch_size.into()),
            ("grad_accum", self.grad_accum.into()),
            ("max_length", self.max_length.into()),
            ("long_rows", when(self.cutting.long_rows != LongRows::KeepStart, self.cutting.long_rows.name().into())),
            ("order", name_of(ORDERS, self.order)),
            ("loss_reduction", name_of(REDUCTIONS, self.reduces_by_step)),
            ("drop_empty", self.drop_empty.into()),
            ("drop_rows", when(!self.drop_rows.is_empty(), self.drop_rows.clone().into())),
        ];
        let more = self.objective.given.iter().cloned().chain(self.adapter_entries());
        entries.into_iter().chain(more).filter(|(_, value)| !value.is_null()).collect()
    }

    pub fn of_adapter(&self) -> Assignments {
        self.adapter_entries().into_iter().filter(|(_, value)| !value.is_null()).collect()
    }

    fn adapter_entries(&self) -> [(&'static str, Value); 6] {
        let names = |names: &[String]| if names.is_empty() { Value::Null } else { names.to_vec().into() };
        [
            ("lora_r", self.lora_r.into()),
            ("lora_alpha", self.lora_alpha.into()),
            ("lora_rslora", self.lora_rslora.into()),
            ("lora_dora", self.lora_dora.then_some(true).into()),
            ("lora_targets", names(&self.lora_targets)),
            ("modules_to_save", names(&self.modules_to_save)),
        ]
    }
}

fn name_of<T: PartialEq>(choices: &[(&str, T)], chosen: T) -> Value {
    choices.iter().find(|(_, choice)| *choice == chosen).map(|(name, _)| *name).into()
}

/// 1 for numbers that are not whole, which are to be predicted.
fn classes_in(rows: &[Row]) -> usize {
    let mut targets = rows.iter().filter_map(|row| row.target);
    let last = targets.try_fold(1.0, |last: f64, target| (target.fract() == 0.0).then(|| last.max(target)));
    last.map_or(1, |last| (last as usize).min(MOST_CLASSES) + 1)
}

fn loss_for(rows: &[Row]) -> Loss {
    let has_prompt = |sequence: &Sequence| sequence.labels.first() == Some(&IGNORE_INDEX);
    match rows.first() {
        Some(row) if row.sequences.iter().any(|sequence| sequence.marks.is_some()) => Loss::Span,
        Some(row) if row.sequences.iter().any(|sequence| sequence.side != Side::Single) => Loss::Dpo,
        // A text with a class and no prompt, such as a review with its sentiment, is not an answer with a vote.
        Some(row) if row.label.is_some() && row.sequences.iter().all(has_prompt) => Loss::Kto,
        _ => Loss::CausalLm,
    }
}

pub struct Reader<'a>(pub &'a Recipe);

impl Reader<'_> {
    /// `None` when the setting is absent. `parse` returns `None` when it is not what was `wanted`.
    pub fn parse<T>(&self, key: &str, wanted: &str, parse: impl FnOnce(&Value) -> Option<T>) -> Result<Option<T>> {
        let value = self.0.value(key);
        match parse(value) {
            None if !value.is_null() && value.as_str() != Some("none") => Err(Error::Setting(format!(
                "replay cannot run {key}={value} ({}): it takes {wanted}; choose with --set {key}=VALUE",
                self.0.cite(key)
            ))),
            parsed => Ok(parsed),
        }
    }

    fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        let chosen = |value: &Value| choices.iter().find(|(name, _)| value.as_str() == Some(name)).map(|found| found.1);
        self.parse(key, &names.join(", "), chosen)
    }

    fn precision(&self, key: &str) -> Result<Option<Precision>> {
        self.parse(key, "float16, bfloat16, float32", |_| Precision::of(self.0.dtype(key)?))
    }

    pub fn number(&self, key: &str) -> Result<Option<f64>> {
        self.parse(key, "a finite number, 0 or more", |value| value.as_f64().filter(|n| n.is_finite() && *n >= 0.0))
    }

    fn count(&self, key: &str) -> Result<Option<usize>> {
        self.parse(key, "a whole number from 1", |value| value.as_u64().filter(|&n| n > 0)?.try_into().ok())
    }

    fn betas(&self) -> Result<Option<(f64, f64)>> {
        let beta = |value: &Value| value.as_f64().filter(|beta| (0.0..1.0).contains(beta));
        self.parse("betas", "two numbers from 0 to under 1", |value| match value.items() {
            [first, second] => beta(first).zip(beta(second)),
            _ => None,
        })
    }

    fn loss_scale(&self) -> Result<LossScale> {
        let scale = self.parse("loss_scale", "none, dynamic, a number above 0", |value| match value.as_str() {
            Some("dynamic") => Some(LossScale::Dynamic),
            _ => value.as_f64().filter(|scale| scale.is_finite() && *scale > 0.0).map(LossScale::Fixed),
        })?;
        Ok(scale.unwrap_or(LossScale::None))
    }
}
