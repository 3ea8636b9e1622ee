//! A GPU that was asked for and cannot be used is an error, and never a reason to use the CPU.

use crate::harness::Scratch;
use crate::support::weight;

#[test]
fn the_device_is_chosen_by_number_and_auto_scans_on_the_cpu() {
    let scratch = Scratch::new();
    for choice in ["", "--device auto", "--device cpu"] {
        assert_eq!(scratch.with_driver(&format!("@healthy.pth {choice}"), &[]).report()["device"], "cpu");
        assert_eq!(scratch.driver_count("any"), 0);
    }
    let ran = scratch.with_driver("@healthy.pth --device cuda:2", &[("DEVICES", "3")]);
    assert_eq!(ran.finds(&[]).report()["device"], "cuda:2");
    assert_eq!(scratch.driver_count("device"), 2);
    for choice in ["gpu", "cuda:", "cuda:-1", "cuda:x"] {
        scratch.run(&format!("@healthy.pth --device {choice}")).fails("use cpu, cuda, cuda:N or auto");
    }
}

#[test]
fn each_reason_for_having_no_gpu_is_given() {
    for (device, setting, words) in [
        ("cuda", ("DEVICES", "0"), "cuda:0 cannot be used: the driver shows no GPU"),
        ("cuda:2", ("DEVICES", "2"), "cuda:2 cannot be used: the driver shows 2 GPUs"),
        ("cuda:4294967296", ("DEVICES", "1"), "the driver shows 1 GPU,"),
        ("cuda", ("VERSION", "11080"), "the driver is for CUDA 11.8"),
        ("cuda", ("CAPABILITY", "52"), "compute capability 5.2"),
        ("cuda", ("FAIL", "cuInit 1 34"), "a toolkit's stub"),
        ("cuda", ("FAIL", "cuModuleLoadData 1 222"), "could not load the scan's kernel"),
        ("cuda", ("FAIL", "cuDevicePrimaryCtxRetain 1 2"), "it is out of memory"),
        ("cuda", ("MEMORY", "6000000"), "self-test: it is out of memory"),
    ] {
        for command in ["", "inspect"] {
            let ran = Scratch::new().with_driver(&format!("{command} @healthy.pth --device {device}"), &[setting]);
            ran.fails(words);
            ran.fails("--device cpu");
            assert_eq!(ran.stdout, "");
        }
    }
}

#[test]
fn a_failure_of_any_one_call_ends_in_an_error_or_changes_nothing() {
    let scratch = Scratch::new();
    scratch.safetensors("a.safetensors", &[("weight", weight(&[999]))]);
    let line = "inspect a.safetensors --device cuda";
    let (wanted, calls) = (scratch.with_driver(line, &[]).stdout, scratch.driver_count("any"));
    // A call that fails once, and a fault that stays with the context.
    for (code, name) in [(1, "CUDA_ERROR_INVALID_VALUE"), (700, "CUDA_ERROR_ILLEGAL_ADDRESS")] {
        let runs = (1..=calls).map(|call| scratch.with_driver(line, &[("FAIL", &format!("any {call} {code}"))]));
        let (failed, passed): (Vec<_>, Vec<_>) = runs.partition(|ran| ran.code != 0);
        failed.iter().for_each(|ran| ran.fails(name));
        // Those are the calls that tidy up.
        assert!(passed.iter().all(|ran| ran.stdout == wanted) && failed.len() > passed.len());
    }
}

#[test]
fn a_fault_in_the_middle_of_a_scan_stops_every_reader() {
    let scratch = Scratch::new();
    scratch.safetensors("a.safetensors", &[("weight", weight(&[40, 1 << 18]))]);
    for call in ["cuMemcpyHtoDAsync_v2 5", "cuLaunchKernel 4", "cuMemcpyDtoHAsync_v2 3", "cuEventSynchronize 3"] {
        let ran = scratch.with_driver("a.safetensors --device cuda", &[("FAIL", &format!("{call} 719"))]);
        ran.fails("cuda:0 could not scan a.safetensors");
        assert!(ran.stdout.is_empty() && scratch.driver_count("cuLaunchKernel") < 11);
    }
}
