use super::{PRECISIONS, on_each_device, shown, wave};
use crate::Precision::{BF16, F16, F32};
use crate::formulas::{Dots, Exponentials, Product, RowMaxima, RowSums, Scale, Sum};
use crate::{Error, Formula, Tensor, Values};

const SIZES: [[usize; 2]; 6] = [[1, 1], [3, 1], [6, 5], [6, 16], [300, 37], [3, 40_001]];

#[test]
fn operands_are_broadcast_and_results_rounded() {
    on_each_device(|device| {
        for (turn, [rows, width]) in SIZES.into_iter().enumerate() {
            let [whole, to] = [PRECISIONS[turn % 3], PRECISIONS[turn / 2]];
            let (x, xs) = wave(device, [rows, width], turn, whole);
            let [(row, of_row), (column, of_column)] = [[1, width], [rows, 1]].map(|size| wave(device, size, 1, F16));
            let sums = Sum {}.of([&Product {}.of([&x, &row]).exact().unwrap(), &column]).rounded(to).unwrap();
            let wanted = xs.iter().enumerate().map(|(at, x)| to.round(x * of_row[at % width] + of_column[at / width]));
            assert!(sums.to_vec().unwrap().into_iter().eq(wanted), "{rows} x {width}");
        }
    });
}

#[test]
fn views_are_copied_from_and_into() {
    on_each_device(|device| {
        let (x, xs) = wave(device, [6, 35], 3, BF16);
        let turned = x.reshape(&[2, 3, 5, 7]).unwrap().transpose(1, 3);
        let place = |at: usize| at / 105 * 105 + at % 3 * 35 + at / 3 % 5 * 7 + at / 15 % 7;
        assert!(turned.to_vec().unwrap().into_iter().eq((0..210).map(|at| xs[place(at)])));

        let target = device.zeros(&[37, 8], F32).unwrap();
        let inside = target.narrow(0, 1..36).narrow(1, 1..7).t();
        x.copy_to(&inside).unwrap();
        Sum {}.of([&inside, &x]).round_into(&inside).unwrap();
        let wanted = (0..37 * 8).map(|at| match (at / 8, at % 8) {
            (row @ 1..36, column @ 1..7) => 2.0 * xs[(column - 1) * 35 + row - 1],
            _ => 0.0,
        });
        assert!(target.to_vec().unwrap().into_iter().eq(wanted));
        let joined = Tensor::join(&[x.narrow(1, 0..9), x.narrow(1, 9..9), x.narrow(1, 9..35)], 1).unwrap();
        assert_eq!(joined.to_vec().unwrap(), xs);
    });
}

#[test]
fn rows_and_totals_are_summed_and_the_same_each_time() {
    on_each_device(|device| {
        for [rows, width] in SIZES {
            let (x, xs) = wave(device, [rows, width], 1, F32);
            let largest = RowMaxima {}.of([&x]).exact().unwrap();
            let [_, totals] = Exponentials {}.all([&x, &largest], F32).unwrap();
            for ((row, largest), total) in xs.chunks(width).zip(largest.to_vec().unwrap()).zip(totals.to_vec().unwrap())
            {
                assert_eq!(largest, row.iter().copied().fold(f32::MIN, f32::max));
                let wanted: f64 = row.iter().map(|&x| f64::from(x - largest).exp()).sum();
                assert!((f64::from(total) / wanted - 1.0).abs() < 1e-5, "{rows} x {width}");
            }
            let [once, again] = [(); 2].map(|()| Dots { by: 2.0 }.totals([&x, &x]).unwrap().get().unwrap().totals);
            let squares: f64 = xs.iter().map(|&x| 4.0 * f64::from(x).powi(2)).sum();
            assert!((once[2] / squares - 1.0).abs() < 1e-6 && once == again, "{rows} x {width}");
        }
    });
}

