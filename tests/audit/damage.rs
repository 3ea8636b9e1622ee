//! Damaged input never panics and never passes.

use std::fs::File;
use std::sync::Once;

use ckpt_audit_engine::{PluginSources, Plugins, Progress, Report, Request, check};
use ckpt_audit_recipe::Given;
use ckpt_audit_scan::Scanner;
use ckpt_audit_sdk::Severity;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::harness::{Scratch, sample};
use crate::support::{dict, weight};

const SAMPLES: &[&str] = &[
    "healthy.pth",
    "formats/dtypes.safetensors",
    "formats/dtypes.pth",
    "formats/protocol-2.pth",
    "formats/protocol-5.pth",
    "formats/legacy.pth",
    "formats/plain.pkl",
    "formats/module.pt",
    "half-lora/after-one-step.pth",
    "tiny-llama/model.safetensors",
];

const CONFIG_PIECES: &[&str] = &[
    "lr", "--lr", "fp16", "a", "1e-4", "2", "é", " ", " ", "\n", "\n", "\\", "=", "+=", ": ", ",", ".", "\"", "'", "`",
    "$", "${", "{", "}", "(", ")", "[", "]", "<<", ">", "&", "*", "|", "#", "-", "read ", "if ", "self", "dict(",
];

pub fn seeded(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |cases| cases.parse().unwrap());
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

/// Calls a function once the scan is under way.
struct Midway<F>(Once, F);

impl<F: Fn() + Sync> Progress for Midway<F> {
    fn start(&self, _: &str, _: u64) {}

    fn advance(&self, _: u64) {
        self.0.call_once(&self.1);
    }
}

fn check_file(scratch: &Scratch, name: &str, midway: impl Fn() + Sync) -> Report {
    let request = Request { paths: vec![scratch.path(name)], ..Request::default() };
    let report =
        check(&request, &Plugins::load(&PluginSources::default()).unwrap(), &Midway(Once::new(), midway)).unwrap();
    assert!(report.errors.iter().all(|error| !error.contains("plugin")), "{:?}", report.errors);
    report
}

fn notices_damage(report: &Report) -> bool {
    !report.errors.is_empty()
        || report.findings.iter().any(|f| f.severity == Severity::Error && f.rule.starts_with("integrity/"))
}

/// Each tensor's name, layout and statistics.
fn contents(path: &std::path::Path) -> String {
    let mut files = [ckpt_audit_formats::open(path)];
    let stats = ckpt_audit_scan::scan(&mut files, &Scanner::default(), &|_| {}).unwrap();
    format!("{:?} {:?} {stats:?}", files[0].metadata, files[0].tensors)
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn a_cut_file_is_called_truncated(name in select(SAMPLES), length: Index) {
        let (scratch, bytes) = (Scratch::new(), std::fs::read(sample(name)).unwrap());
        let kept = length.index(bytes.len());
        let report = check_file(scratch.write("cut.pth", &bytes[..kept]), "cut.pth", || {});
        let finding = report.findings.iter().find(|finding| finding.rule == "integrity/truncated");
        prop_assert!(finding.is_some(), "{report:?}");
        prop_assert!(finding.unwrap().evidence.0.get("missing_bytes").as_u64().unwrap_or(0) <= (bytes.len() - kept) as u64);
    }

    #[test]
    fn a_garbled_config_is_read_or_refused_by_name(
        name in select(&["a.sh", "a.py", "a.yaml", "a.toml", "a.json"][..]),
        pieces in prop::collection::vec(select(CONFIG_PIECES), 0..24),
    ) {
        let scratch = Scratch::new();
        match Given::read(&[scratch.write(name, pieces.concat()).path(name)], &[]) {
            Ok(given) => prop_assert!(given.recipe_for(&[]).training),
            Err(error) => prop_assert!(error.to_string().contains(name)),
        }
    }

    /// A zip has checksums, so a change is either noticed or changes nothing. Other formats cannot show a changed value.
    #[test]
    fn a_mutated_file_never_panics_and_a_zip_never_passes_changed(
        name in select(SAMPLES),
        edits in prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), select(&b"\0\x01\x7f\xff9(tR"[..])]), 1..6),
    ) {
        let (scratch, mut bytes) = (Scratch::new(), std::fs::read(sample(name)).unwrap());
        let is_zip = bytes.starts_with(b"PK");
        edits.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
        let report = check_file(scratch.write("a.pth", bytes), "a.pth", || {});
        if is_zip && !notices_damage(&report) {
            prop_assert_eq!(contents(&scratch.path("a.pth")), contents(&sample(name)));
        }
    }
}

#[test]
fn a_file_that_shrinks_during_the_scan_is_an_error() {
    let scratch = Scratch::new();
    scratch
        .safetensors("a.safetensors", &[("w", weight(&[3000, 3000]))])
        .pth("a.pth", &dict([("w", weight(&[3000, 3000]))]));
    for name in ["a.safetensors", "a.pth"] {
        let report = check_file(&scratch, name, || {
            File::options().write(true).open(scratch.path(name)).unwrap().set_len(1 << 20).unwrap()
        });
        assert!(
            matches!(&report.errors[..], [only] if only.contains(name) && only.contains("changed while")),
            "{report:?}"
        );
    }
}
