use ckpt_audit_sdk::{Finding, Observed, Report, Result, Rule, Run};

pub const RULE: Rule = Rule::new(
    "malformed",
    "A file contradicts itself or its format",
    "A header, a zip directory, a pickle or an index is invalid, or describes data that is not there. Loading the \
     file will fail, or will give other values than were saved. Two processes that wrote to one path can cause it, \
     as can a transfer in text mode or a failing disk.\n\n\
     This is an error.\n\n\
     Copy or download it again, or use the previous checkpoint. Under several ranks, let only one save each file.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    for (file, seen) in run.observed(Observed::Malformed) {
        let fix = match file.format.as_str() {
            "json" => "correct it, or take it from the original download",
            _ => "download or copy it again, or use the previous checkpoint",
        };
        report.add(
            Finding::error(&RULE, format!("the file is damaged: {}", seen.detail)).fix(fix).file(file).reports(seen),
        );
    }
    Ok(())
}
