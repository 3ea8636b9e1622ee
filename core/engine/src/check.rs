//! Runs every plugin on every checkpoint of a request.

mod kept_rows;
mod row_codec;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::mem::replace;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ckpt_audit_compute::cuda::Gpu;
use ckpt_audit_data::Dataset;
use ckpt_audit_formats::Checkpoint;
use ckpt_audit_recipe::Given;
use ckpt_audit_scan::{Feed, Scanner};
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::text::list;
use ckpt_audit_sdk::{Recipe, Severity};

use crate::discover::discover;
use crate::examine::Examiner;
use crate::figures::Gallery;
use crate::load::{Opened, Scanned, model_folders, open};
use crate::policy::{self, Policy};
use crate::subject::{Base, Subject};
use crate::timeline::timelines;
use crate::{Catalogue, Plugins, Progress, Report, Request, Skipped, base};
use kept_rows::KeptRows;

/// An error means that nothing could be checked. What goes wrong with one file is in the report.
pub fn check(request: &Request, plugins: &Plugins, progress: &dyn Progress) -> Result<Report, String> {
    let mut auditor = Auditor::new(request, plugins, progress)?;
    let mut gallery = Gallery::new(request);
    let mut inputs = discover(&request.paths).into_iter().peekable();
    while let Some(mut input) = inputs.next() {
        let mut checkpoints = open(&mut input).into_iter().peekable();
        while let Some(opened) = checkpoints.next() {
            let subject = auditor.check(opened, checkpoints.peek().is_some() || inputs.peek().is_some())?;
            gallery.offer(subject, &auditor.report);
        }
        input.passed_over.into_iter().for_each(|reason| auditor.report.skip(Skipped::unread(reason)));
        input.errors.into_iter().for_each(|error| auditor.report.fail(error));
    }
    let mut report = auditor.finish();
    gallery.draw(&mut report, progress);
    Ok(report)
}

pub(crate) struct Auditor<'a> {
    request: &'a Request,
    progress: &'a dyn Progress,
    scanner: Scanner,
    given: Given,
    examiner: Examiner<'a>,
    /// The saves of one run share a base, which is scanned once.
    last_base: Option<Rc<Base>>,
    kept_rows: KeptRows,
    pub report: Report,
}

impl<'a> Auditor<'a> {
    pub fn new(request: &'a Request, plugins: &'a Plugins, progress: &'a dyn Progress) -> Result<Self, String> {
        if plugins.iter().next().is_none() {
            return Err(
                "no plugin is loaded, so nothing would be checked; add --plugin-dir or drop --no-builtin".to_owned()
            );
        }
        if let Some(path) = request.configs.iter().find(|path| path.ends_with(policy::DEFAULT_FILE)) {
            return Err(format!("{}: --config takes training settings; give a policy with --policy", path.display()));
        }
        let given = Given::read(&request.configs, &request.settings).map_err(|error| error.to_string())?;
        let policy = Policy::load(request, &Catalogue::of(plugins))?;
        let scanner = request.device.scanner()?;
        let examiner = Examiner { plugins, policy, feed: scanner.gpu().map(Feed::new).transpose()? };
        let policy = &examiner.policy;
        let mut report = Report { device: scanner.device(), ..Report::default() };
        report.fail_on = policy.fail_on.unwrap_or(Severity::Error);
        report.policy = policy.path.as_ref().map(|path| path.display().to_string());
        report.ignored = policy.ignored.iter().cloned().collect();
        policy.not_obeyed.iter().for_each(|reason| report.skip(Skipped::unread(reason.clone())));
        given.unread().iter().for_each(|reason| report.skip(Skipped::new("recipe", reason)));
        Ok(Self {
            request,
            progress,
            scanner,
            given,
            examiner,
            last_base: None,
            kept_rows: KeptRows::default(),
            report,
        })
    }

