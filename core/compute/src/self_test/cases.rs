//! The operations that a GPU is checked on. Products are of numbers whose sums are exact in any order, so that the
//! devices must agree to the bit.

use crate::Precision::{BF16, F16, F32};
use crate::formulas::Same;
use crate::unrounded::{blank_result, run};
use crate::{Device, Fate, Formula, Later, Library, Precision, Program, Result, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    Brief,
    Thorough,
}

pub struct Found {
    pub what: &'static str,
    pub values: Vec<f64>,
    pub is_exact: bool,
}

type Run<'a> = Box<dyn Fn(&Device) -> Result<Vec<Found>> + 'a>;

pub struct Case<'a> {
    pub name: String,
    pub run: Run<'a>,
}

const PRECISIONS: [Precision; 3] = [F32, F16, BF16];
/// Rows this far apart take 64-bit indices, whether those count bytes or values, signed or not.
const FAR: usize = 1 << 31;

/// `memory` is what the GPU has free.
pub fn all<'a>(libraries: [&'a Library; 2], effort: Effort, memory: u64) -> Vec<Case<'a>> {
    let is_thorough = effort == Effort::Thorough;
    let programs = || libraries.into_iter().flat_map(|library| &library.programs);
    let shapes: &[_] = if is_thorough { &[[1, 1, 1], [2, 3, 37], [1, 5, 2051], [3, 43, 130]] } else { &[[2, 2, 133]] };
    let mut cases = Vec::new();
    for program in programs() {
        for (at, &shape) in shapes.iter().enumerate() {
            // Totals are NaN once any value is, and then show little.
            let spoils = [false, true].into_iter().filter(|&it| it || program.fates().contains(&Fate::Total));
            cases.extend(spoils.map(|spoils| formula(&**program, shape, (at, spoils))));
        }
    }
    let sizes: &[_] = if is_thorough { &[[1, 1], [7, 133], [70, 515]] } else { &[[7, 133]] };
    cases.extend(sizes.iter().flat_map(|&size| PRECISIONS.map(|precision| rows(size, precision))));

    let orders = [[false, false], [false, true], [true, false], [true, true]];
    let pairs = [[F16, F16], [BF16, BF16], [F32, F32], [BF16, F16]];
    let sizes: &[_] = match effort {
        Effort::Brief => &[[1, 72, 136, 80]],
        Effort::Thorough => &[[1, 1, 1, 1], [3, 17, 9, 5], [2, 136, 200, 264], [1, 1160, 33, 130], [1, 5, 777, 131]],
    };
    for (at, (&size, (pair, order))) in product_of(sizes, &product_of(&pairs, &orders)).into_iter().enumerate() {
        let offsets: &[_] = if is_thorough { &[0, 3] } else { &[0] };
        // The tiled kernel takes every precision and order alike, so the brief test spares some.
        if is_thorough || pair[0] == pair[1] && pair[0] != F32 || order[0] == order[1] {
            cases.extend(offsets.iter().map(|&offset| product(size, *pair, order, (offset, PRECISIONS[at % 3]))));
        }
    }
    cases.push(product([2, 19, 600, 5], [F32, BF16], [false, true], (1, F16)));
    if is_thorough {
        cases.push(long_upload());
        cases.extend((memory > 5 * FAR as u64).then(far_rows));
    }
    cases
}

fn product_of<'a, A, B: Copy>(ones: &'a [A], others: &[B]) -> Vec<(&'a A, B)> {
    ones.iter().flat_map(|one| others.iter().map(move |&other| (one, other))).collect()
}

/// A number below `bound` that depends only on its place.
fn scattered(at: usize, seed: usize, bound: u64) -> f32 {
    let mixed =
        (at as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(seed as u64 * 0x1234_5677_9abc_def1 % 7919);
    (((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 33) % bound) as f32
}

/// A view that starts `offset` values into each of its rows.
fn view(
    device: &Device,
    shape: [usize; 3],
    offset: usize,
    to: Precision,
    value: impl Fn(usize) -> f32,
) -> Result<Tensor> {
    let padded = [shape[0], shape[1], shape[2] + offset];
    let values: Vec<_> = (0..padded.iter().product()).map(value).collect();
    Ok(device.tensor(&values, &padded, to)?.narrow(2, offset..padded[2]))
}

fn values(what: &'static str, tensor: &Tensor, is_exact: bool) -> Result<Found> {
    Ok(Found { what, values: tensor.to_vec()?.into_iter().map(f64::from).collect(), is_exact })
}

fn measure(later: &Later) -> Result<Found> {
    let figures = later.get()?;
    let values = vec![figures.peak.into(), figures.non_zero as f64, figures.lost as f64];
    Ok(Found { what: "peak and counts", values, is_exact: true })
}

/// Operands take turns at each precision, and at being whole, one value a row, and one row.
fn formula(program: &dyn Program, shape: [usize; 3], (turn, spoils): (usize, bool)) -> Case<'_> {
    const ODD: [f32; 8] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, -0.0, 1e-9, 1e-40, 7e4, -300.0];
    let run = move |device: &Device| {
        let operand = |place: usize| {
            let value = |at| match scattered(at, place, 16) as u8 {
                _ if spoils && place == turn % 2 && at % 5 == 2 && at < 5 * ODD.len() => ODD[at / 5],
                whole @ 0..4 => f32::from(whole),
                _ if place.is_multiple_of(2) && place > 0 => scattered(at, place + 9, 30_000) / 9973.0,
                _ => scattered(at, place + 9, 50_000) / 9973.0 - 2.0,
            };
            let [outer, rows, width] = shape;
            let own = [shape, [outer, rows, 1], [1, 1, width]][if place == 0 { 0 } else { (place + turn + 2) % 3 }];
            view(device, own, (turn + place) % 2, PRECISIONS[(turn + place) % 3], value)
        };
        let operands = (0..program.trace().operands()).map(operand).collect::<Result<Vec<_>>>()?;
        let kept = program.fates().iter().enumerate().filter(|(_, fate)| **fate != Fate::Total);
        let blank = |(at, &fate)| blank_result(fate, &operands[0], PRECISIONS[(turn + at + usize::from(spoils)) % 3]);
        let results = kept.map(|result| blank(result).map(Some)).collect::<Result<Vec<_>>>()?;
        let later = run(program, &operands, &results, program.fates()[0] == Fate::Each)?;

        let result = |(tensor, &fate)| values("result", tensor, fate != Fate::RowSum);
        let mut found = results.iter().flatten().zip(program.fates()).map(result).collect::<Result<Vec<_>>>()?;
        found.push(measure(&later)?);
        found.extend(later.get()?.totals.map(|total| Found { what: "total", values: vec![total], is_exact: false }));
        Ok(found)
    };
    Case { name: format!("{shape:?}{}", if spoils { " with NaN" } else { "" }), run: Box::new(run) }
}

