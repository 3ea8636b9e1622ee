//! Tensors as cells: a row for each kind, and a column for each layer.

use std::collections::{BTreeMap, BTreeSet};

use ckpt_audit_engine::figures::Group;
use ckpt_audit_sdk::Stats;
use ckpt_audit_sdk::text::{count, number, split_layer};
use maud::{Markup, html};

use super::plot::FLOAT16_MAX;

// Past these, cells are merged and never dropped, so that a model of any size gives a small page with every NaN on it.
const MOST_STACKS: usize = 8;
const MOST_ROWS: usize = 40;
const MOST_COLUMNS: usize = 128;
const MOST_LOOSE: usize = 24;
const MOST_COLUMN_LABELS: usize = 16;

type Named<'a> = &'a (String, Stats);
/// The layers of one stack, such as `model.layers.`: for each kind of tensor, its layers.
type Stack<'a> = BTreeMap<String, Vec<(u64, Named<'a>)>>;

/// One or more tensors, shown as the worst of them.
#[derive(Clone, Copy, Default)]
struct Cell<'a> {
    worst: Option<Named<'a>>,
    tensors: usize,
}

/// The powers of ten that the palest and the darkest cell stand for.
struct Shades(f64, f64);

pub fn has_alarm(group: &Group) -> bool {
    group.tensors.iter().any(|(_, stats)| stats.non_finite() > 0 || stats.max_abs() > FLOAT16_MAX)
}

pub fn draw(group: &Group) -> Markup {
    let (mut stacks, mut loose) = (BTreeMap::<&str, Stack>::new(), Vec::new());
    for tensor in &group.tensors {
        match split_layer(&tensor.0) {
            Some((stack, layer, kind)) => {
                stacks.entry(stack).or_default().entry(fold(kind)).or_default().push((layer, tensor))
            }
            None => loose.push(tensor),
        }
    }
    let mut stacks: Vec<_> = stacks.into_iter().collect();
    stacks.sort_by_key(|(_, stack)| std::cmp::Reverse(stack.values().map(Vec::len).sum::<usize>()));
    let surplus = stacks.split_off(stacks.len().min(MOST_STACKS));
    loose.extend(surplus.into_iter().flat_map(|(_, stack)| stack.into_values().flatten()).map(|(_, tensor)| tensor));
    if loose.len() > MOST_LOOSE {
        loose.sort_by(|a, b| badness(b).total_cmp(&badness(a)));
    }

    let shades = Shades::of(group);
    let (named, rest) = loose.split_at(loose.len().min(MOST_LOOSE));
    html! {
        @for (name, stack) in stacks { (grid(name, stack, &shades)) }
        ul.loose {
            @for tensor in named { li { (shades.paint(Cell::of([*tensor]))) code { (tensor.0) } } }
            @if !rest.is_empty() { li { (shades.paint(Cell::of(rest.iter().copied()))) (count(rest.len(), "more tensor")) } }
        }
        p.legend {
            @if shaded(group).next().is_some() { (number(10f64.powf(shades.0))) i.ramp {} (number(10f64.powf(shades.1))) }
            i.zero {} "all zero" i.huge {} "beyond float16" i.broken {} "NaN or infinite"
        }
    }
}

/// Numbers after the layer's, such as an expert's, become `*`.
fn fold(kind: &str) -> String {
    let parts = kind.split(['.', '/']).filter(|part| !part.is_empty());
    parts.map(|part| if part.parse::<u64>().is_ok() { "*" } else { part }).collect::<Vec<_>>().join(".")
}

fn badness((_, stats): Named) -> f64 {
    if stats.non_finite() > 0 { f64::INFINITY } else { stats.max_abs() }
}

/// The magnitudes that get a shade. What is beyond float16 has its own colour, or it would leave every other cell pale.
fn shaded(group: &Group) -> impl Iterator<Item = f64> {
    group.tensors.iter().map(badness).filter(|peak| *peak > 0.0 && *peak <= FLOAT16_MAX)
}

fn grid(name: &str, stack: Stack, shades: &Shades) -> Markup {
    let layers: Vec<_> =
        stack.values().flatten().map(|(layer, _)| *layer).collect::<BTreeSet<_>>().into_iter().collect();
    let layers_a_column = layers.len().div_ceil(MOST_COLUMNS);
    let firsts: Vec<_> = layers.iter().step_by(layers_a_column).collect();
    let mut rows: Vec<_> = stack.into_iter().collect();
    if rows.len() > MOST_ROWS {
        let rest = rows.split_off(MOST_ROWS - 1);
        rows.push((count(rest.len(), "more kind"), rest.into_iter().flat_map(|(_, tensors)| tensors).collect()));
    }
    let cells = |tensors: &[(u64, Named<'_>)]| {
        let mut columns = vec![Vec::new(); firsts.len()];
        for (layer, tensor) in tensors {
            columns[layers.partition_point(|other| other < layer) / layers_a_column].push(*tensor);
        }
        html! { @for column in columns { (shades.paint(Cell::of(column))) } }
    };
    let label_every = firsts.len().div_ceil(MOST_COLUMN_LABELS);
    html! {
        .heat style={ "--columns:" (firsts.len()) } {
            b { (name) "N" }
            @for (at, layer) in firsts.iter().enumerate() { small { @if at % label_every == 0 { (layer) } } }
            @for (kind, tensors) in &rows { code title=(kind) { (kind) } (cells(tensors)) }
        }
    }
}

impl<'a> Cell<'a> {
    fn of(tensors: impl IntoIterator<Item = Named<'a>>) -> Self {
        tensors.into_iter().fold(Self::default(), |cell, tensor| Self {
            worst: cell.worst.filter(|worst| badness(worst) >= badness(tensor)).or(Some(tensor)),
            tensors: cell.tensors + 1,
        })
    }
}

impl Shades {
    fn of(group: &Group) -> Self {
        let peaks = shaded(group);
        let (low, high) =
            peaks.map(f64::log10).map(|it| (it, it)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
        Self(low.min(high - 1.0), high)
    }

    fn paint(&self, cell: Cell) -> Markup {
        let Some((name, stats)) = cell.worst else { return html! { i.absent {} } };
        let (class, shade) = match stats.max_abs() {
            _ if stats.non_finite() > 0 => (Some("broken"), None),
            0.0 => (Some("zero"), None),
            peak if peak > FLOAT16_MAX => (Some("huge"), None),
            peak => (None, Some(format!("--shade:{:.0}%", 100.0 * (peak.log10() - self.0) / (self.1 - self.0)))),
        };
        let facts = [
            (stats.nan > 0).then(|| count(stats.nan, "NaN value")),
            (stats.inf() > 0).then(|| count(stats.inf(), "infinite value")),
            (stats.finite > 0).then(|| format!("largest {}, rms {}", number(stats.max_abs()), number(stats.rms))),
            (cell.tensors > 1).then(|| format!("the worst of {}", count(cell.tensors, "tensor"))),
        ];
        html! { i class=[class] style=[shade] title={ (name) ": " (facts.into_iter().flatten().collect::<Vec<_>>().join("; ")) } {} }
    }
}
