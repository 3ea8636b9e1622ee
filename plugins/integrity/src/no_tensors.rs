use ckpt_audit_sdk::{File, Finding, Origin, Report, Result, Rule, Run};

use crate::incomplete_save::is_weightless;

pub const RULE: Rule = Rule::new(
    "no-tensors",
    "The whole input holds no tensor",
    "The files are valid, and there is nothing in them to load. A filter on names or on requires_grad that matched \
     nothing does this.\n\n\
     This is an error. A file with no tensor beside others that have some, such as scheduler.pt, is healthy, \
     and so is a captured step, which leaves out frozen weights.\n\n\
     Check what the script passes to its save function.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let mut files = run.files().iter().filter(|file| file.origin == Origin::Subject);
    if run.subjects().next().is_some() {
        return Ok(());
    }
    if run.captured_step().is_some() {
        report.inapplicable(&RULE, "a captured step leaves out frozen weights");
    } else if files.clone().any(File::is_damaged) {
        report.inapplicable(&RULE, "the files could not be read");
    } else if files.clone().any(is_weightless) {
        report.inapplicable(&RULE, "the save is incomplete");
    } else if let Some(file) = files.next() {
        let fix = "check what the script saves: its state dict, or a filter on it, was empty";
        report.add(Finding::error(&RULE, "the checkpoint holds no tensor").fix(fix).file(file));
    }
    Ok(())
}
