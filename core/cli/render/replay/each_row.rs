//! What `--rows all` found.

use ckpt_audit_engine::Replayed;
use ckpt_audit_engine::replayed::{RowFigures, Run};
use ckpt_audit_sdk::text::{count, grouped, list, number, percent};

use super::{FLOAT16_MAX, loss};

/// How many rows each ranking shows. JSON has them all.
const SHOWN: usize = 5;

type Measure = fn(&RowFigures) -> Option<f64>;

const MEASURES: [(&str, Measure); 3] = [
    ("highest loss", |row| row.loss.known()),
    ("largest gradient", |row| row.grad_norm.known()),
    ("nearest overflow", |row| Some(row.nearest_overflow.as_ref()?.share_of_range.0)),
];

/// For each measure, a table's headings and the finite rows that lead it.
pub fn rankings(replayed: &Replayed) -> Vec<([&'static str; 5], Vec<[String; 5]>)> {
    let finite = || replayed.each_row.iter().flatten().filter(|row| row.first_non_finite.is_none());
    let ranking = |(name, measure): (&'static str, Measure)| {
        let mut rows: Vec<_> = finite().filter_map(|row| Some((measure(row)?, row))).collect();
        rows.sort_by(|one, other| other.0.total_cmp(&one.0));
        let leading: Vec<_> = rows.iter().take(SHOWN).map(|(_, row)| cells(row)).collect();
        (!leading.is_empty())
            .then_some(([name, "tokens", "loss", "gradient norm", "peak, of float16's range"], leading))
    };
    MEASURES.into_iter().filter_map(ranking).collect()
}

fn cells(row: &RowFigures) -> [String; 5] {
    let peak = row.nearest_overflow.as_ref().map(|it| format!("{} at {}", percent(it.peak.0 / FLOAT16_MAX), it.site));
    [
        format!("row {}", row.row),
        grouped(row.tokens as u64),
        row.loss.known().map(loss).unwrap_or_default(),
        row.grad_norm.known().map(number).unwrap_or_default(),
        peak.unwrap_or_default(),
    ]
}

pub fn sentences(all: &[RowFigures], total: u64, run: &Run) -> Vec<String> {
    let numbers =
        |is_meant: fn(&RowFigures) -> bool| all.iter().filter(|row| is_meant(row)).map(|it| it.row).collect::<Vec<_>>();
    let (broken, empty) = (numbers(|row| row.first_non_finite.is_some()), numbers(|row| row.loss.known().is_none()));
    let (ran, device) =
        (format!("{} of {}", grouped(all.len() as u64), count(total, "row")), run.device.to_uppercase());
    let mut lines = vec![format!("{ran} ran forward and backward, each by itself and with no update, on {device}.")];
    lines.push(match broken.len() {
        0 => "All are finite.".to_owned(),
        some => format!(
            "Not finite: {} ({}). Search for a fix with --rows {}.",
            count(some, "row"),
            list(&broken, 20),
            broken[0]
        ),
    });
    lines.extend(
        (!empty.is_empty()).then(|| format!("With no label: {} ({}).", count(empty.len(), "row"), list(&empty, 20))),
    );
    lines
}
