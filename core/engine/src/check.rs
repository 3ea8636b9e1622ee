//! Runs every plugin on every checkpoint of a request.

mod kept_rows;
mod latest;

use std::collections::BTreeSet;
use std::mem::replace;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ckpt_audit_compute::cuda::Gpu;
use ckpt_audit_data::Dataset;
use ckpt_audit_formats::Checkpoint;
use ckpt_audit_recipe::Given;
use ckpt_audit_scan::Scanner;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::text::list;
use ckpt_audit_sdk::{Recipe, Severity};

use crate::discover::{Input, discover};
use crate::examine::Examiner;
use crate::figures::Gallery;
use crate::history::Historian;
use crate::load::{Opened, Scanned, model_folders, open};
use crate::locate::{self, Source};
use crate::merged::{self, MergedModel};
use crate::parts::Joined;
use crate::policy::{self, Policy};
use crate::subject::{Base, Subject};
use crate::timeline::timelines;
use crate::{Audited, Catalogue, Plugins, Progress, Report, Request, Skipped, base};
use kept_rows::KeptRows;

/// An error means that nothing could be checked. What goes wrong with one file is in the report.
pub fn check(request: &Request, plugins: &Plugins, progress: &dyn Progress) -> Result<Report, String> {
    let given = read_given(request)?;
    let (located, finds_data) = match request.paths.is_empty() {
        true => (&locate::with_model(request, &given)?, request.data.is_none()),
        false => (request, false),
    };
    let mut auditor = Auditor::with(located, given, finds_data, plugins, progress)?;
    let mut gallery = Gallery::new(request);
    let open = |mut input: Input| (open(&mut input), input);
    let mut inputs: Vec<_> = discover(&located.paths).into_iter().map(open).map(|(all, input)| (input, all)).collect();
    if let Some(log) = request.log.clone().filter(|_| inputs.is_empty()) {
        inputs.push((Input::default(), vec![Opened { label: log, ..Opened::default() }]));
    }
    if request.latest {
        latest::check(&mut auditor, &mut inputs, &mut gallery)?;
    } else {
        auditor.joined = Joined::of(located, &Vec::from_iter(inputs.iter().flat_map(|(_, all)| all)), progress)?;
    }
    let merge = merged::pair(&inputs, request.base.as_deref());
    // The adapter's check needs the merged model's scan.
    inputs.sort_by_key(|(_, all)| merge.as_ref().is_some_and(|[_, adapter]| all.iter().any(|it| it.label == *adapter)));
    let mut left = inputs.iter().flat_map(|(_, all)| all).inspect(|it| auditor.historian.expect(it)).count();
    let mut merged_model = None;
    for (input, checkpoints) in inputs {
        for opened in checkpoints {
            let [is_merged, is_adapter] = [0, 1].map(|at| merge.as_ref().is_some_and(|it| it[at] == opened.label));
            left -= 1;
            let subject = auditor.check(opened, merged_model.clone().filter(|_| is_adapter), left > 0)?;
            if is_merged {
                merged_model =
                    Some(Rc::new(MergedModel { label: subject.label.clone(), scanned: subject.scanned.clone() }));
            }
            gallery.offer(subject, &auditor.report);
        }
        input.passed_over.into_iter().for_each(|reason| auditor.report.skip(Skipped::unread(reason)));
        input.errors.into_iter().for_each(|error| auditor.report.fail(error));
    }
    let mut report = auditor.finish();
    gallery.draw(&mut report, progress);
    Ok(report)
}

/// A recipe, and the data that it reads.
type Way = (Recipe, Option<PathBuf>);

pub(crate) struct Auditor<'a> {
    request: &'a Request,
    progress: &'a dyn Progress,
    scanner: Scanner,
    /// What other machines have scanned.
    joined: Joined,
    /// One for each data set, or one with none.
    sources: Vec<Source>,
    historian: Historian,
    examiner: Examiner<'a>,
    /// The saves of one run share a base, which is scanned once.
    last_base: Option<Rc<Base>>,
    kept_rows: KeptRows,
    /// What the headers say of the saves that `--latest` has not checked.
    passed_over: Vec<Audited>,
    pub report: Report,
}

impl<'a> Auditor<'a> {
    pub fn new(request: &'a Request, plugins: &'a Plugins, progress: &'a dyn Progress) -> Result<Self, String> {
        Self::with(request, read_given(request)?, false, plugins, progress)
    }

