use ckpt_audit_sdk::text::{count, list};
use ckpt_audit_sdk::{File, Finding, Observed, Origin, Report, Result, Rule, Run};

pub const RULE: Rule = Rule::new(
    "missing-shard",
    "A file of a sharded checkpoint is absent",
    "The index names a file that is not in the folder, the shards' names imply one, or the index itself is gone. \
     The model cannot be loaded whole.\n\n\
     This is an error. A shard that is named alone on the command line is checked alone.\n\n\
     Download or copy the whole folder again.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    if !run.is_whole(Origin::Subject) && !run.files().iter().any(File::is_damaged) {
        report.inapplicable(&RULE, "a shard was given without its folder");
    }
    for file in run.files() {
        let missing: Vec<_> = file.observations.iter().filter(|seen| seen.kind == Observed::MissingShard).collect();
        if missing.is_empty() {
            continue;
        }
        let names: Vec<_> = missing.iter().map(|seen| seen.subject.as_str()).collect();
        let lost = match missing.iter().map(|seen| seen.amount).sum::<u64>() {
            0 => String::new(),
            tensors => format!(", and with that {}", count(tensors, "tensor")),
        };
        let finding = Finding::error(&RULE, format!("the checkpoint lacks {}{lost}", list(&names, 4)));
        let finding = finding.fix("download or copy the whole folder again").file(file).evidence("missing", names);
        report.add(missing.iter().fold(finding, |finding, seen| finding.reports(seen)));
    }
    Ok(())
}
