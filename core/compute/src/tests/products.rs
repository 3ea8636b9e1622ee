use super::{on_each_device, shown, wave};
use crate::Precision::{BF16, F16, F32};

#[test]
fn products_are_summed_in_float32_in_every_order_and_precision() {
    let sizes = [[1, 1, 1], [7, 13, 5], [8, 16, 24], [130, 47, 137], [3, 1100, 140], [150, 520, 2]];
    on_each_device(|device| {
        for ([rows, depth, columns], turn) in sizes.into_iter().flat_map(|size| (0..16).map(move |turn| (size, turn))) {
            let precisions = [[F32, F32], [F16, F16], [BF16, BF16], [F16, F32]][turn / 4];
            let operand = |side: usize, [down, across]: [usize; 2]| {
                let is_transposed = turn >> side & 1 == 1;
                let size = if is_transposed { [across, down] } else { [down, across] };
                let (tensor, values) = wave(device, size, rows % 2 * 3, precisions[side]);
                let at = move |i: usize, j: usize| values[if is_transposed { j * down + i } else { i * across + j }];
                (if is_transposed { tensor.t() } else { tensor }, at)
            };
            let ((left, of_left), (right, of_right)) = (operand(0, [rows, depth]), operand(1, [depth, columns]));
            for (at, got) in left.times(&right).exact().unwrap().to_vec().unwrap().into_iter().enumerate() {
                let terms =
                    (0..depth).map(|k| f64::from(of_left(at / columns, k)) * f64::from(of_right(k, at % columns)));
                let (wanted, size) = terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
                assert!((f64::from(got) - wanted).abs() <= 2e-6 * size, "{rows} x {depth} x {columns}, turn {turn}");
            }
        }
    });
}

#[test]
fn a_product_overflows_only_as_it_is_stored_and_nan_stays_in_its_row() {
    on_each_device(|device| {
        let mut values = vec![256.0; 2 * 3 * 9];
        values[3 * 9 + 10] = f32::NAN;
        let left = device.tensor(&values, &[2, 3, 9], F16).unwrap();
        let right = device.tensor(&[32.0; 2 * 9], &[2, 9, 1], F16).unwrap();
        let (product, later) = left.get(0).times(&right.get(0)).measured(F16).unwrap();
        assert_eq!((product.to_vec().unwrap(), later.get().unwrap().peak), (vec![f32::INFINITY; 3], 73_728.0));
        let (product, later) = left.times(&right).measured(F32).unwrap();
        assert_eq!(shown(product.to_vec().unwrap()), ["73728", "73728", "73728", "73728", "NaN", "73728"]);
        assert!(later.get().unwrap().peak.is_nan());
    });
}

#[test]
fn columns_are_summed() {
    on_each_device(|device| {
        let ones = device.tensor(&[1.0; 5000 * 3], &[5000, 3], BF16).unwrap();
        assert_eq!(ones.column_sums().unwrap().exact().unwrap().to_vec().unwrap(), [5000.0; 3]);
    });
}
