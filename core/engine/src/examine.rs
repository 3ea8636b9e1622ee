//! Runs the plugins on one checkpoint, and enters what they say in the report as the policy has it.

use std::cell::Cell;
use std::collections::HashSet;
use std::ops::ControlFlow;

use ckpt_audit_recipe::advise;
use ckpt_audit_scan::Feed;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{Handle, Session};
use ckpt_audit_sdk::text::{count, fold_names};
use ckpt_audit_sdk::{Origin, Role, Row, Severity, Tensor, Value};

use crate::policy::{Excuse, Policy};
use crate::subject::Subject;
use crate::supplier::FileSupplier;
use crate::{Allowed, Finding, Json, Plugins, Progress, Report, Skipped};

pub(crate) struct Examiner<'a> {
    pub plugins: &'a Plugins,
    pub policy: Policy,
    /// Gives plugins their chunks on the GPU, if one is in use.
    pub feed: Option<Feed>,
    pub progress: &'a dyn Progress,
}

impl Examiner<'_> {
    pub fn examine(&self, subject: &Subject, report: &mut Report) {
        let Self { plugins, policy, feed, progress } = self;
        let has_read_rows = Cell::new(false);
        let rows = |visit: &mut dyn FnMut(&Row) -> ControlFlow<()>| {
            has_read_rows.set(true);
            subject.rows(*progress, visit)
        };
        let supplier = FileSupplier::new(subject.files(), &rows).with_feed(feed.as_ref());
        let session = Session::new(&subject.tables, &supplier);
        let mut audited = subject.summary();
        let (mut reported, mut errors) = (HashSet::new(), Vec::new());
        for loaded in plugins.iter() {
            let plugin = &loaded.handle;
            let is_on = |rule: &str| !policy.ignored.contains(&full_name(plugin, rule));
            if !plugin.rules.is_empty() && !plugin.rules.iter().any(|rule| is_on(&rule.name)) {
                continue;
            }
            let outcome = loaded.check(&session, &policy.options_for(&plugin.name));
            let is_about_data = has_read_rows.take();
            for finding in outcome.findings.into_iter().filter(|finding| is_on(&finding.rule)) {
                reported.extend(finding.observations.iter().copied());
                let is_damage = is_damage(&finding, plugin, &subject.tables, is_about_data);
                let tensors = finding.tensors.clone();
                enter(Finding { is_damage, ..spell_out(finding, plugin, subject) }, &tensors, subject, policy, report);
            }
            let named = |unchecked: Vec<(String, String)>| {
                let on = unchecked.into_iter().filter(|(rule, _)| is_on(rule));
                on.map(|(rule, reason)| Skipped::new(full_name(plugin, &rule), reason))
            };
            audited.skipped.extend(named(outcome.skipped));
            audited.inapplicable.extend(named(outcome.inapplicable));
            let failure =
                outcome.failure.map(|cause| format!("the plugin {} failed on {}: {cause}", plugin.name, audited.path));
            if let Some(error) = outcome.supply_failure.as_ref().or(failure.as_ref()) {
                audited.unfinished.push(Skipped::new(&plugin.name, error));
            }
            errors.extend(failure.into_iter().chain(outcome.supply_failure));
        }

        for file in &subject.tables.files {
            let unreported =
                file.observations.iter().filter(|seen| seen.kind.is_failure() && !reported.contains(&seen.id));
            errors.extend(unreported.map(|seen| format!("{}: {}", file.path, seen.detail)));
        }
        audited.is_whole = errors.is_empty();
        errors.into_iter().for_each(|error| report.fail(error));
        audited.skipped.iter().cloned().chain(without_values(&subject.tables)).for_each(|skipped| report.skip(skipped));
        report.checkpoints.push(audited);
    }
}

/// An empty rule stands for the whole plugin.
fn full_name(plugin: &Handle, rule: &str) -> String {
    if rule.is_empty() { plugin.name.clone() } else { format!("{}/{rule}", plugin.name) }
}

fn enter(mut finding: Finding, tensors: &[usize], subject: &Subject, policy: &Policy, report: &mut Report) {
    finding.severity = policy.severity_of(&finding);
    match policy.excuse(&finding, tensors, &subject.tables) {
        Excuse::Whole(reason) => return report.allowed.push(Allowed { finding, reason }),
        Excuse::Partial(left) => {
            let names = fold_names(left.iter().map(|tensor| &tensor.name));
            finding.message += &format!("; the policy allows some of these, but not {names}");
        }
        Excuse::None => {}
    }
    report.findings.push(finding);
}

/// Whether a finding is a reason to prefer another save of the run. What a setting cures, or what lies in the data or
/// the base model, would be the same whichever was resumed.
fn is_damage(finding: &ckpt_audit_sdk::Finding, plugin: &Handle, tables: &Tables, is_about_data: bool) -> bool {
    let is_own = file_of(finding, tables).is_none_or(|file| tables.files[file].origin == Origin::Subject);
    let is_beyond_cure = finding.severity == Severity::Error && finding.change.is_empty() && !is_about_data;
    is_own && (is_beyond_cure || plugin.rule(&finding.rule).is_some_and(|rule| rule.symptom))
}

fn file_of(finding: &ckpt_audit_sdk::Finding, tables: &Tables) -> Option<usize> {
    finding.file.or(finding.tensors.first().map(|&first| tables.tensors[first].file))
}

fn without_values(tables: &Tables) -> Option<Skipped> {
    // A damaged rank file takes values from tensors that are listed under another.
    let is_whole = !tables.files.iter().any(|file| file.is_damaged());
    let is_hollow = |t: &&Tensor| is_whole && t.stats.is_none() && t.role != Role::PackedBits;
    let hollow: Vec<_> = tables.tensors.iter().filter(is_hollow).map(|tensor| &tensor.name).collect();
    let amount = count(hollow.len(), "tensor");
    (!hollow.is_empty())
        .then(|| Skipped::unread(format!("{amount} saved on the meta device, with no values: {}", fold_names(hollow))))
}

/// Replaces indices with names, and adds to the fix what to type in the user's trainer.
fn spell_out(mut finding: ckpt_audit_sdk::Finding, plugin: &Handle, subject: &Subject) -> Finding {
    let Tables { files, tensors, recipe, .. } = &subject.tables;
    let file = file_of(&finding, &subject.tables);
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
        rule: full_name(plugin, &finding.rule),
        severity: finding.severity,
        is_symptom: plugin.rule(&finding.rule).is_some_and(|rule| rule.symptom),
        is_damage: false,
        checkpoint: subject.label.display().to_string(),
        message: finding.message,
        fix,
        file: file.map_or_else(|| subject.label.display().to_string(), |file| files[file].path.clone()),
        tensors: finding.tensors.iter().map(|&index| tensors[index].name.clone()).collect(),
        evidence: Json(Value::Map(finding.evidence)),
        change: Json(Value::Map(finding.change)),
    }
}
