//! Runs every plugin on every checkpoint of a request.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::rc::Rc;

use ckpt_audit_data::Dataset;
use ckpt_audit_formats::Checkpoint;
use ckpt_audit_recipe::{Given, advise};
use ckpt_audit_scan::{Feed, Scanner};
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{Handle, Session};
use ckpt_audit_sdk::text::{count, fold_names};
use ckpt_audit_sdk::{Origin, Role, Row, Value};

use crate::discover::discover;
use crate::load::{Opened, Scanned, model_folders, open};
use crate::report::{Audited, Finding, Json, RecipeEntry, Report};
use crate::supplier::FileSupplier;
use crate::{Plugins, Progress, Request, base};

/// An error means that nothing could be checked. What goes wrong with one file is in the report.
pub fn check(request: &Request, plugins: &Plugins, progress: &dyn Progress) -> Result<Report, String> {
    let mut auditor = Auditor::new(request, plugins, progress)?;
    for mut input in discover(&request.paths) {
        for opened in open(&mut input) {
            let subject = auditor.prepare(opened)?;
            auditor.run_plugins(&subject);
        }
        input.passed_over.into_iter().for_each(|reason| auditor.report.skip("read".to_owned(), reason));
        input.errors.into_iter().for_each(|error| auditor.report.fail(error));
    }
    Ok(auditor.finish())
}

/// One checkpoint, scanned, with its base and its recipe.
pub(crate) struct Subject {
    pub label: PathBuf,
    pub scanned: Scanned,
    pub base: Option<Rc<Base>>,
    /// Where its tokenizer is looked for.
    pub folders: Vec<PathBuf>,
    pub data: Option<Dataset>,
    pub tables: Tables,
}

impl Subject {
    /// Its files and then its base's, in the order of the file table.
    pub fn files(&self) -> impl Iterator<Item = &Checkpoint> {
        self.scanned.files.iter().chain(self.base.iter().flat_map(|base| &base.scanned.files))
    }

    /// Streams the training data, if there is any.
    pub fn rows(&self, progress: &dyn Progress, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String> {
        let Some(data) = &self.data else { return Ok(()) };
        progress.start(&format!("reading {}", data.info().path), data.size());
        data.rows(&|bytes| progress.advance(bytes), visit).map_err(|error| error.to_string())
    }
}

pub(crate) struct Base {
    pub path: PathBuf,
    pub folder: PathBuf,
    pub scanned: Scanned,
}

pub(crate) struct Auditor<'a> {
    request: &'a Request,
    plugins: &'a Plugins,
    progress: &'a dyn Progress,
    scanner: Scanner,
    feed: Option<Feed>,
    given: Given,
    /// The saves of one run share a base, which is scanned once.
    last_base: Option<Rc<Base>>,
    pub report: Report,
}

impl<'a> Auditor<'a> {
    pub fn new(request: &'a Request, plugins: &'a Plugins, progress: &'a dyn Progress) -> Result<Self, String> {
        if plugins.iter().next().is_none() {
            return Err(
                "no plugin is loaded, so nothing would be checked; add --plugin-dir or drop --no-builtin".to_owned()
            );
        }
        let given = Given::read(&request.configs, &request.settings).map_err(|error| error.to_string())?;
        let scanner = request.device.scanner()?;
        let feed = scanner.gpu().map(Feed::new).transpose()?;
        let mut report = Report { device: scanner.device(), ..Report::default() };
        given.unread().iter().for_each(|reason| report.skip("recipe".to_owned(), reason.clone()));
        Ok(Self { request, plugins, progress, scanner, feed, given, last_base: None, report })
    }

    pub fn prepare(&mut self, opened: Opened) -> Result<Subject, String> {
        let base = self.base_of(&opened)?;
        let base_config = base.iter().flat_map(|base| &base.scanned.files).filter(|file| file.name() == "config.json");
        let recipe = self.given.recipe_for(&base_config.chain(&opened.files).collect::<Vec<_>>());
        let folders = model_folders(&opened, base.as_ref().map(|base| &base.folder));
        let data = self.request.data.as_ref().map(|path| Dataset::open(path, &folders, &recipe));
        let data = data.transpose().map_err(|error| error.to_string())?;
        let Opened { label, mut files, strays, .. } = opened;
        files.extend(strays);
        let scanned = Scanned::new(files, &label, &self.scanner, self.progress)?;
        let tables = scanned.tables(base.as_ref().map(|base| &base.scanned));
        let tables = Tables { recipe, data: data.as_ref().map(Dataset::info), ..tables };
        Ok(Subject { label, scanned, base, folders, data, tables })
    }

