use ckpt_audit_engine::{Allowed, Audited, Finding, Report, Watched};
use ckpt_audit_sdk::Severity;
use ckpt_audit_sdk::text::{bytes, count, fold_names, list};
use comfy_table::{Attribute, Color};

use super::{cell, finish, table, timeline};

pub fn report(report: &Report) -> String {
    if report.checkpoints.is_empty() {
        return String::new();
    }
    let mut sections = vec![findings(report), context(report)];
    sections.extend(timeline::worth_showing(report).map(|run| timeline::timeline(run, report)));
    sections.push(super::prose([summary(report)]));
    sections.retain(|section| !section.is_empty());
    sections.join("\n")
}

pub fn findings(report: &Report) -> String {
    let mut table = table();
    for (finding, later) in timeline::folded(report) {
        let colour = match finding.severity {
            Severity::Error => Color::Red,
            Severity::Warning => Color::Yellow,
            _ => Color::Cyan,
        };
        if !table.is_empty() {
            table.add_row(["", ""]);
        }
        let title = cell(format!("{}  {}", finding.rule, finding.file)).add_attribute(Attribute::Bold);
        table.add_row([cell(finding.severity.name()).fg(colour).add_attribute(Attribute::Bold), title]);
        table.add_row([cell(""), cell(&finding.message)]);
        let also = (!later.is_empty()).then(|| timeline::also_in(&later));
        table.add_rows(also.into_iter().chain(remedies(finding)).map(|line| [cell(""), cell(line)]));
    }
    finish(table, 1)
}

/// A finding's `fix:` and `change:` lines.
pub fn remedies(finding: &Finding) -> Vec<String> {
    let change: Vec<_> = finding.change.0.entries().iter().map(|(key, value)| format!("{key}={value}")).collect();
    let lines = [("fix", finding.fix.clone()), ("change", change.join(" "))];
    lines.into_iter().filter(|(_, text)| !text.is_empty()).map(|(label, text)| format!("{label}: {text}")).collect()
}

pub fn context(report: &Report) -> String {
    let mut table = table();
    for group in context_rows(report).chunk_by(|a, b| a.0 == b.0) {
        table.add_rows(
            group.iter().enumerate().map(|(at, (label, text))| [cell(if at == 0 { label } else { "" }), cell(text)]),
        );
    }
    finish(table, 1)
}

/// What was assumed, and what could not be checked, as labelled lines.
pub fn context_rows(report: &Report) -> Vec<(&'static str, String)> {
    let mut rows: Vec<(&str, String)> = Vec::new();
    let mut last: Option<&Audited> = None;
    for audited in &report.checkpoints {
        if let Some(base) = audited.base.as_ref().filter(|_| last.is_none_or(|last| last.base != audited.base)) {
            rows.push(("Base", base.clone()));
        }
        if !audited.recipe.is_empty() && last.is_none_or(|last| last.recipe != audited.recipe) {
            if report.checkpoints.len() > 1 {
                rows.push(("Recipe", format!("from {} on:", audited.path)));
            }
            rows.extend(recipe(audited).into_iter().map(|line| ("Recipe", line)));
        }
        last = Some(audited);
    }
    if let Some(path) = &report.policy {
        let off = (!report.ignored.is_empty()).then(|| format!(", which turns off {}", list(&report.ignored, 4)));
        rows.push(("Policy", format!("{path}{}", off.unwrap_or_default())));
    }
    for Allowed { finding, reason } in &report.allowed {
        let tensors = if finding.tensors.is_empty() { finding.file.clone() } else { fold_names(&finding.tensors) };
        let row = ("Allowed", format!("{} in {tensors} ({reason})", finding.rule));
        rows.extend((!rows.contains(&row)).then_some(row));
    }
    rows.extend(report.run.iter().map(|run| ("Watched", watched(run))));
    let (unread, unchecked): (Vec<_>, Vec<_>) = report.skipped.iter().partition(|skipped| skipped.is_input());
    rows.extend(unread.iter().map(|skipped| ("Not read", skipped.reason.clone())));
    rows.extend(unchecked.iter().map(|skipped| ("Not checked", format!("{} ({})", skipped.rule, skipped.reason))));
    rows
}

fn watched(run: &Watched) -> String {
    let counted = |number: u64, noun: &str, what: &str| (number > 0).then(|| format!("{} {what}", count(number, noun)));
    let ending = match run.exit_code {
        _ if run.was_ended => "audit ended the command".to_owned(),
        Some(code) => format!("the command exited with code {code}"),
        None => "a signal ended the command".to_owned(),
    };
    let parts = [
        Some(count(run.updates, "update")),
        counted(run.faults, "step", "broke"),
        counted(run.harmless, "step", "had a loss that was not finite and did no harm"),
        Some(ending),
        run.kept.as_ref().map(|path| format!("the step is in {path}")),
        run.could_keep.then(|| "--keep DIR would keep the step".to_owned()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

/// One line for each source: `train.sh: dtype=float16 (line 4), lr=3e-5 (line 6)`.
fn recipe(audited: &Audited) -> Vec<String> {
    let mut lines: Vec<(String, Vec<String>)> = Vec::new();
    for source in ["command-line", "config", "checkpoint", "framework", "default"] {
        for entry in audited
            .recipe
            .iter()
            .filter(|entry| entry.source == source && (entry.key != "framework" || source != "framework"))
        {
            let in_file = entry.place.rsplit_once(':').filter(|(_, line)| line.parse::<u32>().is_ok());
            let (place, line) =
                in_file.map_or((entry.place.as_str(), String::new()), |(file, line)| (file, format!(" (line {line})")));
            let label = match source {
                "command-line" => "--set".to_owned(),
                "framework" => format!("{place} defaults"),
                "default" => "assumed".to_owned(),
                _ => place.to_owned(),
            };
            let setting = format!("{}={}{line}", entry.key, entry.value.0);
            match lines.iter_mut().find(|(known, _)| *known == label) {
                Some((_, settings)) => settings.push(setting),
                None => lines.push((label, vec![setting])),
            }
        }
    }
    lines.into_iter().map(|(label, settings)| format!("{label}: {}", settings.join(", "))).collect()
}

fn summary(report: &Report) -> String {
    let gap = if report.errors.is_empty() || tally(report).is_empty() { "" } else { ".  " };
    let ending = match tally(report).is_empty() {
        _ if !report.errors.is_empty() => "The check is incomplete",
        true if report.skipped.iter().any(|skipped| skipped.rule == "read") => "No findings in what was read",
        true => "No findings",
        false => "",
    };
    format!("{}.  {}{gap}{ending}.", extent(report), tally(report))
}

/// `272 tensors, 269 MB read`.
pub fn extent(report: &Report) -> String {
    let tensors: usize = report.checkpoints.iter().map(|audited| audited.tensors).sum();
    let size = report.checkpoints.iter().map(|audited| audited.bytes).sum();
    let among =
        (report.checkpoints.len() > 1).then(|| format!(" in {}", count(report.checkpoints.len(), "checkpoint")));
    format!("{}{}, {} read", count(tensors, "tensor"), among.unwrap_or_default(), bytes(size))
}

/// `1 error, 2 notes, 1 allowed`; empty when nothing was found.
pub fn tally(report: &Report) -> String {
    let found = Severity::ALL.iter().rev().filter(|&&severity| report.count(severity) > 0);
    let allowed = (!report.allowed.is_empty()).then(|| format!("{} allowed", report.allowed.len()));
    list(found.map(|&severity| count(report.count(severity), severity.name())).chain(allowed), usize::MAX)
}
