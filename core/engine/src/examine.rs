//! Runs the plugins on one checkpoint, and enters what they say in the report as the policy has it.

use std::cell::{Cell, OnceCell};
use std::collections::HashSet;
use std::ops::ControlFlow;

use ckpt_audit_recipe::advise;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{Description, Outcome};
use ckpt_audit_sdk::text::{count, fold_names};
use ckpt_audit_sdk::{Cutting, Origin, Role, Row, Severity, Tensor, Value};

use crate::policy::{Excuse, Policy};
use crate::seen::RowCount;
use crate::subject::Subject;
use crate::supplier::{FileSupplier, Rows};
use crate::{Allowed, Audited, Finding, Json, Plugins, Report, Skipped};

pub(crate) struct Examiner<'a> {
    pub plugins: &'a Plugins,
    pub policy: Policy,
    /// The one that plugins may ask for their chunks on.
    pub gpu: Option<usize>,
}

/// What the plugins said of one checkpoint.
pub(crate) struct Examination {
    audited: Audited,
    findings: Vec<Finding>,
    allowed: Vec<Allowed>,
    errors: Vec<String>,
    unread: Option<Skipped>,
}

impl Examiner<'_> {
    pub fn examine(&self, subject: &Subject, rows: Rows) -> Examination {
        let Self { plugins, policy, gpu } = self;
        let (mut findings, mut allowed) = (Vec::new(), Vec::new());
        let (has_read_rows, seen) = (Cell::new(false), OnceCell::new());
        let rows = |visit: &mut dyn FnMut(&Row) -> ControlFlow<()>| {
            has_read_rows.set(true);
            let Some(data) = subject.tables.data.as_ref().filter(|_| seen.get().is_none()) else { return rows(visit) };
            let (mut count, mut is_whole) = (RowCount::new(Cutting::of(&subject.tables.recipe)), true);
            rows(&mut |row| {
                count.add(row);
                let next = visit(row);
                is_whole = next.is_continue();
                next
            })?;
            if is_whole {
                seen.get_or_init(|| count.finish(&data.path));
            }
            Ok(())
        };
        let supplier = FileSupplier::new(subject.files(), &rows);
        let mut audited = subject.summary();
        let (mut reported, mut errors) = (HashSet::new(), plugins.failures.clone());
        for loaded in plugins.iter() {
            let plugin = loaded.about();
            let is_on = |rule: &str| !policy.ignored.contains(&full_name(plugin, rule));
            if !plugin.rules.is_empty() && !plugin.rules.iter().any(|rule| is_on(&rule.name)) {
                continue;
            }
            let options = policy.options_for(&plugin.name);
            let check = |options| loaded.check(&subject.tables, &supplier, options, *gpu);
            let checked = check(&options).and_then(|outcome| match policy.only_tightens && !options.is_empty() {
                true => Ok(stricter(check(&[])?, outcome)),
                false => Ok(outcome),
            });
            let lost = checked.as_ref().err().map(|how| loaded.blame(&format!("on {}", audited.path), how));
            let outcome = checked.unwrap_or_default();
            let is_about_data = has_read_rows.take();
            for finding in outcome.findings.into_iter().filter(|finding| is_on(&finding.rule)) {
                reported.extend(finding.observations.iter().copied());
                let is_damage = is_damage(&finding, plugin, &subject.tables, is_about_data);
                let tensors = finding.tensors.clone();
                match judge(Finding { is_damage, ..spell_out(finding, plugin, subject) }, &tensors, subject, policy) {
                    (finding, Some(reason)) => allowed.push(Allowed { finding, reason }),
                    (finding, None) => findings.push(finding),
                }
            }
            let named = |unchecked: Vec<(String, String)>| {
                let on = unchecked.into_iter().filter(|(rule, _)| is_on(rule));
                on.map(|(rule, reason)| Skipped::new(full_name(plugin, &rule), reason))
            };
            audited.skipped.extend(named(outcome.skipped));
            audited.inapplicable.extend(named(outcome.inapplicable));
            let failure = outcome
                .failure
                .map(|cause| format!("the plugin {} failed on {}: {cause}", plugin.name, audited.path))
                .or(lost);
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
        audited.data.extend(seen.get().cloned());
        Examination { audited, findings, allowed, errors, unread: without_values(&subject.tables) }
    }
}

