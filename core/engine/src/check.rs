//! Runs every plugin on every checkpoint of a request.

use std::cmp::Reverse;
use std::rc::Rc;

use ckpt_audit_compute::cuda::Gpu;
use ckpt_audit_data::Dataset;
use ckpt_audit_recipe::Given;
use ckpt_audit_scan::{Feed, Scanner};
use ckpt_audit_sdk::Severity;
use ckpt_audit_sdk::abi::Tables;

use crate::discover::discover;
use crate::examine::Examiner;
use crate::figures::Gallery;
use crate::load::{Opened, Scanned, model_folders, open};
use crate::policy::{self, Policy};
use crate::subject::{Base, Subject};
use crate::timeline::timelines;
use crate::{Catalogue, Plugins, Progress, Report, Request, Skipped, base};

/// An error means that nothing could be checked. What goes wrong with one file is in the report.
pub fn check(request: &Request, plugins: &Plugins, progress: &dyn Progress) -> Result<Report, String> {
    let mut auditor = Auditor::new(request, plugins, progress)?;
    let mut gallery = Gallery::new(request);
    for mut input in discover(&request.paths) {
        for opened in open(&mut input) {
            let subject = auditor.prepare(opened)?;
            auditor.run_plugins(&subject);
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
        let policy = Policy::load(&request.gate, &Catalogue::of(plugins))?;
        let scanner = request.device.scanner()?;
        let examiner = Examiner { plugins, policy, feed: scanner.gpu().map(Feed::new).transpose()?, progress };
        let policy = &examiner.policy;
        let mut report = Report { device: scanner.device(), ..Report::default() };
        report.fail_on = policy.fail_on.unwrap_or(Severity::Error);
        report.policy = policy.path.as_ref().map(|path| path.display().to_string());
        report.ignored = policy.ignored.iter().cloned().collect();
        given.unread().iter().for_each(|reason| report.skip(Skipped::new("recipe", reason)));
        Ok(Self { request, progress, scanner, given, examiner, last_base: None, report })
    }

    /// The one that `--device` named.
    pub fn gpu(&self) -> Option<&Gpu> {
        self.scanner.gpu()
    }

    pub fn prepare(&mut self, opened: Opened) -> Result<Subject, String> {
        let base = self.base_of(&opened)?;
        let base_config = base.iter().flat_map(|base| &base.scanned.files).filter(|file| file.name() == "config.json");
        let recipe = self.given.recipe_for(&base_config.chain(&opened.files).collect::<Vec<_>>());
        let folders = model_folders(&opened, base.as_ref().map(|base| &base.folder));
        let rows = self.request.data.clone().or_else(|| crate::captured::rows_of(&opened));
        let data = rows.map(|path| Dataset::open(&path, &folders, &recipe));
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
        self.examiner.examine(subject, &mut self.report);
    }

    pub fn finish(mut self) -> Report {
        let report = &mut self.report;
        report.findings.sort_by_key(|finding| (Reverse(finding.severity), finding.is_symptom));
        report.timelines = timelines(&self.request.paths, &report.checkpoints, &report.findings);
        self.examiner.policy.unmet(&report.checkpoints).into_iter().for_each(|error| report.fail(error));
        self.report
    }
}
