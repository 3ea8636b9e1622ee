use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn encode(dtype: Dtype, values: &[f32]) -> Vec<u8> {
    let bytes = |&value: &f32| match dtype {
        Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

fn assert_kernels_agree(dtype: Dtype, elements: &[u8]) {
    let want = portable::tally(dtype, elements).finish(1);
    for kernel in Kernel::available() {
        let mut tally = Tally::default();
        kernel.tally(dtype, elements, &mut tally);
        let got = tally.finish(1);
        let exact = |s: &ckpt_audit_sdk::Stats| {
            [s.finite, s.nan, s.pos_inf, s.neg_inf, s.zeros, s.min.to_bits(), s.max.to_bits()]
        };
        assert_eq!(exact(&got), exact(&want), "{} {dtype}", kernel.name);
        let is_close = |got: f64, wanted: f64| want.finite == 0 || (got - wanted).abs() <= 1e-5 * want.rms;
        assert!(
            is_close(got.mean, want.mean) && is_close(got.rms, want.rms),
            "{} {dtype}: {got:?} {want:?}",
            kernel.name
        );
    }
}

#[test]
fn kernels_agree_on_every_16_bit_value() {
    for dtype in [Dtype::F16, Dtype::BF16] {
        let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
        assert_kernels_agree(dtype, &all);
        all.chunks(2 * STEP_ELEMENTS).for_each(|neighbours| assert_kernels_agree(dtype, neighbours));
    }
}

#[test]
fn kernels_agree_whichever_signs_and_zeros_there_are() {
    let values = [-2.0, -1.0, -0.0, 0.0, 1.0, 2.0f32];
    for chosen in 1..1 << values.len() {
        let subset = (0..values.len()).filter(|at| chosen >> at & 1 == 1).map(|at| values[at]);
        assert_kernels_agree(Dtype::F16, &encode(Dtype::F16, &Vec::from_iter(subset.cycle().take(STEP_ELEMENTS))));
    }
}

#[test]
fn kernels_agree_on_every_byte_of_every_type() {
    for &dtype in Dtype::ALL.iter().filter(|dtype| dtype.size() == 1) {
        for byte in 0..=u8::MAX {
            assert_kernels_agree(dtype, &[byte; BLOCK_ELEMENTS]);
            assert_kernels_agree(dtype, &Vec::from_iter((0..=byte).cycle().take(BLOCK_ELEMENTS + 100)));
            assert_kernels_agree(dtype, &Vec::from_iter([byte, 0x38, 0xb9].into_iter().cycle().take(200)));
        }
    }
}

#[test]
fn kernels_agree_on_a_constant_where_rounding_errors_add_up() {
    for value in [0.1, 0.999, 1.0 / 3.0, 1e-14, 7e14] {
        assert_kernels_agree(Dtype::F32, &encode(Dtype::F32, &[value; 3 * BLOCK_ELEMENTS]));
    }
}

#[test]
fn a_run_of_32_zero_bytes_is_noticed_wherever_it_lies() {
    let has_none = |elements: &[u8]| {
        let mut tally = Tally::default();
        elements.chunks(100).for_each(|run| Kernel::available()[0].tally(Dtype::U8, run, &mut tally));
        tally.finish(1).has_no_blank_run
    };
    let codes = [0, 0, 7].repeat(100);
    assert!(has_none(&codes));
    for start in 0..=codes.len() - 32 {
        assert!(!has_none(&[&codes[..start], &[0; 32], &codes[start + 32..]].concat()), "{start}");
    }
}

#[test]
fn float64_squares_stay_in_range() {
    for value in [1e300, 1e-300] {
        let mut tally = portable::tally(Dtype::F64, &[0; 16]);
        tally.merge(&portable::tally(Dtype::F64, &[value, -value].map(f64::to_le_bytes).concat()));
        let stats = tally.finish(1);
        assert_eq!(stats.mean, 0.0);
        assert!((stats.rms / value - 0.5f64.sqrt()).abs() < 1e-15);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn kernels_agree_at_any_length_alignment_and_magnitude(
        dtype in prop::sample::select(vec![Dtype::F16, Dtype::BF16, Dtype::F32]),
        mut values in prop::collection::vec(-1f32..1.0, 1..20_000),
        exponent in prop_oneof![-3..3, -44..39],
        planted in prop::collection::vec((any::<prop::sample::Index>(), prop::num::f32::ANY), 0..4),
        misalignment in 0usize..4,
    ) {
        values.iter_mut().for_each(|value| *value = (f64::from(*value) * 10f64.powi(exponent)) as f32);
        planted.into_iter().for_each(|(place, value)| *place.get_mut(&mut values) = value);
        let shifted = [vec![0; misalignment], encode(dtype, &values)].concat();
        assert_kernels_agree(dtype, &shifted[misalignment..]);
    }
}
