//! Each primitive against plain loops, with one body for both back ends.

mod maps;
mod products;
#[path = "../../../../tests/gpu/stand-in/mod.rs"]
mod stand_in;

use crate::cuda::Gpu;
use crate::{Device, Library, Precision, Tensor, check_thoroughly, formulas};

const PRECISIONS: [Precision; 3] = [Precision::F32, Precision::F16, Precision::BF16];

fn no_formulas() -> Library {
    Library { programs: Vec::new(), ptx: formulas::library().ptx }
}

/// On the CPU, and on GPUs with tensor cores and without.
fn on_each_device(test: impl Fn(&Device)) {
    if stand_in::is_inside() {
        return test(&Device::cuda(&Gpu::open(0).unwrap(), &no_formulas()).unwrap());
    }
    test(&Device::cpu());
    [90, 70].into_iter().for_each(stand_in::run_this_test);
}

/// A matrix that starts `offset` values into each row of a wider one, and its values.
fn wave(device: &Device, [rows, width]: [usize; 2], offset: usize, precision: Precision) -> (Tensor, Vec<f32>) {
    let all = (0..rows * (width + offset)).map(|at| precision.round(((at + rows) as f32 * 0.37).sin() * 9.0));
    let all: Vec<_> = all.collect();
    let tensor = device.tensor(&all, &[rows, width + offset], precision).unwrap().narrow(1, offset..width + offset);
    (tensor, all.chunks(width + offset).flat_map(|row| &row[offset..]).copied().collect())
}

/// Values as text, so that NaN equals NaN.
fn shown(values: impl IntoIterator<Item = f32>) -> Vec<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

#[test]
fn the_kernels_are_printed_from_the_formulas() {
    stand_in::assert_source_is_current("src/cuda/kernels/formulas.cu", &formulas::library().source());
}

#[test]
fn the_thorough_check_passes_without_tensor_cores() {
    if !stand_in::is_inside() {
        return stand_in::run_this_test(70);
    }
    let checks = check_thoroughly(&Gpu::open(0).unwrap(), &no_formulas()).unwrap();
    checks.iter().for_each(|check| assert!(check.fault.is_none(), "{check}"));
    assert!(checks.iter().any(|check| check.case.contains("2147483648 values apart")));
}
