//! What is particular to some families and adapters.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::fixture::{Bytes, Fixture};
use crate::{Phase, Replay, Source, Verdict};

struct Noting<'a>(&'a Bytes, Mutex<BTreeSet<usize>>);

impl Source for Noting<'_> {
    fn floats(&self, id: usize, first: u64, out: &mut [f32]) -> Result<(), String> {
        self.1.lock().unwrap().insert(id);
        self.0.floats(id, first, out)
    }

    fn halves(&self, id: usize, first: u64, out: &mut [u8]) -> Result<(), String> {
        self.0.halves(id, first, out)
    }
}

#[test]
fn a_lora_step_reads_only_the_experts_that_it_routes_to() {
    let mut fixture = Fixture::open("idle-experts").set(r#""lora_r": 2, "lr": 1e-6, "batch_size": 1, "max_length": 2"#);
    fixture.rows = vec![fixture.rows[1].clone()];
    let source = Noting(&fixture.bytes, Mutex::default());
    Replay { source: &source, ..fixture.replay() }.baseline().unwrap();
    let read = source.1.into_inner().unwrap();
    let experts = fixture.subject.weights.iter().filter(|weight| weight.name.contains(".experts."));
    // Two tokens each go to one of six experts, which have three matrices.
    assert!([3, 6].contains(&experts.filter(|weight| read.contains(&weight.stored.id)).count()));
}

#[test]
fn gemma_and_t5_overflow_float16_at_the_module_that_grows() {
    for (name, site, factor, setting) in [
        ("gemma3", "model.layers.1.post_feedforward_layernorm", 5e4, r#""dtype": "float16", "lora_r": 2"#),
        ("flan-t5", "decoder.block.1.layer.2.DenseReluDense.wo", 3e4, r#""autocast": "float16""#),
    ] {
        let fixture =
            Fixture::open(name).alter(&format!("{site}.weight"), 0.0, factor).set(setting).set(r#""lr": 1e-4"#);
        let fault = fixture.fault();
        assert_eq!((fault.phase, fault.site.as_str()), (Phase::Forward, site));
    }
}

#[test]
fn chatglm_under_half_and_adamw_breaks_in_its_first_update_and_a_fix_is_found() {
    let fixture = Fixture::open("chatglm").set(r#""dtype": "float16", "eps": 1e-8, "lr": 3e-5"#);
    assert_eq!((fixture.fault().step, fixture.fault().phase), (0, Phase::Optimizer));
    assert_eq!(fixture.search(&[]).fixes.last().unwrap().verdict, Verdict::Confirmed);
}

#[test]
fn new_adapters_start_as_no_change_and_then_learn() {
    for (name, adapter, tensors) in [
        ("llama", r#""lora_r": 2, "lora_dora": true"#, 12),
        ("gpt2", r#""lora_r": 2, "lora_dora": true"#, 6),
        ("gemma", r#""lora_r": 2, "lora_targets": ["embed_tokens"]"#, 2),
        ("bert", r#""lora_r": 2"#, 10),
    ] {
        let fixture = Fixture::open(name).set(adapter).set(r#""lr": 1e-3"#);
        let run = fixture.baseline().unwrap();
        assert!((run.steps[0].loss.0 / fixture.losses[0] - 1.0).abs() < 1e-5, "{name}");
        assert!(run.trainable_tensors == tensors && run.loss_after.0 < run.steps[0].loss.0, "{name}");
    }
}

#[test]
fn a_pretrained_encoder_gets_a_new_head_for_the_rows_classes() {
    let mut fixture = Fixture::open("roberta").configure(r#""architectures": ["RobertaForMaskedLM"]"#);
    fixture.subject.weights.retain(|weight| !weight.name.starts_with("classifier"));
    let run = fixture.baseline().unwrap();
    assert!((run.steps[0].loss.0 - 3f64.ln()).abs() < 0.02 && run.notes[0].contains("starts at random"));
}