impl Examination {
    /// Adds what they said under another recipe. The recipe that is shown is the first with the worst finding.
    pub fn add(&mut self, other: Self) {
        let worst = |findings: &[Finding]| findings.iter().filter(|it| it.is_alarm()).map(|it| it.severity).max();
        if worst(&other.findings) > worst(&self.findings) {
            self.audited.recipe = other.audited.recipe;
        }
        add_new(&mut self.findings, other.findings, is_same);
        add_new(&mut self.allowed, other.allowed, |a, b| is_same(&a.finding, &b.finding));
        add_new(&mut self.audited.data, other.audited.data, |a, b| a.path == b.path);
        add_new(&mut self.errors, other.errors, String::eq);
        add_new(&mut self.audited.skipped, other.audited.skipped, Skipped::eq);
        add_new(&mut self.audited.unfinished, other.audited.unfinished, Skipped::eq);
        // A rule had nothing to look at only if it had nothing under any recipe.
        let (ours, theirs) = (std::mem::take(&mut self.audited.inapplicable), other.audited.inapplicable);
        let is_in = |skipped: &Skipped, all: &[Skipped]| all.iter().any(|it| it.covers(&skipped.rule));
        let in_both = ours.iter().chain(&theirs).filter(|it| is_in(it, &ours) && is_in(it, &theirs));
        add_new(&mut self.audited.inapplicable, in_both.cloned().collect(), |a, b| a.rule == b.rule);
    }

    pub fn enter(self, report: &mut Report) {
        let Self { mut audited, findings, allowed, errors, unread } = self;
        report.findings.extend(findings);
        report.allowed.extend(allowed);
        audited.is_whole = errors.is_empty();
        errors.into_iter().for_each(|error| report.fail(error));
        audited.skipped.iter().cloned().chain(unread).for_each(|skipped| report.skip(skipped));
        report.checkpoints.push(audited);
    }
}

fn add_new<T>(known: &mut Vec<T>, found: Vec<T>, is_same: impl Fn(&T, &T) -> bool) {
    let new: Vec<_> = found.into_iter().filter(|it| !known.iter().any(|known| is_same(known, it))).collect();
    known.extend(new);
}

fn is_same(a: &Finding, b: &Finding) -> bool {
    (&a.rule, a.severity, &a.file, &a.message, &a.tensors) == (&b.rule, b.severity, &b.file, &b.message, &b.tensors)
}

/// What a plugin said with its default options, but for the rules that found more with others.
fn stricter(mut by_default: Outcome, with_options: Outcome) -> Outcome {
    let weight = |outcome: &Outcome, rule: &str| {
        let own = || outcome.findings.iter().filter(|finding| finding.rule == rule);
        (own().map(|finding| finding.severity).max(), own().map(|finding| finding.tensors.len().max(1)).sum::<usize>())
    };
    let rules = with_options.findings.iter().map(|finding| finding.rule.clone());
    let tighter: HashSet<_> = rules.filter(|rule| weight(&with_options, rule) > weight(&by_default, rule)).collect();
    by_default.findings.retain(|finding| !tighter.contains(&finding.rule));
    by_default.findings.extend(with_options.findings.into_iter().filter(|finding| tighter.contains(&finding.rule)));
    by_default.failure = by_default.failure.or(with_options.failure);
    by_default
}

/// An empty rule stands for the whole plugin.
fn full_name(plugin: &Description, rule: &str) -> String {
    if rule.is_empty() { plugin.name.clone() } else { format!("{}/{rule}", plugin.name) }
}

/// The finding as the policy has it, and the reason if it is allowed.
fn judge(mut finding: Finding, tensors: &[usize], subject: &Subject, policy: &Policy) -> (Finding, Option<String>) {
    finding.severity = policy.severity_of(&finding);
    match policy.excuse(&finding, tensors, &subject.tables) {
        Excuse::Whole(reason) => return (finding, Some(reason)),
        Excuse::Partial(left) => {
            let names = fold_names(left.iter().map(|tensor| &tensor.name));
            finding.message += &format!("; the policy allows some of these, but not {names}");
        }
        Excuse::None => {}
    }
    (finding, None)
}

/// Whether a finding is a reason to prefer another save of the run. What a setting cures, or what lies in the data or
/// the base model, would be the same whichever was resumed.
fn is_damage(finding: &ckpt_audit_sdk::Finding, plugin: &Description, tables: &Tables, is_about_data: bool) -> bool {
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
fn spell_out(mut finding: ckpt_audit_sdk::Finding, plugin: &Description, subject: &Subject) -> Finding {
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
