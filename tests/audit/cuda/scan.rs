//! The kernel's statistics are the CPU's.

use ckpt_audit_sdk::Dtype;
use half::{bf16, f16};
use serde_json::Value;
use zip::CompressionMethod;
use zip::write::SimpleFileOptions;

use crate::harness::Scratch;
use crate::support::{Py, dict, tensor, weight, write_zip};

const WIDE: [Dtype; 4] = [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64];

fn float8() -> impl Iterator<Item = Dtype> {
    Dtype::ALL.iter().copied().filter(|dtype| dtype.is_float8())
}

/// Counts and extremes are equal, and sums are as close as the CPU's own kernels are to each other.
#[track_caller]
fn assert_agrees(scratch: &Scratch, path: &str) -> Vec<Value> {
    let line = format!("inspect {path}");
    let (on_cpu, on_gpu) = (scratch.json(&line), scratch.on_gpu(&line));
    assert_eq!((on_gpu.code, &on_gpu.stderr), (on_cpu.code, &on_cpu.stderr));
    assert_eq!([&on_cpu.report()["device"], &on_gpu.report()["device"]], ["cpu", "cuda:0"]);
    assert!(scratch.driver_count("cuLaunchKernel") > 0);
    let (wanted, got) = (on_cpu.list("tensors"), on_gpu.list("tensors"));
    assert!(!got.is_empty() && got.len() == wanted.len());
    for (mut got, wanted) in got.clone().into_iter().zip(wanted) {
        for key in ["mean", "rms"] {
            if let [Some(own), Some(theirs), Some(rms)] = [&got[key], &wanted[key], &wanted["rms"]].map(Value::as_f64)
                && (own - theirs).abs() <= 1e-5 * rms
            {
                got[key] = wanted[key].clone();
            }
        }
        assert_eq!(got, wanted);
    }
    got
}

/// Writes `a.pth`, with tensors of `dtype` over one storage. A run is its first element and its length.
fn write_runs(scratch: &Scratch, dtype: Dtype, bytes: &[u8], runs: impl IntoIterator<Item = (usize, usize)>) {
    let int = |value: usize| [&b"J"[..], &(value as i32).to_le_bytes()].concat();
    let view = |(first, len)| {
        let storage = b"ctorch._utils\n_rebuild_tensor_v3\n((Vstorage\nctorch\nByteStorage\nV0\nVcpu\n";
        let (storage_len, dtype) = (int(bytes.len()), format!("ctorch\n{dtype}\ntR").into_bytes());
        let parts: [&[u8]; 7] = [storage, &storage_len, b"tQ", &int(first), &int(len), b"\x85K\x01\x85\x89}", &dtype];
        (format!("{first}+{len}"), Py::Raw(parts.concat()))
    };
    let storage = tensor(&[bytes.len() as u64], &bytes.iter().map(|&byte| byte.into()).collect::<Vec<_>>());
    let storage = ("storage".to_owned(), storage.to(Dtype::U8).into());
    scratch.pth("a.pth", &dict([storage].into_iter().chain(runs.into_iter().map(view))));
}

