//! The Rust SDK and its test harness.

use std::ffi::c_void;
use std::ops::{ControlFlow, Range};

use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{Handle, Session, Supplier};
use ckpt_audit_sdk::testing::{Case, Checked, TestRow, TestTensor};
use ckpt_audit_sdk::{
    DeviceChunk, Dtype, File, Finding, Origin, Plugin, Report, Result, Role, Row, Rule, RuleOption, Run, Source,
    Tensor, Value,
};
use half::{bf16, f16};

use crate::harness::Scratch;
use crate::support::tensor;

const NUMBER: RuleOption<f64> = RuleOption::new("number", "", 0.5);
const FLAG: RuleOption<bool> = RuleOption::new("flag", "", true);
const TEXT: RuleOption<&str> = RuleOption::new("text", "", "a");
const LIST: RuleOption<&[&str]> = RuleOption::new("list", "", &["a", "b"]);
const RULE: Rule = Rule::new("rule", "", "").options(&[&NUMBER, &FLAG, &TEXT, &LIST]);
const OTHER: Rule = Rule::new("other", "", "").options(&[&NUMBER]);

/// Declares a plugin that reports one value.
macro_rules! seeing {
    ($name:ident, |$run:ident| $value:expr) => {
        struct $name;

        impl Plugin for $name {
            const NAME: &str = "seeing";
            const VERSION: &str = "1";
            const SUMMARY: &str = "";
            const RULES: &[Rule] = &[RULE, OTHER];

            fn check($run: &Run, report: &mut Report) -> Result<()> {
                report.add(Finding::note(&RULE, "").evidence("seen", $value));
                Ok(())
            }
        }
    };
}

fn seen(mut checked: Checked) -> Value {
    checked.findings.remove(0).evidence.remove(0).1
}

