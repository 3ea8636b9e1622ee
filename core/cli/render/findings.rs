use ckpt_audit_engine::{Audited, Finding, Report};
use ckpt_audit_sdk::Severity;
use ckpt_audit_sdk::text::{bytes, count};
use comfy_table::{Attribute, Color};

use super::{cell, finish, table};

pub fn report(report: &Report) -> String {
    if report.checkpoints.is_empty() {
        return String::new();
    }
    let sections = [findings(&report.findings), context(report), super::prose([summary(report)])];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

pub fn findings(findings: &[Finding]) -> String {
    let mut table = table();
    for finding in findings {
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
        if !finding.fix.is_empty() {
            table.add_row([cell(""), cell(format!("fix: {}", finding.fix))]);
        }
        let change: Vec<_> = finding.change.0.entries().iter().map(|(key, value)| format!("{key}={value}")).collect();
        if !change.is_empty() {
            table.add_row([cell(""), cell(format!("change: {}", change.join(" ")))]);
        }
    }
    finish(table, 1)
}

/// What was assumed, and what could not be checked.
pub fn context(report: &Report) -> String {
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
    rows.extend(report.skipped.iter().map(|skipped| match skipped.rule.as_str() {
        "read" | "recipe" => ("Not read", skipped.reason.clone()),
        rule => ("Not checked", format!("{rule} ({})", skipped.reason)),
    }));

    let mut table = table();
    for group in rows.chunk_by(|a, b| a.0 == b.0) {
        table.add_rows(
            group.iter().enumerate().map(|(at, (label, text))| [cell(if at == 0 { label } else { "" }), cell(text)]),
        );
    }
    finish(table, 1)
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
    let tensors: usize = report.checkpoints.iter().map(|audited| audited.tensors).sum();
    let size = report.checkpoints.iter().map(|audited| audited.bytes).sum();
    let among = if report.checkpoints.len() > 1 {
        format!(" in {}", count(report.checkpoints.len(), "checkpoint"))
    } else {
        String::new()
    };
    let found = Severity::ALL.iter().rev().filter(|&&severity| report.count(severity) > 0);
    let mut verdict: Vec<_> = found.map(|&severity| count(report.count(severity), severity.name())).collect();
    if !report.errors.is_empty() {
        verdict.push("The check is incomplete".to_owned());
    } else if verdict.is_empty() {
        verdict.push("No findings".to_owned());
    }
    format!(
        "{}{among}, {} read.  {}.",
        count(tensors, "tensor"),
        bytes(size),
        verdict.join(", ").replace(", The", ".  The")
    )
}