fn rows([height, width]: [usize; 2], precision: Precision) -> Case<'static> {
    let run = move |device: &Device| {
        let value = |at| if at == 5 { f32::NAN } else { scattered(at, 0, 9973) / 77.0 };
        let table = view(device, [1, height, width], 0, precision, value)?.get(0);
        let places: Vec<_> =
            (0..2 * height + 1).map(|at| (at % 4 != 3).then(|| scattered(at, 1, height as u64) as usize)).collect();
        let gathered = table.gather(&places)?;
        let summed = view(device, [1, height + 1, width], 0, F16, value)?.get(0);
        gathered.scatter_add(&places, &summed)?;
        Ok(vec![values("gathered rows", &gathered, true)?, values("summed rows", &summed, true)?])
    };
    Case { name: format!("{height} rows of {width} {}", precision.name()), run: Box::new(run) }
}

fn product(
    [batches, rows, depth, columns]: [usize; 4],
    [left, right]: [Precision; 2],
    transposed: [bool; 2],
    (offset, to): (usize, Precision),
) -> Case<'static> {
    let run = move |device: &Device| {
        let operand = |side: usize, [down, across]: [usize; 2], precision: Precision| {
            // float32 gets more bits than TF32 or half precision would keep.
            let bound = if side == 0 && precision == F32 { 8191 } else { 5 };
            let value = |at| match at {
                40 if offset > 0 => [f32::NAN, f32::INFINITY][side],
                _ => scattered(at, side, bound) - (bound / 2) as f32,
            };
            match transposed[side] {
                true => Ok(view(device, [batches, across, down], offset, precision, value)?.t()),
                false => view(device, [batches, down, across], offset, precision, value),
            }
        };
        let (result, later) =
            operand(0, [rows, depth], left)?.times(&operand(1, [depth, columns], right)?).measured(to)?;
        Ok(vec![values("product", &result, true)?, measure(&later)?])
    };
    let describe = |precision: Precision, side: usize| {
        [precision.name(), ["", " transposed"][usize::from(transposed[side])]].concat()
    };
    let (left, right, to) = (describe(left, 0), describe(right, 1), to.name());
    let name =
        format!("{batches} x ({rows} x {depth} {left} times {depth} x {columns} {right}), at offset {offset}, to {to}");
    Case { name, run: Box::new(run) }
}

/// More than one pinned buffer holds, and then enough small uploads that each buffer is used again.
fn long_upload() -> Case<'static> {
    const COUNT: usize = (1 << 22) + 4099;
    let run = |device: &Device| {
        let mut tensors = vec![view(device, [1, 1, COUNT], 0, BF16, |at| (at % 251) as f32)?];
        for turn in 0..20 {
            tensors.push(view(device, [1, 1, 9], 0, F16, |at| (at + turn) as f32)?);
        }
        tensors.iter().map(|tensor| values("values", tensor, true)).collect()
    };
    Case { name: format!("an upload of {COUNT} values"), run: Box::new(run) }
}

fn far_rows() -> Case<'static> {
    const WIDTH: usize = 136;
    let run = |device: &Device| {
        // The CPU has the same rows close together.
        let apart = if device.is_gpu() { FAR } else { WIDTH };
        let mut far = device.blank(&[1, 2 * apart + WIDTH], F16)?.narrow(1, 0..WIDTH).repeat(0, 3);
        far.layout.strides[0] = apart;
        view(device, [1, 3, WIDTH], 0, F16, |at| scattered(at, 0, 5))?.get(0).copy_to(&far)?;
        let wide = Same {}.of([&far]).exact()?;
        let results = [far.times(&far.t()), far.t().times(&far), far.times(&wide.t()), wide.t().times(&far)];
        results.into_iter().map(|result| values("product", &result.exact()?, true)).collect()
    };
    Case { name: format!("3 rows of {WIDTH} that lie {FAR} values apart"), run: Box::new(run) }
}