    fn with(
        request: &'a Request,
        given: Given,
        finds_data: bool,
        plugins: &'a Plugins,
        progress: &'a dyn Progress,
    ) -> Result<Self, String> {
        let policy = match plugins.iter().next() {
            None => {
                Err("no plugin is loaded, so nothing would be checked; add --plugin-dir or drop --no-builtin".into())
            }
            Some(_) => Policy::load(request, &Catalogue::of(plugins)),
        };
        // The rules that it misses are likely those of a plugin that failed.
        let policy = policy.map_err(|error| plugins.failures.first().cloned().unwrap_or(error))?;
        let scanner = request.device.scanner()?;
        let examiner = Examiner { plugins, policy, gpu: scanner.gpu().map(Gpu::ordinal) };
        let policy = &examiner.policy;
        let mut report = Report { device: scanner.device(), ..Report::default() };
        report.fail_on = policy.fail_on.unwrap_or(Severity::Error);
        report.policy = policy.path.as_ref().map(|path| path.display().to_string());
        report.ignored = policy.ignored.iter().cloned().collect();
        policy.not_obeyed.iter().for_each(|reason| report.skip(Skipped::unread(reason.clone())));
        given.unread().iter().for_each(|reason| report.skip(Skipped::new("recipe", reason)));
        let (sources, unread) = match finds_data {
            true => locate::named_data(given),
            false => (vec![locate::given_data(request.data.as_ref(), given)], Vec::new()),
        };
        unread.into_iter().for_each(|reason| report.skip(Skipped::unread(reason)));
        Ok(Self {
            request,
            progress,
            scanner,
            joined: Joined::default(),
            sources,
            historian: Historian::new(request.log.as_ref())?,
            examiner,
            last_base: None,
            kept_rows: KeptRows::default(),
            passed_over: Vec::new(),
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
        let others: Vec<_> = others.into_iter().map(|(recipe, _)| recipe).collect();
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

    /// Runs the plugins on each data set, under every recipe that the checkpoint may be trained with. `more`
    /// checkpoints may follow.
    fn check(&mut self, opened: Opened, merged: Option<Rc<MergedModel>>, more: bool) -> Result<Subject, String> {
        let (mut subject, others) = self.prepare_likeliest(opened, |given, files| {
            [given.other_recipes_for(files), given.open_recipes_for(files)].concat()
        })?;
        (subject.tables.merged, subject.merged) = (merged.as_ref().map(|it| it.after(&subject.tables)), merged);
        let has_others = !others.is_empty();
        let more = more || others.len() >= self.sources.len();
        let examine = |subject: &Subject| {
            self.examiner.examine(subject, &|visit| self.kept_rows.visit(subject, more, self.progress, visit))
        };
        let mut examination = examine(&subject);
        for (recipe, rows) in others {
            let data = open_data(rows.as_deref(), &subject.folders, &recipe)?;
            let info = replace(&mut subject.tables.data, data.as_ref().map(Dataset::info));
            let likeliest = (replace(&mut subject.tables.recipe, recipe), replace(&mut subject.data, data), info);
            ckpt_audit_models::plan(&mut subject.tables);
            examination.add(examine(&subject));
            (subject.tables.recipe, subject.data, subject.tables.data) = likeliest;
        }
        if has_others {
            ckpt_audit_models::plan(&mut subject.tables);
        }
        examination.enter(&mut self.report);
        Ok(subject)
    }

    /// The checkpoint with its likeliest recipe and its first data set, and the `others`.
    fn prepare_likeliest(
        &mut self,
        opened: Opened,
        others: fn(&Given, &[&Checkpoint]) -> Vec<Recipe>,
    ) -> Result<(Subject, Vec<Way>), String> {
        let base = self.base_of(&opened)?;
        let base_config = base.iter().flat_map(|base| &base.scanned.files).filter(|file| file.name() == "config.json");
        let sources: Vec<_> = base_config.chain(&opened.files).collect();
        let ways = |Source { path, given }: &Source| {
            let rows = path.clone().or_else(|| crate::captured::rows_of(&opened));
            [given.recipe_for(&sources)].into_iter().chain(others(given, &sources)).map(move |it| (it, rows.clone()))
        };
        let mut others: Vec<Way> = self.sources.iter().flat_map(ways).collect();
        let (recipe, rows) = others.remove(0);
        let folders = model_folders(&opened, base.as_ref().map(|base| &base.folder));
        let data = open_data(rows.as_deref(), &folders, &recipe)?;
        let Opened { label, mut files, strays, .. } = opened;
        files.extend(strays);
        let scanned = Scanned::new(files, &label, &self.scanner, &self.joined, self.progress)?;
        let tables = scanned.tables(base.as_ref().map(|base| &base.scanned));
        let mut tables = Tables { recipe, data: data.as_ref().map(Dataset::info), ..tables };
        ckpt_audit_models::plan(&mut tables);
        let mut subject = Subject { label, scanned, base, merged: None, folders, data, tables };
        subject.tables.history = self.historian.history_of(&subject).unwrap_or_else(|error| {
            self.report.fail(error);
            Default::default()
        });
        self.historian.unread().into_iter().for_each(|reason| self.report.skip(Skipped::unread(reason)));
        Ok((subject, others))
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
            let scanned = Scanned::new(files, &path, &self.scanner, &self.joined, self.progress)?;
            self.last_base = Some(Rc::new(Base { path, folder, scanned }));
        }
        Ok(self.last_base.clone())
    }

    pub fn finish(mut self) -> Report {
        let report = &mut self.report;
        report.sort_findings();
        report.timelines = timelines(&self.request.paths, &report.checkpoints, &self.passed_over, &report.findings);
        self.examiner.policy.unmet(&report.checkpoints).into_iter().for_each(|error| report.fail(error));
        locate::add_failed_requests(&mut report.errors);
        self.report
    }
}

pub(crate) fn read_given(request: &Request) -> Result<Given, String> {
    if let Some(path) = request.configs.iter().find(|path| path.ends_with(policy::DEFAULT_FILE)) {
        return Err(format!("{}: --config takes training settings; give a policy with --policy", path.display()));
    }
    Given::read(&request.configs, &request.settings).map_err(|error| error.to_string())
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
