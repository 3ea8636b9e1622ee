//! What replay does on a GPU, run on the CPU.

use super::diagnosis::{overflowing_mlp, overflowing_scores};
use super::fixture::Fixture;
use crate::kernel::{FORCE_PORTABLE, ROUND_TRIPS};
use crate::{Error, Run};

fn as_on_a_gpu(fixture: &Fixture) -> Run {
    FORCE_PORTABLE.set(true);
    let run = fixture.baseline().unwrap();
    FORCE_PORTABLE.set(false);
    run
}

#[test]
fn faults_that_are_judged_after_the_pass_are_the_same_faults() {
    let half_adam = Fixture::open("llama").set(r#""dtype": "float16", "eps": 1e-8"#);
    let scaled = Fixture::open("llama").set(r#""autocast": "float16", "loss_scale": 1e9"#);
    let mlp = overflowing_mlp().set(r#""dtype": "float16""#);
    for fixture in [mlp, overflowing_scores(), half_adam, scaled] {
        let [on_cpu, on_gpu] = [fixture.fault(), as_on_a_gpu(&fixture).first_non_finite.unwrap()].map(|fault| {
            let lead_up: Vec<_> = fault.lead_up.into_iter().map(|seen| (seen.site, seen.what)).collect();
            (fault.step, fault.phase, fault.site, fault.rows, lead_up)
        });
        assert_eq!(on_gpu, on_cpu);
    }
}

#[test]
fn a_step_waits_for_the_device_once_a_pass_and_not_once_an_operation() {
    let mut fixture = Fixture::open("llama").set(r#""dtype": "bfloat16", "grad_accum": 1"#);
    let [one, two] = [1, 2].map(|steps| {
        fixture.steps = steps;
        ROUND_TRIPS.set(0);
        as_on_a_gpu(&fixture);
        ROUND_TRIPS.get()
    });
    // The forward pass's peaks, the backward pass's peaks and its underflows, the norm, and the optimizer's counts.
    assert_eq!(two - one, 5);
}

#[test]
fn frozen_weights_give_the_same_run_from_the_device_as_from_their_file() {
    for dtype in ["float32", "bfloat16", "float16"] {
        let mut fixture = Fixture::open("lora").set(&format!(r#""dtype": "{dtype}""#));
        let [from_file, kept] = [None, Some(1 << 30)].map(|memory| {
            fixture.memory = memory;
            serde_json::to_string(&as_on_a_gpu(&fixture)).unwrap()
        });
        assert_eq!(kept, from_file);
    }
}

#[test]
fn a_tensor_that_a_gpu_could_not_index_is_refused() {
    let fixture = Fixture::open("llama").set(r#""batch_size": 100"#);
    FORCE_PORTABLE.set(true);
    let refusal = fixture.baseline().unwrap_err();
    assert!(matches!(&refusal, Error::Memory(text) if text.contains("21,600 values")), "{refusal}");
}

#[test]
fn running_out_of_device_memory_is_told_from_other_errors() {
    let from = |text| Error::from(candle_core::Error::msg(text));
    assert!(matches!(from(r#"DriverError(CUDA_ERROR_OUT_OF_MEMORY, "out of memory")"#), Error::Memory(_)));
    assert!(matches!(from("CublasError(CUBLAS_STATUS_ALLOC_FAILED)"), Error::Memory(_)));
    assert!(matches!(from(r#"DriverError(CUDA_ERROR_LAUNCH_FAILED, "failure")"#), Error::Device(_)));
}
