//! Replay on the GPU. Its arithmetic is tested against PyTorch in `core/replay`.

use serde_json::{Value, json};

use crate::harness::{Scratch, sample};

const TINY: &str = "replay @tiny-llama --data @train.jsonl";
const LORA: &str = "replay @tiny-llama --data @train.jsonl --set lora_r=2 --set dtype=bfloat16";

/// Where each run broke, and what became of each fix.
fn outcome(report: &Value) -> Value {
    let runs = [&report["baseline"]].into_iter().chain(report["fixes"].as_array().unwrap());
    let of_run = |run: &Value| {
        let fault = &run["first_non_finite"];
        json!([fault["step"], fault["phase"], fault["site"], run["change"], run["verdict"], run["notes"]])
    };
    json!([runs.map(of_run).collect::<Vec<_>>(), report["captured"]])
}

#[test]
fn every_sample_ends_as_on_the_cpu() {
    let scratch = Scratch::new();
    for line in include_str!("../../gpu/samples.txt").lines() {
        let words =
            line.split(' ').map(|word| if sample(word).exists() { format!("@{word}") } else { word.to_owned() });
        let command = format!("replay {}", words.collect::<Vec<_>>().join(" "));
        let (on_gpu, on_cpu) = (scratch.on_gpu(&command), scratch.json(&format!("{command} --device cpu")));
        let (got, wanted) = (on_gpu.report(), on_cpu.report());
        assert_eq!((on_gpu.code, outcome(&got)), (on_cpu.code, outcome(&wanted)), "{line}: {}", on_gpu.stderr);
        assert_eq!(got["device"], "cuda:0");
        // Sums are ordered differently, so results may be a few roundings apart in the narrowest dtype.
        let settings = wanted["baseline"]["settings"].to_string();
        let bits = [("bfloat16", 7), ("float16", 10)].into_iter().find(|(dtype, _)| settings.contains(dtype));
        let tolerance = bits.map_or(2e-5, |(_, bits)| 4.0 * 0.5f64.powi(bits));
        for figure in ["loss", "grad_norm"] {
            let [got, wanted] = [&got, &wanted].map(|report| &report["baseline"]["steps"][0][figure]);
            let is_near = got.as_f64().zip(wanted.as_f64()).is_some_and(|(a, b)| (a / b - 1.0).abs() < tolerance);
            assert!(got == wanted || is_near, "{line}: {figure} is {got}, not {wanted}");
        }
    }
}

#[test]
fn auto_takes_a_gpu_and_is_silent_where_there_is_none() {
    let scratch = Scratch::new();
    assert_eq!(scratch.with_driver(TINY, &[]).report()["device"], "cuda:0");
    assert_eq!(
        scratch.with_driver(&format!("{TINY} --device cuda:1"), &[("DEVICES", "2")]).report()["device"],
        "cuda:1"
    );
    assert_eq!(scratch.driver_count("cuDevicePrimaryCtxRetain"), 1);
    let report = scratch.with_driver(TINY, &[("DEVICES", "0")]).report();
    assert_eq!((&report["device"], &report["baseline"]["notes"]), (&json!("cpu"), &json!([])));
}

#[test]
fn a_gpu_that_cannot_do_the_run_is_passed_over_by_auto_and_is_an_error_when_named() {
    let scratch = Scratch::new();
    let wanted = scratch.json(&format!("{TINY} --device cpu")).report()["baseline"]["steps"].clone();
    scratch.on_gpu(TINY);
    let late = |call: &str, code| format!("{call} {} {code}", scratch.driver_count(call) - 50);
    for (setting, words) in [
        (("VERSION", "11080"), "the driver is for CUDA 11.8"),
        (("MEMORY", "600000000"), "on cuda:0, replay would need about"),
        (("BREAK", "product_tiled"), "failed its self-test, in product_tiled on 1 x (72 x 136 float32"),
        (("FAIL", &late("cuMemAllocAsync", 2)), "on cuda:0, memory ran out during the run"),
        (("FAIL", &late("cuLaunchKernel", 700)), "cuda:0 could not run the step"),
    ] {
        let report = scratch.with_driver(TINY, &[setting]).report();
        let note = report["baseline"]["notes"][0].as_str().unwrap_or_default();
        assert!(note.starts_with("this ran on the CPU") && note.contains(words), "{setting:?}: {note}");
        assert_eq!((&report["device"], &report["baseline"]["steps"]), (&json!("cpu"), &wanted));
        let ran = scratch.with_driver(&format!("{TINY} --device cuda"), &[setting]);
        ran.spares("loss_after").fails(words);
        ran.fails("--device cpu");
    }
}

