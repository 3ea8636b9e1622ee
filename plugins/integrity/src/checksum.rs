use ckpt_audit_sdk::text::fold_names;
use ckpt_audit_sdk::{Finding, Observed, Report, Result, Rule, Run};

pub const RULE: Rule = Rule::new(
    "checksum",
    "A zip entry's CRC fails",
    "The bytes changed after PyTorch wrote them. torch.load does not verify the CRC, so it loads the wrong values \
     without a word, and one flipped exponent bit turns 0.13 into 4.5e37.\n\n\
     A CRC that fails is an error. Files that were saved with CRCs turned off, and formats that have none, such as \
     safetensors, cannot be checked.\n\n\
     Copy or download it again. If it recurs, test the disk and the memory.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    if !run.subjects().any(|tensor| run.files()[tensor.file].has_checksums) {
        report.inapplicable(&RULE, "no tensor was saved with a checksum");
    }
    for file in run.files() {
        let failed: Vec<_> = file.observations.iter().filter(|seen| seen.kind == Observed::BadChecksum).collect();
        let Some(first) = failed.first() else { continue };
        let names = failed.iter().flat_map(|seen| match &seen.tensors[..] {
            [] => vec![format!("the zip entry {}", seen.subject)],
            tensors => tensors.iter().map(|&index| run.describe(&run.tensors()[index])).collect(),
        });
        let message =
            format!("the bytes of {} changed after they were saved, and torch.load will not notice", fold_names(names));
        let finding =
            Finding::error(&RULE, message).fix("download or copy the file again, or use the previous checkpoint");
        let finding =
            finding.file(file).evidence("failed_entries", failed.len()).evidence("first", first.detail.as_str());
        report.add(failed.iter().fold(finding, |finding, seen| finding.reports(seen)));
    }
    Ok(())
}
