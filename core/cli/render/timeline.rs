//! Which save to resume from.

use ckpt_audit_engine::{Finding, Health, Report, Save, Timeline};
use ckpt_audit_sdk::Severity;
use ckpt_audit_sdk::text::{grouped, list};
use comfy_table::{Attribute, Color};

use super::{cell, finish, prose, table};

/// A longer stretch of saves that are alike is shown by its ends.
const LONGEST_STRETCH: usize = 3;

/// Each finding, with the later saves of its run in which the same rule finds the same. Those are left out.
pub fn folded(report: &Report) -> Vec<(&Finding, Vec<&Save>)> {
    let mut shown: Vec<(&Finding, Vec<&Save>)> = Vec::new();
    for finding in &report.findings {
        let place =
            report.timelines.iter().find_map(|run| Some((run, run.saves.iter().position(|it| it.holds(finding))?)));
        let Some((run, at)) = place else {
            shown.push((finding, Vec::new()));
            continue;
        };
        let save = &run.saves[at];
        let is_earlier = |(first, later): &&mut (&Finding, Vec<&Save>)| {
            (&first.rule, first.severity) == (&finding.rule, finding.severity)
                && run.saves[..at].iter().any(|it| it.holds(first))
                && later.iter().all(|it| it.path != save.path)
        };
        match shown.iter_mut().find(is_earlier) {
            Some((_, later)) => later.push(save),
            None => shown.push((finding, Vec::new())),
        }
    }
    shown
}

/// The timelines that leave a choice.
pub fn worth_showing(report: &Report) -> impl Iterator<Item = &Timeline> {
    report.timelines.iter().filter(|run| run.saves.len() > 1)
}

pub fn name(save: &Save) -> &str {
    save.path.rsplit('/').next().unwrap_or_default()
}

pub fn also_in(later: &[&Save]) -> String {
    format!("also in {}", list(later.iter().map(|save| name(save)), 3))
}

pub fn remark(save: &Save) -> String {
    let missing = (!save.missing.is_empty()).then(|| format!("no {}", list(&save.missing, 4)));
    list(save.rules.iter().cloned().chain(missing), usize::MAX)
}

pub fn timeline(run: &Timeline, report: &Report) -> String {
    let mut table = table();
    table.add_row(["step", "save", "state", ""].map(|title| cell(title).add_attribute(Attribute::Bold)));
    let row = |save: &Save| {
        let colour = match save.state {
            Health::Healthy => Color::Green,
            Health::Damaged => Color::Red,
            _ => Color::Yellow,
        };
        [cell(grouped(save.step)), cell(name(save)), cell(save.state.name()).fg(colour), cell(remark(save))]
    };
    for stretch in run.saves.chunk_by(|a, b| a.state == b.state && remark(a) == remark(b)) {
        match stretch {
            [first, between @ .., last] if stretch.len() > LONGEST_STRETCH => {
                table.add_rows([row(first), ["", &format!("{} more", between.len()), "", ""].map(cell), row(last)])
            }
            _ => table.add_rows(stretch.iter().map(row)),
        };
    }
    finish(table, 3) + &prose([advice(run, report)])
}

pub fn advice(run: &Timeline, report: &Report) -> String {
    let find = |path: &Option<String>| run.saves.iter().find(|save| Some(&save.path) == path.as_ref());
    let Some(resume) = find(&run.resume_from) else {
        let sound = run.saves.iter().rfind(|save| matches!(save.state, Health::Incomplete | Health::Suspect));
        let way_on = sound.map_or("Start again from the initial weights, once the cause is fixed".to_owned(), |save| {
            format!("{} is the last with no error of its own", save.path)
        });
        let is_known = run.saves.iter().all(|save| save.state != Health::Unread);
        return match is_known {
            true => format!("No save is healthy. {way_on}."),
            false => "No save is known to be healthy, as the check is incomplete.".to_owned(),
        };
    };
    let onset = find(&run.first_damaged).map(|save| format!("Damage first appears at step {}. ", grouped(save.step)));
    let standing = report.findings.iter().filter(|it| it.severity == Severity::Error && resume.holds(it));
    let proviso = match list(standing.map(|finding| &finding.rule), 3) {
        rules if rules.is_empty() => rules,
        rules => format!(", after fixing {rules}"),
    };
    format!("{}Resume from {}, the last healthy save{proviso}.", onset.unwrap_or_default(), resume.path)
}
