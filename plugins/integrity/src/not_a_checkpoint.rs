use ckpt_audit_sdk::text::bytes;
use ckpt_audit_sdk::{Finding, Observation, Observed, Report, Result, Rule, Run};

pub const RULE: Rule = Rule::new(
    "not-a-checkpoint",
    "Something else is in place of the weights",
    "The file has the name of a checkpoint, a config or a tokenizer, and other content. Cloning a model without \
     Git LFS leaves small pointers, and downloading a page's address, or a gated model without a token, saves the \
     web page.\n\n\
     This is an error.\n\n\
     Run `git lfs pull`, or download the file from its direct link.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    for (file, seen) in run.observed(Observed::NotACheckpoint) {
        let fix = match seen.subject.as_str() {
            Observation::LFS_POINTER => "install Git LFS and run `git lfs pull` in the repository",
            Observation::HTML_PAGE => "download it again from the direct link, logged in if the model is gated",
            _ => "download or copy it again, and check what wrote it",
        };
        let message = format!("these {} are not what their name says: the file is {}", bytes(file.size), seen.subject);
        report.add(Finding::error(&RULE, message).fix(fix).file(file).reports(seen));
    }
    Ok(())
}