    /// The one that `--device` named.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.scanner.gpu()
    }

    /// For a command that can follow only one recipe.
    pub fn prepare(&mut self, opened: Opened) -> Result<Subject, String> {
        let (subject, others) = self.prepare_likeliest(opened, Given::other_recipes_for)?;
        match differences(&subject.tables.recipe, &others) {
            found if found.is_empty() => Ok(subject),
            found => Err(format!(
                "the configs can train in more than one way: {}; say which to replay with --set KEY=VALUE",
                found.join("; ")
            )),
        }
    }

    pub fn run_plugins(&mut self, subject: &Subject) {
        self.examiner.examine(subject, &|visit| subject.rows(self.progress, visit)).enter(&mut self.report);
    }

    /// Runs the plugins under every recipe that the checkpoint may be trained with. `more` checkpoints may follow.
    fn check(&mut self, opened: Opened, more: bool) -> Result<Subject, String> {
        let (mut subject, others) = self.prepare_likeliest(opened, |given, files| {
            [given.other_recipes_for(files), given.open_recipes_for(files)].concat()
        })?;
        let has_others = !others.is_empty();
        let more = more || has_others;
        let examine = |subject: &Subject| {
            self.examiner.examine(subject, &|visit| self.kept_rows.visit(subject, more, self.progress, visit))
        };
        let mut examination = examine(&subject);
        for recipe in others {
            let data = open_data(
                subject.tables.data.as_ref().map(|data| self.request.data.as_deref().unwrap_or(data.path.as_ref())),
                &subject.folders,
                &recipe,
            )?;
            let likeliest = (replace(&mut subject.tables.recipe, recipe), replace(&mut subject.data, data));
            ckpt_audit_models::plan(&mut subject.tables);
            examination.add(examine(&subject));
            (subject.tables.recipe, subject.data) = likeliest;
        }
        if has_others {
            ckpt_audit_models::plan(&mut subject.tables);
        }
        examination.enter(&mut self.report);
        Ok(subject)
    }

    /// The checkpoint with its likeliest recipe, and the `others`.
    fn prepare_likeliest(
        &mut self,
        opened: Opened,
        others: fn(&Given, &[&Checkpoint]) -> Vec<Recipe>,
    ) -> Result<(Subject, Vec<Recipe>), String> {
        let base = self.base_of(&opened)?;
        let base_config = base.iter().flat_map(|base| &base.scanned.files).filter(|file| file.name() == "config.json");
        let sources: Vec<_> = base_config.chain(&opened.files).collect();
        let (recipe, others) = (self.given.recipe_for(&sources), others(&self.given, &sources));
        let folders = model_folders(&opened, base.as_ref().map(|base| &base.folder));
        let rows = self.request.data.clone().or_else(|| crate::captured::rows_of(&opened));
        let data = open_data(rows.as_deref(), &folders, &recipe)?;
        let Opened { label, mut files, strays, .. } = opened;
        files.extend(strays);
        let scanned = Scanned::new(files, &label, &self.scanner, self.progress)?;
        let tables = scanned.tables(base.as_ref().map(|base| &base.scanned));
        let mut tables = Tables { recipe, data: data.as_ref().map(Dataset::info), ..tables };
        ckpt_audit_models::plan(&mut tables);
        Ok((Subject { label, scanned, base, folders, data, tables }, others))
    }

    fn base_of(&mut self, opened: &Opened) -> Result<Option<Rc<Base>>, String> {
        let Some(path) = self.request.base.clone().or_else(|| base::named_by(opened)) else { return Ok(None) };
        if self.last_base.as_ref().is_none_or(|last| last.path != path) {
            let Opened { files, folder, .. } = match base::open_base(&path, opened) {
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

    pub fn finish(mut self) -> Report {
        let report = &mut self.report;
        report.findings.sort_by_key(|finding| (Reverse(finding.severity), finding.is_symptom));
        report.timelines = timelines(&self.request.paths, &report.checkpoints, &report.findings);
        self.examiner.policy.unmet(&report.checkpoints).into_iter().for_each(|error| report.fail(error));
        self.report
    }
}

fn open_data(path: Option<&Path>, folders: &[PathBuf], recipe: &Recipe) -> Result<Option<Dataset>, String> {
    path.map(|path| Dataset::open(path, folders, recipe)).transpose().map_err(|error| error.to_string())
}

/// Each setting that the recipes disagree on, with its values and their places.
fn differences(first: &Recipe, others: &[Recipe]) -> Vec<String> {
    let recipes = || [first].into_iter().chain(others);
    let keys: BTreeSet<_> =
        recipes().flat_map(|it| it.settings.iter().chain(&it.unresolved)).map(|it| &it.key).collect();
    let describe = |key: &String| {
        let mut found: Vec<(String, String)> = Vec::new();
        for recipe in recipes() {
            let setting = recipe.unresolved.iter().find(|setting| setting.key == *key).or(recipe.get(key));
            let (value, place) = setting.map_or(("not set".to_owned(), String::new()), |it| {
                (it.value.to_string(), format!(" ({})", it.cite()))
            });
            if found.iter().all(|(known, _)| *known != value) {
                found.push((value, place));
            }
        }
        let values = found.iter().map(|(value, place)| format!("{value}{place}"));
        (found.len() > 1).then(|| format!("{key} can be {}", list(values, 4)))
    };
    keys.into_iter().filter_map(describe).collect()
}