fn encode(dtype: Dtype, values: impl IntoIterator<Item = f64>) -> Vec<u8> {
    let bytes = |value: f64| match dtype {
        Dtype::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        Dtype::F32 => (value as f32).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    values.into_iter().flat_map(bytes).collect()
}

fn wave(count: usize) -> impl Iterator<Item = f64> {
    (0..count).map(|at| if at % 11 == 3 { 0.0 } else { (at as f64 * 12.9898 + 1.0).sin() })
}

#[test]
fn every_dtype_agrees_at_every_alignment_and_odd_length() {
    let scratch = Scratch::new();
    for dtype in WIDE.into_iter().chain(float8()).chain([Dtype::I8, Dtype::Bool]) {
        let (a_load, a_tile) = (16 / dtype.size(), (32 << 10) / dtype.size());
        let bytes = match dtype.size() {
            1 => wave(2 * a_tile).map(|value| (value * 126.0) as i8 as u8).collect(),
            _ => encode(dtype, wave(2 * a_tile)),
        };
        let lengths = [0, 1, a_load - 1, a_load + 1, 2 * a_load + 1, 33 * a_load + 1, 129 * a_load - 1, a_tile + 1];
        write_runs(&scratch, dtype, &bytes, (0..a_load).flat_map(|first| lengths.map(|len| (first, len))));
        let tensors = assert_agrees(&scratch, "a.pth");
        assert!(tensors.iter().any(|tensor| tensor["dtype"] == dtype.name() && tensor["rms"].is_f64()), "{dtype}");
    }
}

#[test]
fn every_bit_pattern_of_the_narrow_dtypes_agrees() {
    let scratch = Scratch::new();
    for dtype in float8() {
        let runs = (0..256).map(|first| (first, 1)).chain([(0, 256)]);
        write_runs(&scratch, dtype, &Vec::from_iter(0..=u8::MAX), runs);
        assert_ne!(assert_agrees(&scratch, "a.pth").last().unwrap()["nan"], 0, "{dtype}");
    }
    for dtype in [Dtype::F16, Dtype::BF16] {
        let bytes: Vec<_> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        write_runs(&scratch, dtype, &bytes, (0..1 << 16).step_by(128).map(|first| (first, 128)).chain([(0, 1 << 16)]));
        assert_eq!(assert_agrees(&scratch, "a.pth").last().unwrap()["inf"], 2);
    }
}

#[test]
fn one_value_that_is_not_finite_is_found_wherever_it_lies() {
    let scratch = Scratch::new();
    for dtype in WIDE {
        for (odd, key) in [(f64::NAN, "nan"), (f64::INFINITY, "inf"), (f64::NEG_INFINITY, "inf")] {
            let bytes = encode(dtype, wave(2500).chain([odd]).chain(wave(2500)));
            let ends = [0, 1, 2, 3, 7, 8, 300, 1023, 2499];
            let runs =
                ends.into_iter().flat_map(|before| [0, 5, 2500].map(|after| (2500 - before, before + 1 + after)));
            write_runs(&scratch, dtype, &bytes, runs);
            assert!(assert_agrees(&scratch, "a.pth")[1..].iter().all(|tensor| tensor[key] == 1), "{odd} in {dtype}");
        }
    }
}

#[test]
fn sums_stay_in_range_at_any_magnitude() {
    let scratch = Scratch::new();
    let scales = [0.0, 1e-320, 1e-200, 1e-44, 1e-30, 1e-16, 1e-7, 1e4, 9e14, 1e19, 3e38, 1e200, 1.7e308];
    for dtype in WIDE {
        let scaled = scales.iter().flat_map(|scale| wave(3000).map(move |value| value * scale));
        let bytes = encode(dtype, scaled.chain([0.1; 20_000]));
        let runs = (0..scales.len()).flat_map(|at| [(at * 3000, 3000), (0, (at + 1) * 3000)]);
        write_runs(&scratch, dtype, &bytes, runs.chain([(scales.len() * 3000, 20_000)]));
        assert_agrees(&scratch, "a.pth");
    }
}

#[test]
fn the_samples_of_every_format_agree() {
    let scratch = Scratch::new();
    for path in ["@formats", "@healthy-run", "@half-adamw", "@broken.pth"] {
        assert_agrees(&scratch, path);
        let rules =
            |ran: crate::harness::Ran| (ran.code, ran.list("findings").iter().map(|f| f["rule"].clone()).collect());
        let on_cpu: (_, Vec<_>) = rules(scratch.json(path));
        assert_eq!(rules(scratch.on_gpu(path)), on_cpu);
    }
}

#[test]
fn strided_overlapping_and_very_many_views_agree() {
    let scratch = Scratch::new();
    let view =
        |offset, shape: &[u64], strides: &[u64]| Py::View(weight(&[200_000]), offset, shape.into(), strides.into());
    let views = [
        ("columns", view(3, &[400, 7], &[450, 2])),
        ("expanded", view(1, &[5, 999], &[0, 1])),
        ("transposed", view(0, &[400, 500], &[1, 400])),
        // One window of it is more than a buffer holds.
        ("sliding", view(0, &[20, 65_000], &[3, 1])),
    ];
    assert_agrees(scratch.pth("a.pth", &dict(views)), "a.pth");
    write_runs(&scratch, Dtype::F16, &encode(Dtype::F16, wave(7000)), (0..2300).map(|at| (3 * at, 3)));
    assert_agrees(&scratch, "a.pth");
}

#[test]
fn a_flipped_bit_and_a_broken_stream_are_reported_as_on_the_cpu() {
    let scratch = Scratch::new();
    let model = dict([("a.weight", weight(&[90_000])), ("b.weight", weight(&[90_000])), ("c.weight", weight(&[9]))]);
    for method in [CompressionMethod::Stored, CompressionMethod::Deflated] {
        write_zip(&scratch.path("a.pth"), &model, SimpleFileOptions::default().compression_method(method));
        let mut bytes = std::fs::read(scratch.path("a.pth")).unwrap();
        let place = bytes.len() * 3 / 4;
        bytes[place..place + 64].fill(0x3f);
        assert_agrees(scratch.write("a.pth", bytes), "a.pth");
        let ran = scratch.on_gpu("a.pth");
        assert!(ran.code == 1 && ran.stdout.contains("integrity/"), "{}", ran.stdout);
    }
}

#[test]
fn small_tensors_share_a_launch() {
    let scratch = Scratch::new();
    let tensors: Vec<_> = (0..900).map(|at| (format!("layers.{at}.bias"), weight(&[at % 50 + 1]))).collect();
    assert_agrees(scratch.safetensors("a.safetensors", &tensors), "a.safetensors");
    // The other is the self-test.
    assert_eq!(scratch.driver_count("cuLaunchKernel"), 2);
}

#[test]
fn a_large_file_overlaps_its_copies_in_bounded_memory_and_gives_the_same_bits_on_any_threads() {
    let scratch = Scratch::new();
    let tensors = [("a", weight(&[9, 1_000_003])), ("b", weight(&[5, 999_999]).to(Dtype::BF16)), ("c", weight(&[3]))];
    let on_two = assert_agrees(scratch.safetensors("a.safetensors", &tensors), "a.safetensors");
    let on_one = scratch.with_driver("inspect a.safetensors --device cuda", &[("THREADS", "1")]);
    assert_eq!(on_one.list("tensors"), on_two);
    assert_eq!(scratch.driver_count("most uploads under way"), 2);
    assert_eq!(scratch.driver_count("uploads of pageable memory"), 0);
    assert!(scratch.driver_count("most device bytes") < 9 << 20);
}