    fn base_of(&mut self, opened: &Opened) -> Result<Option<Rc<Base>>, String> {
        let Some(path) = self.request.base.clone().or_else(|| base::named_by(opened)) else { return Ok(None) };
        if self.last_base.as_ref().is_none_or(|last| last.path != path) {
            let Opened { files, folder, .. } = match base::open_base(&path) {
                Ok(base) => base,
                // The cache often holds a model's config without its weights.
                Err(_) if self.request.base.is_none() => return Ok(None),
                Err(error) => return Err(error),
            };
            let scanned = Scanned::new(files, &path, &self.scanner, self.progress)?;
            self.last_base = Some(Rc::new(Base { path, folder, scanned }));
        }
        Ok(self.last_base.clone())
    }

    pub fn run_plugins(&mut self, subject: &Subject) {
        let tables = &subject.tables;
        let progress = self.progress;
        let rows = |visit: &mut dyn FnMut(&Row) -> ControlFlow<()>| subject.rows(progress, visit);
        let supplier = FileSupplier::new(subject.files(), &rows).with_feed(self.feed.as_ref());
        let session = Session::new(tables, &supplier);
        let mut reported = HashSet::new();
        for plugin in self.plugins.iter() {
            let (outcome, plugin) = (plugin.check(&session, &[]), &plugin.handle);
            for finding in outcome.findings {
                reported.extend(finding.observations.iter().copied());
                self.report.findings.push(spell_out(finding, plugin, subject));
            }
            for (rule, reason) in outcome.skipped {
                self.report.skip(
                    if rule.is_empty() { plugin.name.clone() } else { format!("{}/{rule}", plugin.name) },
                    reason,
                );
            }
            let failure = outcome
                .failure
                .map(|cause| format!("the plugin {} failed on {}: {cause}", plugin.name, subject.label.display()));
            failure.into_iter().chain(outcome.supply_failure).for_each(|error| self.report.fail(error));
        }

        for file in &tables.files {
            for seen in file.observations.iter().filter(|seen| seen.kind.is_failure() && !reported.contains(&seen.id)) {
                self.report.fail(format!("{}: {}", file.path, seen.detail));
            }
        }
        let has_no_values = |t: &&ckpt_audit_sdk::Tensor| {
            t.stats.is_none() && t.role != Role::PackedBits && !tables.files[t.file].is_damaged()
        };
        let hollow: Vec<_> = tables.tensors.iter().filter(has_no_values).map(|tensor| &tensor.name).collect();
        if !hollow.is_empty() {
            let reason = format!(
                "{} saved on the meta device, with no values: {}",
                count(hollow.len(), "tensor"),
                fold_names(hollow)
            );
            self.report.skip("read".to_owned(), reason);
        }
        self.report.checkpoints.push(summarise(subject));
    }

    pub fn finish(mut self) -> Report {
        self.report.findings.sort_by_key(|finding| (Reverse(finding.severity), finding.is_symptom));
        self.report
    }
}

/// Replaces indices with names, and adds to the fix what to type in the user's trainer.
fn spell_out(mut finding: ckpt_audit_sdk::Finding, plugin: &Handle, subject: &Subject) -> Finding {
    let Tables { files, tensors, recipe, .. } = &subject.tables;
    let file = finding.file.or(finding.tensors.first().map(|&first| tensors[first].file));
    // Optimizer state is named by position, so scripts need its parameters' names too.
    let mut parameters: Vec<_> =
        finding.tensors.iter().filter_map(|&index| Some(tensors[tensors[index].parameter?].key())).collect();
    parameters.dedup();
    if !parameters.is_empty() && finding.evidence.iter().all(|(key, _)| key != "parameters") {
        finding.evidence.push(("parameters".to_owned(), parameters.into()));
    }
    let fix = match advise(recipe, &finding.change).join("; ") {
        advice if advice.is_empty() => finding.fix,
        advice if finding.fix.is_empty() => advice,
        advice => format!("{}: {advice}", finding.fix.trim_end_matches('.')),
    };
    Finding {
        rule: format!("{}/{}", plugin.name, finding.rule),
        severity: finding.severity,
        is_symptom: plugin.rule(&finding.rule).is_some_and(|rule| rule.symptom),
        message: finding.message,
        fix,
        file: file.map_or_else(|| subject.label.display().to_string(), |file| files[file].path.clone()),
        tensors: finding.tensors.iter().map(|&index| tensors[index].name.clone()).collect(),
        evidence: Json(Value::Map(finding.evidence)),
        change: Json(Value::Map(finding.change)),
    }
}

fn summarise(subject: &Subject) -> Audited {
    let own_files = || subject.tables.files.iter().filter(|file| file.origin == Origin::Subject);
    let recipe = subject.tables.recipe.settings.iter().map(|setting| RecipeEntry {
        key: setting.key.clone(),
        value: Json(setting.value.clone()),
        source: setting.source.name(),
        place: setting.place.clone(),
    });
    Audited {
        path: subject.label.display().to_string(),
        files: own_files().map(|file| file.path.clone()).collect(),
        tensors: subject.scanned.files.iter().map(|file| file.tensors.len()).sum(),
        bytes: own_files().map(|file| file.size).sum(),
        base: subject.base.as_ref().map(|base| base.path.display().to_string()),
        recipe: recipe.collect(),
    }
}
