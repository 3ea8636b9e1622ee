//! Runs a plugin on a checkpoint that is made of values, with no file.
//!
//! The plugin is called through the same C ABI as in `audit`, so what the host would refuse fails here too.
//!
//! ```
//! # use ckpt_audit_sdk::{Finding, Plugin, Report, Result, Rule, Run};
//! # const ALL_ZERO: Rule = Rule::new("all-zero", "A tensor holds only zeros", "");
//! # struct DeadLayer;
//! # impl Plugin for DeadLayer {
//! #     const NAME: &str = "dead-layer";
//! #     const VERSION: &str = "0.1.0";
//! #     const SUMMARY: &str = "";
//! #     const RULES: &[Rule] = &[ALL_ZERO];
//! #     fn check(run: &Run, report: &mut Report) -> Result<()> {
//! #         let dead = run.subjects().filter(|tensor| tensor.is_all_zero());
//! #         dead.for_each(|tensor| report.add(Finding::warning(&ALL_ZERO, &tensor.name)));
//! #         Ok(())
//! #     }
//! # }
//! use ckpt_audit_sdk::Dtype;
//! use ckpt_audit_sdk::testing::{Case, TestTensor};
//!
//! let tiny = TestTensor::new("fc.weight", [4, 4], [1e-9, -1e-9]);
//! assert!(Case::new().tensor(tiny.clone()).check::<DeadLayer>().findings.is_empty());
//! assert_eq!(Case::new().tensor(tiny.dtype(Dtype::F16)).check::<DeadLayer>().found(), ["warning all-zero"]);
//! ```

mod row;
mod tensor;

use std::ops::ControlFlow;

pub use row::TestRow;
pub use tensor::TestTensor;

use crate::abi::Tables;
use crate::abi::host::{Handle, Session, Supplier};
use crate::{
    Data, File, Finding, History, Observation, Observed, Origin, Plan, Plugin, Role, Row, Series, Setting, Source,
    Tensor, Value,
};

/// A checkpoint with its recipe, its data and the rules' options. It holds only what it is given: unlike `audit`, it
/// works out no role from a name and no plan, and adds no default setting.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Case {
    /// All but the tensors, which can be linked only once they are all known.
    tables: Tables,
    tensors: Vec<(usize, TestTensor)>,
    rows: Vec<TestRow>,
    options: Vec<(String, String, Value)>,
}

/// What a plugin said of a [`Case`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checked {
    /// In the order that they were added. Tensors count in the order that the case was given them.
    pub findings: Vec<Finding>,
    /// The rule and the reason of each [`skip`](crate::Report::skip). An empty rule stands for the whole plugin.
    pub skipped: Vec<(String, String)>,
    /// Likewise, of each [`inapplicable`](crate::Report::inapplicable).
    pub inapplicable: Vec<(String, String)>,
}

impl Checked {
    /// Each finding's severity and rule, such as `warning all-zero`.
    pub fn found(&self) -> Vec<String> {
        self.findings.iter().map(|finding| format!("{} {}", finding.severity, finding.rule)).collect()
    }
}

impl Case {
    /// A checkpoint with nothing in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a tensor.
    pub fn tensor(mut self, tensor: TestTensor) -> Self {
        self.tables.recipe.training |= matches!(tensor.described.role, Role::FirstMoment | Role::SecondMoment);
        let file = self.file_at(&tensor.file, tensor.described.origin).index;
        self.tensors.push((file, tensor));
        self
    }

    /// Gives a file, such as `config.json`, its metadata.
    pub fn file(mut self, path: &str, metadata: Value) -> Self {
        self.file_at(path, Origin::Subject).metadata = metadata;
        self
    }

    /// Likewise, a file of the base model.
    pub fn base_file(mut self, path: &str, metadata: Value) -> Self {
        self.file_at(path, Origin::Base).metadata = metadata;
        self
    }

    /// Adds what a file's reader noticed.
    pub fn observed(mut self, path: &str, kind: Observed, subject: &str) -> Self {
        let id = self.tables.files.iter().map(|file| file.observations.len()).sum();
        let seen = Observation { id, kind, subject: subject.to_owned(), ..Observation::default() };
        self.file_at(path, Origin::Subject).observations.push(seen);
        self
    }

    /// Gives a training setting, as `--set` does. The value is in its normal form: `"float16"`, and not `"fp16"`.
    pub fn set(self, key: &str, value: impl Into<Value>) -> Self {
        self.set_from(Source::CommandLine, key, value)
    }

    /// Gives a setting from any source. One that is not a default says that the model is to be trained.
    pub fn set_from(mut self, source: Source, key: &str, value: impl Into<Value>) -> Self {
        let recipe = &mut self.tables.recipe;
        let place = if matches!(source, Source::Default | Source::CommandLine) { "" } else { source.name() };
        recipe.training |= source != Source::Default;
        recipe.settings.retain(|setting| setting.key != key);
        let (key, value, place) = (key.to_owned(), value.into(), place.to_owned());
        recipe.settings.push(Setting { key, value, source, place, spelling: String::new() });
        self
    }

    /// Gives the plan, in which files and tensors count in the order that the case was given them.
    pub fn plan(mut self, plan: Plan) -> Self {
        self.tables.plan = plan;
        self
    }