#[test]
fn options_have_their_defaults_until_they_are_set() {
    seeing!(Options, |run| {
        let own = (run.option(&RULE, &NUMBER), run.option(&RULE, &FLAG), run.option(&RULE, &TEXT));
        format!("{own:?} {:?} {}", run.option(&RULE, &LIST), run.option(&OTHER, &NUMBER))
    });
    assert_eq!(seen(Case::new().check::<Options>()), r#"(0.5, true, "a") ["a", "b"] 0.5"#.into());
    let set = Case::new().option("rule", "number", 3).option("rule", "flag", false).option("rule", "text", "b");
    assert_eq!(seen(set.option("rule", "list", vec![7]).check::<Options>()), r#"(3.0, false, "b") ["7"] 0.5"#.into());

    for (option, value) in [("number", "3".into()), ("number", Value::Float(f64::NAN)), ("absent", 1.into())] {
        assert!(Case::new().option("rule", option, value).try_check::<Options>().unwrap_err().contains(option));
    }
    seeing!(Undeclared, |run| run.option(&OTHER, &FLAG));
    assert!(Case::new().try_check::<Undeclared>().unwrap_err().contains("does not declare"));
}

#[test]
fn a_panic_in_a_callback_stays_inside_its_plugin() {
    seeing!(Faulty, |run| run.chunks(&run.tensors()[0], 0..1, |_, _| panic!("inside a callback")).is_ok());
    let case = Case::new().tensor(TestTensor::new("w", [1], [0]));
    assert_eq!(case.try_check::<Faulty>().unwrap_err(), "it panicked: inside a callback");
}

#[test]
fn a_case_gives_the_plugin_all_that_it_was_given() {
    seeing!(Everything, |run| {
        let mut rows = Vec::new();
        run.rows(|row| rows.push(format!("{} {:?} {}", row.number, row.sequences[0].labels, row.fields.get("label"))))?;
        let files: Vec<_> =
            run.tensors().iter().map(|tensor| &run.files()[tensor.file]).map(|f| (f.name(), f.origin)).collect();
        vec![
            format!("{files:?}"),
            run.describe(&run.tensors()[0]),
            format!("{} {} {}", run.recipe().training, run.recipe().cite("lr"), run.recipe().cite("eps")),
            run.file_named("config.json").unwrap().metadata.to_string(),
            format!("{rows:?} {:?}", run.data().unwrap().eos),
        ]
    });
    let moment = TestTensor::new("state/0/exp_avg", [2], [0]).role(Role::FirstMoment).position(0).parameter("w");
    let case = Case::new()
        .tensor(moment.file("optimizer.pt"))
        .tensor(TestTensor::new("w", [2], [1]).origin(Origin::Base))
        .set("lr", 0.1)
        .set_from(Source::Default, "eps", 1e-8)
        .base_file("config.json", Value::map([("layers", 2.into())]))
        .rows([TestRow::new(&[1, 2], &[-100, 2]).field("label", true)])
        .special_tokens(None, None, &[2]);
    let wanted = [
        r#"[("optimizer.pt", Subject), ("model.safetensors", Base)]"#,
        "exp_avg of w",
        "true --set lr assumed",
        "{layers: 2}",
        r#"["1 [-100, 2] true"] [2]"#,
    ];
    assert_eq!(seen(case.check::<Everything>()), wanted.to_vec().into());
}

#[test]
fn test_tensors_round_as_the_half_crate_does() {
    seeing!(Stored, |run| {
        let (tensor, mut bytes) = (&run.tensors()[0], Vec::new());
        run.stored_chunks(tensor, 0..tensor.numel(), |_, chunk| bytes.extend_from_slice(chunk))?;
        let bits = bytes.as_chunks().0.iter().map(|&pair| i64::from(u16::from_le_bytes(pair)));
        let floats = run.values(tensor, 0..tensor.numel())?.into_iter().map(|value| i64::from(value.to_bits()));
        bits.zip(floats).map(|(bits, float)| bits << 32 | float).collect::<Vec<_>>()
    });
    // Every exponent, with each tie of either dtype and its two neighbours.
    let patterns = (0..=u32::MAX).step_by(1 << 12).flat_map(|bits| [bits.wrapping_sub(1), bits, bits + 1]);
    let values: Vec<_> = patterns.step_by(5).chain([0x7f80_0000]).map(f32::from_bits).filter(|v| !v.is_nan()).collect();
    let to_f16: fn(f32) -> (u16, f32) = |value| (f16::from_f32(value).to_bits(), f16::from_f32(value).to_f32());
    let to_bf16: fn(f32) -> (u16, f32) = |value| (bf16::from_f32(value).to_bits(), bf16::from_f32(value).to_f32());
    for (dtype, round) in [(Dtype::F16, to_f16), (Dtype::BF16, to_bf16)] {
        let tensor = TestTensor::new("w", [values.len() as u64], values.clone()).dtype(dtype);
        let got = seen(Case::new().tensor(tensor).check::<Stored>());
        assert_eq!(got.items().len(), values.len());
        for (value, got) in values.iter().zip(got.items()) {
            let (bits, float) = round(*value);
            assert_eq!(*got, Value::Int(i64::from(bits) << 32 | i64::from(float.to_bits())), "{value:e} as {dtype}");
        }
    }
}

#[test]
fn test_tensors_have_the_statistics_that_the_scan_finds() {
    seeing!(Statistics, |run| {
        let stats = run.tensors()[0].stats.unwrap();
        vec![stats.nan as f64, stats.inf() as f64, stats.zeros as f64, stats.min, stats.max, stats.mean, stats.rms]
    });
    let values = [1.5, -0.0, f32::NAN, 1e9, -3.0, 1e-9, f32::NEG_INFINITY];
    let scratch = Scratch::new();
    scratch.safetensors("a.safetensors", &[("w", tensor(&[3, 5], &values).to(Dtype::F16))]);
    let scanned = &scratch.json("inspect a.safetensors").list("tensors")[0];
    let made = seen(Case::new().tensor(TestTensor::new("w", [3, 5], values).dtype(Dtype::F16)).check::<Statistics>());
    for (at, key) in ["nan", "inf", "zeros", "min", "max", "mean", "rms"].into_iter().enumerate() {
        assert!((scanned[key].as_f64().unwrap() - made.items()[at].as_f64().unwrap()).abs() < 1e-12, "{key}");
    }
}

#[test]
fn only_a_captured_step_has_captured_weights() {
    seeing!(Trained, |run| run.captured_weights().map(|weight| weight.name.as_str()).collect::<String>());
    let in_file = |name, file| TestTensor::new(name, [1], [0]).file(file);
    let case = Case::new().tensor(in_file("a", "weights.safetensors")).tensor(in_file("b", "frozen.safetensors"));
    assert_eq!(seen(case.check::<Trained>()), "".into());
    assert_eq!(seen(case.file("captured-step.json", Value::Null).check::<Trained>()), "a".into());
}

type Supplied = std::result::Result<(), String>;

/// Has the stream 7, and gives chunks of two elements whose address tells their encoding.
struct Device;

impl Supplier for Device {
    fn stored(&self, _: usize, _: u64, _: &mut [u8]) -> Supplied {
        Err("read on the host".into())
    }

    fn floats(&self, _: usize, _: u64, _: &mut [f32]) -> Supplied {
        Err("read on the host".into())
    }

    fn rows(&self, _: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Supplied {
        Err("read rows".into())
    }

    fn cuda_stream(&self) -> *mut c_void {
        std::ptr::without_provenance_mut(7)
    }

    fn device_chunks(
        &self,
        _: usize,
        elements: Range<u64>,
        as_floats: bool,
        visit: &mut dyn FnMut(u64, u64, u64) -> bool,
    ) -> Supplied {
        elements.step_by(2).all(|first| visit(first, 2, if as_floats { 3200 } else { 1600 }));
        Ok(())
    }
}

#[test]
fn chunks_on_the_device_reach_a_rust_plugin() {
    seeing!(OnDevice, |run| {
        let mut chunks = Vec::new();
        let mut note = |it: DeviceChunk| chunks.push((it.first, it.count, it.address, it.stream.addr()));
        run.device_chunks(&run.tensors()[0], 1..5, &mut note)?;
        run.stored_device_chunks(&run.tensors()[0], 4..6, &mut note)?;
        format!("{:?} {chunks:?}", run.cuda_stream().map(|stream| stream.addr()))
    });
    let mut weight = Tensor::default();
    (weight.dtype, weight.shape) = (Dtype::F16, vec![6]);
    let tables = Tables { files: vec![File::default()], tensors: vec![weight], ..Tables::default() };
    let outcome = Session::new(&tables, &Device).check(&Handle::linked::<OnDevice>().unwrap(), &[]);
    let wanted = "Some(7) [(1, 2, 3200, 7), (3, 2, 3200, 7), (4, 2, 1600, 7)]";
    assert_eq!(outcome.findings[0].evidence[0].1, wanted.into());

    assert!(Case::new().tensor(TestTensor::new("w", [6], [0])).try_check::<OnDevice>().is_err());
}
