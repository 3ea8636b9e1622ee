//! A run is the same on either device, and whatever pieces it is made in.

use ckpt_audit_compute::Device;

use super::diagnosis::{overflowing_mlp, overflowing_scores};
use super::fixture::{Fixture, on_each_device};
use super::stand_in;
use crate::{Places, library};

#[test]
fn the_kernels_are_printed_from_the_formulas() {
    stand_in::assert_source_is_current("src/formulas/formulas.cu", &library().source());
}

#[test]
fn faults_and_what_led_up_to_them_are_those_of_whole_tensors_on_the_cpu() {
    on_each_device(|| {
        let half_adam = Fixture::open("llama").set(r#""dtype": "float16", "eps": 1e-8"#);
        let scaled = Fixture::open("llama").set(r#""autocast": "float16", "loss_scale": 1e9"#);
        let mlp = overflowing_mlp().set(r#""dtype": "float16""#);
        let logits = Fixture::open("llama").alter("lm_head.weight", 6e4, 0.0).set(r#""autocast": "float16""#);
        for mut fixture in [mlp, overflowing_scores(), logits, half_adam, scaled] {
            let in_pieces = fixture.fault();
            fixture.places = Places::only(Device::cpu());
            let [in_pieces, whole] = [in_pieces, fixture.fault()].map(|fault| {
                let lead_up: Vec<_> = fault.lead_up.into_iter().map(|seen| (seen.site, seen.what)).collect();
                (fault.step, fault.phase, fault.site, fault.rows, lead_up)
            });
            assert_eq!(in_pieces, whole);
        }
    });
}

#[test]
fn a_head_in_pieces_rounds_its_weights_gradient_once() {
    let norm = |logits| {
        let mut fixture = Fixture::open("llama").set(r#""dtype": "bfloat16""#);
        fixture.places.first.pieces.logits = logits;
        fixture.baseline().unwrap().steps[0].grad_norm.0
    };
    assert!((norm(1) / norm(usize::MAX) - 1.0).abs() < 1e-6);
}

#[test]
fn frozen_weights_give_the_same_run_from_the_device_as_from_their_file() {
    on_each_device(|| {
        for dtype in ["float32", "bfloat16", "float16"] {
            let mut fixture = Fixture::open("lora").set(&format!(r#""dtype": "{dtype}""#));
            fixture.places.first.pieces.weight = usize::MAX;
            // The first has room for the run alone.
            let [from_file, kept] = [136 << 20, 1 << 30].map(|memory| {
                fixture.places.first.memory = Some(memory);
                serde_json::to_string(&fixture.baseline().unwrap()).unwrap()
            });
            assert_eq!(kept, from_file);
        }
    });
}
