use ckpt_audit_sdk::text::{count, fold_names};
use ckpt_audit_sdk::{Finding, Observed, Report, Result, Rule, Run};

pub const RULE: Rule = Rule::new(
    "replicas-differ",
    "Copies that must be equal across ranks are not",
    "Tensor-parallel ranks each keep all of a norm or a bias, pipeline stages each keep a tied embedding, and a \
     replicated DTensor is on every rank. When the copies differ, the ranks have been training different models, and a \
     resume or an export keeps only one of them. The usual causes are a gradient that is not all-reduced, ranks that \
     were seeded apart and never synchronised, faulty hardware, and files of two saves in one folder.\n\n\
     This is an error. Weights must be equal in every value, and so must the ranks' step counts. The moments of \
     tensor-parallel ranks may differ by a thousandth of their size, as kernels that add in no fixed order leave them. \
     Buffers and random state may differ.\n\n\
     Resume from a save in which they agree, after finding why they parted.",
)
.symptom();

const JOINED: [&str; 3] = ["deepspeed-zero", "megatron", "pytorch-dtensor"];

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    if !run.files().iter().any(|file| JOINED.contains(&file.format.as_str())) {
        report.inapplicable(&RULE, "no save of several ranks");
    }
    // A damaged file has its own finding, and its numbers mean nothing.
    let is_sound = run.observed(Observed::BadChecksum).next().is_none();
    for file in run.files().iter().filter(|_| is_sound) {
        let seen: Vec<_> = file.observations.iter().filter(|seen| seen.kind == Observed::ReplicasDiffer).collect();
        let (counts, copies): (Vec<_>, Vec<_>) = seen.iter().copied().partition(|seen| seen.tensors.is_empty());
        let mut names: Vec<_> = copies.iter().map(|seen| &seen.subject).collect();
        names.dedup();
        let (message, fix) = match (&counts[..], &copies[..]) {
            ([step, ..], _) => (
                format!("its ranks are of different saves: {}", step.detail),
                "copy the whole save again, into an empty folder",
            ),
            ([], [first, ..]) => {
                let which = if names.len() > 1 { format!("in {}", first.subject) } else { "there".to_owned() };
                let (amount, names) = (count(names.len(), "tensor"), fold_names(names));
                let message = format!("the ranks' copies differ in {amount}, {names}; {which}, {}", first.detail);
                (
                    message,
                    "check that these parameters start equal and that their gradients are all-reduced, and resume from a save in which they agree",
                )
            }
            ([], []) => continue,
        };
        let finding = Finding::error(&RULE, message).fix(fix).file(file);
        let mut finding = seen.iter().fold(finding, |finding, seen| finding.reports(seen));
        finding.tensors.sort_unstable();
        finding.tensors.dedup();
        report.add(finding.evidence("values", copies.iter().map(|seen| seen.amount).sum::<u64>()));
    }
    Ok(())
}
