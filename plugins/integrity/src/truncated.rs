use ckpt_audit_sdk::text::{bytes, count};
use ckpt_audit_sdk::{Finding, Observed, Report, Result, Rule, Run};

pub const RULE: Rule = Rule::new(
    "truncated",
    "A file is empty or cut short",
    "A save or a download stopped partway: the disk was full, or the job was killed. The finding gives a lower \
     bound on what is missing, where the file's own header shows it. Configs and tokenizers are checked too.\n\n\
     This is an error. In a folder, a file that is seen to be still growing or open is left unread instead.\n\n\
     Copy or download it again, or use the previous checkpoint. To keep it from happening, save under a temporary \
     name and rename the file afterwards.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    for (file, seen) in run.observed(Observed::Truncated) {
        let message = match (file.size, seen.amount) {
            (0, _) => "the file is empty".to_owned(),
            (size, 0) => format!("the file is cut short after {}: {}", bytes(size), seen.detail),
            (size, missing) => format!(
                "the file is cut short by at least {}, after {}: {}",
                count(missing, "byte"),
                bytes(size),
                seen.detail
            ),
        };
        let fix = "download or copy it again, or use the previous checkpoint; check that the disk is not full";
        let missing = Some(seen.amount).filter(|&missing| missing > 0);
        report.add(
            Finding::error(&RULE, message)
                .fix(fix)
                .file(file)
                .reports(seen)
                .evidence("size", file.size)
                .evidence("missing_bytes", missing),
        );
    }
    Ok(())
}
