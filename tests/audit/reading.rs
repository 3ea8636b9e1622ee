use std::collections::BTreeMap;

use ckpt_audit_formats::ElementReader;
use ckpt_audit_formats::widen;
use ckpt_audit_scan::Scanner;
use proptest::prelude::*;
use serde_json::Value;
use zip::write::SimpleFileOptions;

use crate::damage::seeded;
use crate::harness::{Ran, Scratch, audit, sample};
use crate::support::{Py, dict, tensor, weight, write_zip};

#[test]
fn every_format_gives_the_statistics_that_pytorch_gives() {
    let mut by_file: BTreeMap<String, Vec<Value>> = BTreeMap::new();
    for line in std::fs::read_to_string(sample("formats/expected.jsonl")).unwrap().lines() {
        let want: Value = serde_json::from_str(line).unwrap();
        by_file.entry(want["file"].as_str().unwrap().to_owned()).or_default().push(want);
    }
    assert_eq!(by_file.len(), 9);
    for (file, wanted) in by_file {
        let listed = audit(&format!("inspect @formats/{file}")).list("tensors");
        assert_eq!(listed.len(), wanted.len(), "{file}");
        for want in wanted {
            let got =
                listed.iter().find(|got| got["name"] == want["name"]).unwrap_or_else(|| panic!("{want} is absent"));
            ["dtype", "shape", "nan", "inf", "zeros"]
                .iter()
                .for_each(|key| assert_eq!(got[key], want[key], "{key} of {want}"));
            for key in ["min", "max", "mean", "rms"] {
                let error = got[key].as_f64().zip(want[key].as_f64()).map(|(got, want)| (got - want).abs());
                let is_close =
                    error.map_or(got[key] == want[key], |error| error <= 1e-6 * want["rms"].as_f64().unwrap());
                assert!(is_close, "{key}: {got} {want}");
            }
        }
    }
}

#[test]
fn statistics_do_not_depend_on_the_thread_count() {
    let scratch = Scratch::new();
    scratch.pth("large.pth", &dict([("w", weight(&[3001, 3001]))]));
    let with =
        |threads: &str| Ran::of(scratch.command("inspect large.pth --format json").env("RAYON_NUM_THREADS", threads));
    let alone = with("1");
    assert_eq!(alone.code, 0, "{}", alone.stderr);
    ["2", "7"].iter().for_each(|threads| assert_eq!(with(threads).stdout, alone.stdout));
}

#[test]
fn compressed_and_zip64_entries_read_like_plain_ones() {
    let (scratch, root) = (Scratch::new(), dict([("w", weight(&[700, 700])), ("b", tensor(&[3], &[1.0, f32::NAN]))]));
    let plain = scratch.pth("a.pth", &root).json("inspect a.pth").stdout;
    let stored = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for options in [stored.large_file(true), stored.compression_method(zip::CompressionMethod::Deflated)] {
        write_zip(&scratch.path("a.pth"), &root, options);
        assert_eq!(scratch.json("inspect a.pth").stdout, plain);
        scratch.json("a.pth").finds(&["error nan-scan/non-finite"]).says("in b, at [1]");
    }
}

#[test]
fn a_header_length_that_spells_a_pickle_is_still_safetensors() {
    let mut header = br#"{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#.to_vec();
    header.resize(0x280, b' ');
    Scratch::new()
        .write("a.bin", [&0x280u64.to_le_bytes()[..], &header, &[7]].concat())
        .json("inspect a.bin")
        .says("\"max\": 7.0");
}

#[test]
fn optimizer_state_is_named_by_its_parameter() {
    let parameter = |line: &str, name: &str| {
        audit(line).list("tensors").iter().find(|row| row["name"] == name).unwrap()["parameter"].clone()
    };
    // Buffers lie between the parameters of a state dict.
    assert_eq!(parameter("inspect @healthy.pth", "optimizer/state/4/exp_avg"), "3.weight");
    // Trainer puts the 16 matrices first, then the norms.
    assert_eq!(parameter("inspect @healthy-run", "state/3/exp_avg"), "model.layers.0.self_attn.v_proj.weight");
    assert_eq!(parameter("inspect @healthy-run", "state/17/exp_avg"), "model.layers.0.post_attention_layernorm.weight");
    let adapted = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight";
    assert_eq!(parameter("inspect @lora-run --base @tiny-llama", "state/4/exp_avg"), adapted);
    assert_eq!(parameter("inspect @lora-run", "state/4/exp_avg"), "#4");
}

proptest! {
    #![proptest_config(seeded(48))]

    /// Each element of the storage is its own index, so a view's values say where they came from.
    #[test]
    fn any_view_is_scanned_and_read_as_its_elements(
        dims in prop::collection::vec((1u64..12, prop_oneof![0u64..20, 30_000u64..90_000]), 0..4),
        offset in 0u64..70_000,
    ) {
        let places = dims.iter().fold(vec![offset], |places, &(size, stride)| {
            places.iter().flat_map(|place| (0..size).map(move |index| place + index * stride)).collect()
        });
        let last = *places.iter().max().unwrap();
        let storage = tensor(&[last + 9], &(0..last + 9).map(|index| index as f32).collect::<Vec<_>>());
        let (shape, strides) = dims.into_iter().unzip();
        let scratch = Scratch::new();
        scratch.pth("a.pth", &Py::View(storage, offset, shape, strides));

        let mut files = [ckpt_audit_formats::open(&scratch.path("a.pth"))];
        let stats = ckpt_audit_scan::scan(&mut files, &Scanner::default(), &|_| {}).unwrap()[0][0].unwrap();
        prop_assert_eq!((stats.finite, stats.min, stats.max), (places.len() as u64, offset as f64, last as f64));
        prop_assert!((stats.mean - places.iter().sum::<u64>() as f64 / places.len() as f64).abs() <= 1e-6 * stats.rms);

        let (first, tensor) = (places.len() / 3, &files[0].tensors[0]);
        let (mut stored, mut values) = (vec![0; (places.len() - first) * 4], vec![0.0; places.len() - first]);
        ElementReader::new(&files[0], tensor).unwrap().read(first as u64, &mut stored).unwrap();
        widen(tensor.dtype, &stored, &mut values);
        prop_assert_eq!(values, places[first..].iter().map(|&place| place as f32).collect::<Vec<_>>());
    }
}
