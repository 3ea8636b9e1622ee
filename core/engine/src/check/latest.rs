//! `--latest`: checks each run's saves newest first, and stops at the first that is healthy.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ckpt_audit_sdk::text::count;

use super::Auditor;
use crate::discover::Input;
use crate::figures::Gallery;
use crate::load::Opened;
use crate::parts::Joined;
use crate::subject::Subject;
use crate::timeline::{Health, Save, timelines};
use crate::{Request, Skipped};

/// Takes the saves out of `inputs`. What is no save is left there, to be checked as ever.
pub fn check(auditor: &mut Auditor, inputs: &mut [(Input, Vec<Opened>)], gallery: &mut Gallery) -> Result<(), String> {
    let all = || inputs.iter().flat_map(|(_, all)| all);
    all().for_each(|opened| auditor.historian.expect(opened));
    let mut summaries = Vec::new();
    for opened in all() {
        let subject = Subject::unscanned(opened.clone());
        auditor.historian.foresee(&subject)?;
        summaries.push(subject.summary());
    }
    let given = &auditor.request.paths;
    let runs = timelines(given, &summaries, &[], &[]);
    let label = |opened: &Opened| opened.label.display().to_string();
    let is_saved = |path: &String| runs.iter().flat_map(|run| &run.saves).any(|save| save.checkpoints.contains(path));
    let taken = inputs.iter_mut().flat_map(|(_, all)| all.extract_if(.., |opened| is_saved(&label(opened))));
    let mut waiting: HashMap<_, _> = taken.map(|opened| (label(&opened), opened)).collect();
    summaries.retain(|audited| is_saved(&audited.path));
    auditor.passed_over = summaries;

    for run in &runs {
        let mut earlier = &run.saves[..];
        while let Some((save, rest)) = earlier.split_last() {
            earlier = rest;
            check_save(
                auditor,
                save,
                Vec::from_iter(save.checkpoints.iter().filter_map(|it| waiting.remove(it))),
                gallery,
            )?;
            let now = timelines(given, &auditor.report.checkpoints, &auditor.passed_over, &auditor.report.findings);
            if now.iter().flat_map(|run| &run.saves).any(|it| it.path == save.path && it.state == Health::Healthy) {
                break;
            }
        }
        if !earlier.is_empty() {
            let (folder, saves) = (&run.path, count(earlier.len(), "earlier save"));
            auditor.report.skip(Skipped::unread(format!("{folder}: {saves}, since --latest found a healthy one")));
        }
        // What is wrong in a save that was passed over does not matter.
        let is_passed_over = |said: &String| {
            let path = Path::new(said.split(": ").next().unwrap_or_default());
            earlier.iter().flat_map(|save| &save.parts).any(|part| path.starts_with(part))
        };
        for (input, _) in inputs.iter_mut() {
            [&mut input.errors, &mut input.passed_over]
                .into_iter()
                .for_each(|all| all.retain(|it| !is_passed_over(it)));
        }
    }
    Ok(())
}

fn check_save(
    auditor: &mut Auditor,
    save: &Save,
    checkpoints: Vec<Opened>,
    gallery: &mut Gallery,
) -> Result<(), String> {
    let alone = Request { paths: save.parts.iter().map(PathBuf::from).collect(), ..auditor.request.clone() };
    auditor.joined = Joined::of_paths(&alone, auditor.progress)?;
    auditor.passed_over.retain(|audited| !save.checkpoints.contains(&audited.path));
    for opened in checkpoints {
        let subject = auditor.check(opened, None, true)?;
        gallery.offer(subject, &auditor.report);
    }
    Ok(())
}