#[test]
fn a_sum_keeps_nan_and_a_maximum_drops_it() {
    on_each_device(|device| {
        let x = device.tensor(&[1.0, f32::NAN, -2.0, -1.0, f32::NEG_INFINITY, -3.0], &[2, 3], F16).unwrap();
        assert_eq!(shown(RowSums {}.of([&x]).exact().unwrap().to_vec().unwrap()), ["NaN", "-inf"]);
        assert_eq!(RowMaxima {}.of([&x]).exact().unwrap().to_vec().unwrap(), [1.0, -1.0]);
    });
}

#[test]
fn a_result_is_measured_before_it_is_rounded() {
    on_each_device(|device| {
        for (odd, peak) in [(-7e4, "140000"), (f32::NEG_INFINITY, "inf"), (f32::NAN, "NaN")] {
            let mut values = [1.0, 0.0, 1e-9].repeat(1001);
            values[3000] = odd;
            let x = device.tensor(&values, &[3003], F32).unwrap();
            let (stored, later) = Scale { by: 2.0 }.of([&x]).measured(F16).unwrap();
            let figures = later.get().unwrap();
            assert_eq!((figures.peak.to_string().as_str(), figures.non_zero, figures.lost), (peak, 2002, 1001));
            assert!(!stored.measure().unwrap().get().unwrap().peak.is_finite());
        }
    });
}

#[test]
fn figures_outlast_a_full_ledger() {
    on_each_device(|device| {
        let (x, xs) = wave(device, [17_000, 1], 0, F32);
        let all: Vec<_> = (0..xs.len()).map(|row| x.get(row).measure().unwrap()).collect();
        assert!(all.iter().map(|later| later.get().unwrap().peak).eq(xs.iter().map(|x| x.abs())));
    });
}

#[test]
fn scalars_and_empty_tensors_are_tensors() {
    on_each_device(|device| {
        for shape in [&[][..], &[0], &[4, 0]] {
            let x = device.full(shape, -3.0).unwrap();
            assert_eq!(x.to_vec().unwrap(), vec![-3.0; x.count()]);
            assert_eq!(x.measure().unwrap().get().unwrap().peak, 3.0 * x.count() as f32);
        }
    });
}

#[test]
fn stored_bytes_are_cast_as_they_arrive_and_a_failed_read_is_reported() {
    on_each_device(|device| {
        let value = |at: usize| (at % 256) as f32 * 512.0;
        let floats = |first, out: &mut [f32]| {
            (first..).zip(out).for_each(|(at, out)| *out = value(at));
            Ok(())
        };
        let bytes = |first, out: &mut [u8]| {
            let halves = (first..).map(|at| half::bf16::from_f32(value(at)).to_le_bytes());
            out.as_chunks_mut().0.iter_mut().zip(halves).for_each(|(out, half)| *out = half);
            Ok(())
        };
        for precision in PRECISIONS {
            let tensor =
                device.upload(&Values { floats: &floats, stored: Some((BF16, &bytes)) }, &[600_001], precision);
            assert!(
                tensor.unwrap().to_vec().unwrap().into_iter().eq((0..600_001).map(|at| precision.round(value(at))))
            );
        }
        let failed = device.upload(&Values { floats: &|_, _| Err("gone".into()), stored: None }, &[3], F32);
        assert!(matches!(failed, Err(Error::Read(why)) if why == "gone"));
    });
}

#[test]
fn rows_are_gathered_and_added_back() {
    on_each_device(|device| {
        let (table, values) = wave(device, [5, 131], 1, F16);
        let places = [Some(4), None, Some(0), Some(4), Some(4)];
        let rows = table.gather(&places).unwrap();
        let row = |place: Option<usize>| place.map_or(vec![0.0; 131], |row| values[row * 131..][..131].to_vec());
        assert_eq!(rows.to_vec().unwrap(), places.map(row).concat());
        let (sums, counts) = (device.full(&[5, 131], 1.0).unwrap(), [1.0, 0.0, 0.0, 0.0, 3.0]);
        rows.scatter_add(&places, &sums).unwrap();
        let wanted = values.iter().enumerate().map(|(at, value)| 1.0 + value * counts[at / 131]);
        assert!(sums.to_vec().unwrap().into_iter().eq(wanted));
    });
}