#[test]
fn a_fix_that_outgrows_the_gpu_is_still_judged_under_auto() {
    let (scratch, line) = (Scratch::new(), format!("{TINY} --set dtype=float16 --set batch_size=8"));
    let fits = |memory: u64| {
        let report =
            scratch.with_driver(&format!("{line} --fix dtype=float32"), &[("MEMORY", &memory.to_string())]).report();
        (report["device"] == "cuda:0").then_some(report)
    };
    // The least memory that the baseline runs in.
    let (mut low, mut high) = (640 << 20, 660 << 20);
    while high - low > 20_000 {
        *(if fits((low + high) / 2).is_some() { &mut high } else { &mut low }) = (low + high) / 2;
    }
    let fix = &fits(high).unwrap()["fixes"][0];
    assert!(fix["verdict"] == "confirmed" && fix["notes"].to_string().contains("this ran on the CPU"), "{fix}");
}

#[test]
fn frozen_weights_make_way_when_memory_runs_out() {
    let scratch = Scratch::new();
    let wanted = scratch.on_gpu(LORA).report();
    let late = format!("cuMemAllocAsync {} 2", scratch.driver_count("cuMemAllocAsync") - 50);
    assert_eq!(scratch.with_driver(&format!("{LORA} --device cuda"), &[("FAIL", &late)]).report(), wanted);
}

#[test]
fn older_cards_and_drivers_without_memory_pools_give_the_same_run() {
    let scratch = Scratch::new();
    let loss = |settings| {
        let report = scratch.with_driver(&format!("{LORA} --device cuda"), settings).report();
        report["baseline"]["loss_after"].as_f64().unwrap()
    };
    let wanted = loss(&[]);
    assert!(scratch.driver_count("kernel product_bfloat16_nt") > 14);
    assert_eq!(loss(&[("POOLS", "0")]), wanted);
    assert!((loss(&[("CAPABILITY", "75")]) / wanted - 1.0).abs() < 1e-2);
    assert_eq!(scratch.driver_count("kernel product_bfloat16_nt"), 0);
}

#[test]
fn a_further_step_sends_no_weight_and_waits_a_few_times() {
    let scratch = Scratch::new();
    let counts = |more: &str| {
        scratch.on_gpu(&format!("{LORA} --set batch_size=1 --rows 1 {more}"));
        assert_eq!(scratch.driver_count("uploads of pageable memory"), 0);
        ["cuMemcpyDtoHAsync_v2", "cuMemcpyDtoDAsync_v2"].map(|name| scratch.driver_count(name))
    };
    let ([waits, uploads], [more_waits, more_uploads]) = (counts("--steps 1"), counts("--steps 2"));
    // The log-probabilities, each pass's peaks, the norm, and the optimizer's counts.
    assert_eq!(more_waits - waits, 5);
    // The ids, the mask, positions, two rotary tables, the vocabulary, targets and slopes. There are 21 weights.
    assert_eq!(more_uploads - uploads, 8);
    // A fix and its reference take three passes and two more, and load a new adapter's 4 halves twice each.
    let [_, with_fix] = counts("--fix lr=1e-4");
    assert_eq!(with_fix - uploads, 4 * 8 + 7 + 2 * 2 * 4);
}