    /// Has the host work out the plan, and the tensors' plain keys, from what the case holds so far.
    #[cfg(feature = "host")]
    #[doc(hidden)]
    pub fn described_by(mut self, describe: impl FnOnce(&mut Tables)) -> Self {
        self.tables.tensors = self.tensor_table().unwrap_or_default();
        describe(&mut self.tables);
        for (row, (_, tensor)) in self.tables.tensors.drain(..).zip(&mut self.tensors) {
            tensor.described.parameter_name = row.parameter_name;
        }
        self
    }

    /// Adds rows of training data, as `--data` does.
    pub fn rows(mut self, rows: impl IntoIterator<Item = TestRow>) -> Self {
        self.data();
        self.rows.extend(rows);
        self
    }

    /// Gives the data its start, padding and end tokens.
    pub fn special_tokens(mut self, bos: Option<i64>, pad: Option<i64>, eos: &[i64]) -> Self {
        let data = self.data();
        (data.bos, data.pad, data.eos) = (bos, pad, eos.to_vec());
        self
    }

    /// Says at which tokens generation stops, and which are the tokenizer's added ones.
    pub fn stops_and_added_tokens(mut self, stops: &[i64], special: &[i64]) -> Self {
        let data = self.data();
        (data.stops, data.special) = (stops.to_vec(), special.to_vec());
        self
    }

    /// Gives the run's history.
    pub fn history(mut self, history: History) -> Self {
        self.tables.history = history;
        self
    }

    /// Adds a figure to the log, with a value for each step from 1. The save is the last, made at the log's end.
    pub fn logged(mut self, name: &str, values: &[f64]) -> Self {
        let history = &mut self.tables.history;
        history.series.push(Series::new(name, (1..).zip(values.iter().copied())));
        (history.log, history.step, history.is_last) = ("log.jsonl".to_owned(), Some(values.len() as u64), true);
        self
    }

    /// Sets an option, as `audit.toml` does. `rule` is without the plugin's name.
    pub fn option(mut self, rule: &str, option: &str, value: impl Into<Value>) -> Self {
        self.options.push((rule.to_owned(), option.to_owned(), value.into()));
        self
    }

    /// Runs the plugin, and panics where `audit` would exit 2.
    #[track_caller]
    pub fn check<P: Plugin>(&self) -> Checked {
        match self.try_check::<P>() {
            Ok(checked) => checked,
            Err(reason) => panic!("the plugin {} failed: {reason}", P::NAME),
        }
    }

    /// Runs the plugin. An error says why `audit` would exit 2.
    pub fn try_check<P: Plugin>(&self) -> Result<Checked, String> {
        let plugin = Handle::linked::<P>()?;
        for (rule, name, value) in &self.options {
            let option =
                plugin.about.rule(rule).and_then(|rule| rule.options.iter().find(|option| option.name == *name));
            let option = option.ok_or_else(|| format!("it has no rule {rule} with an option {name}"))?;
            option.accept(value).ok_or_else(|| format!("{name} = {value} is of another type than its default"))?;
        }
        let tables = Tables { tensors: self.tensor_table()?, ..self.tables.clone() };
        let outcome = Session::new(&tables, &Values(self)).check(&plugin, &self.options);
        match outcome.supply_failure.or(outcome.failure) {
            Some(reason) => Err(reason),
            None => {
                Ok(Checked { findings: outcome.findings, skipped: outcome.skipped, inapplicable: outcome.inapplicable })
            }
        }
    }

    fn tensor_table(&self) -> Result<Vec<Tensor>, String> {
        let find = |name: &String| {
            let place = self.tensors.iter().position(|(_, tensor)| tensor.described.name == *name);
            place.ok_or_else(|| format!("the case has no parameter {name}"))
        };
        let row = |(index, (file, tensor)): (usize, &(usize, TestTensor))| {
            let parameter = tensor.parameter.as_ref().map(find).transpose()?;
            Ok(Tensor { index, file: *file, parameter, stats: tensor.stats(), ..tensor.described.clone() })
        };
        self.tensors.iter().enumerate().map(row).collect()
    }

    fn file_at(&mut self, path: &str, origin: Origin) -> &mut File {
        let files = &mut self.tables.files;
        let index = files.iter().position(|file| file.path == path && file.origin == origin).unwrap_or(files.len());
        if index == files.len() {
            let format = ["json", "safetensors"].into_iter().find(|end| path.ends_with(end)).unwrap_or("pytorch");
            files.push(File { index, path: path.to_owned(), format: format.to_owned(), origin, ..File::default() });
        }
        &mut files[index]
    }

    fn data(&mut self) -> &mut Data {
        self.tables.data.get_or_insert_with(|| Data { path: "train.jsonl".to_owned(), ..Data::default() })
    }
}

struct Values<'a>(&'a Case);

impl Supplier for Values<'_> {
    fn stored(&self, tensor: usize, first: u64, out: &mut [u8]) -> Result<(), String> {
        self.0.tensors[tensor].1.read_stored(first, out)
    }

    fn floats(&self, tensor: usize, first: u64, out: &mut [f32]) -> Result<(), String> {
        self.0.tensors[tensor].1.read_floats(first, out)
    }

    fn rows(&self, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String> {
        _ = self.0.rows.iter().zip(1..).try_for_each(|(row, number)| row.lend(number, visit));
        Ok(())
    }
}
