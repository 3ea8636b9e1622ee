//! Which save to resume from.

use std::collections::HashMap;

use ckpt_audit_engine::{Finding, Health, Report, Save, Timeline};
use ckpt_audit_sdk::Severity;
use ckpt_audit_sdk::text::{grouped, list};
use comfy_table::{Attribute, Color};

use super::{cell, finish, prose, table};

/// A longer stretch of saves that are alike is shown by its ends.
const LONGEST_STRETCH: usize = 3;

/// Each finding, with the later saves of its run in which the same rule finds the same. Those are left out.
pub fn folded(report: &Report) -> Vec<(&Finding, Vec<&Save>)> {
    let mut places = HashMap::new();
    for (run, timeline) in report.timelines.iter().enumerate() {
        for (at, save) in timeline.saves.iter().enumerate() {
            places.extend(save.checkpoints.iter().map(|checkpoint| (checkpoint, (run, at, save))));
        }
    }
    let mut shown: Vec<(&Finding, Vec<&Save>)> = Vec::new();
    // For each run, rule and severity: where it is shown, and the last save that this stands for.
    let mut alike: HashMap<_, Vec<(usize, usize)>> = HashMap::new();
    for finding in &report.findings {
        if let Some(&(run, at, save)) = places.get(&finding.checkpoint) {
            let firsts = alike.entry((run, &finding.rule, finding.severity.name())).or_default();
            if let Some((first, last)) = firsts.iter_mut().find(|(_, last)| *last < at) {
                shown[*first].1.push(save);
                *last = at;
                continue;
            }
            firsts.push((shown.len(), at));
        }
        shown.push((finding, Vec::new()));
    }
    shown
}

/// The timelines that leave a choice.
pub fn worth_showing(report: &Report) -> impl Iterator<Item = &Timeline> {
    report.timelines.iter().filter(|run| run.saves.len() + run.passed_over > 1)
}

pub fn name(save: &Save) -> &str {
    save.path.rsplit('/').next().unwrap_or_default()
}

pub fn also_in(later: &[&Save]) -> String {
    format!("also in {}", list(later.iter().map(|save| name(save)), 3))
}

pub fn remark(save: &Save) -> String {
    let missing = (!save.missing.is_empty()).then(|| format!("no {}", list(&save.missing, 4)));
    let others = save.parts[1..].iter().map(|part| part.rsplit('/').next().unwrap_or_default());
    let with = (save.parts.len() > 1).then(|| format!("with {}", list(others, 3)));
    list(with.into_iter().chain(save.rules.iter().cloned()).chain(missing), usize::MAX)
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
    for stretch in run.saves.chunk_by(|a, b| (a.state, &a.rules, &a.missing) == (b.state, &b.rules, &b.missing)) {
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
        let sound = run
            .saves
            .iter()
            .rfind(|save| save.state == Health::Suspect || save.state == Health::Incomplete && save.rules.is_empty());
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
    let mut later = run.saves.iter().rev().take_while(|save| save.step > resume.step);
    let lacking = |save: &&Save| save.state == Health::Incomplete && save.rules.is_empty() && !save.missing.is_empty();
    let other = later
        .find(lacking)
        .map(|save| format!(" {} is later and undamaged, but has no {}.", name(save), list(&save.missing, 4)));
    let (onset, other) = (onset.unwrap_or_default(), other.unwrap_or_default());
    format!("{onset}Resume from {}, the last healthy save{proviso}.{other}", resume.path)
}
