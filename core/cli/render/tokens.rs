use ckpt_audit_engine::{RowView, SequenceView, TokenView};
use ckpt_audit_sdk::text::count;
use comfy_table::{Attribute, CellAlignment, Color};

use super::{cell, finish, prose};

pub fn table(row: &RowView) -> String {
    if row.sequences.is_empty() {
        return prose([format!("Row {} gives no tokens. Its columns are: {}.", row.row, row.columns.join(", "))]);
    }
    row.sequences.iter().map(|sequence| sequence_table(row.row, sequence)).collect::<Vec<_>>().join("\n")
}

fn sequence_table(row: u64, sequence: &SequenceView) -> String {
    let mut table = super::table();
    let aligned = |at: usize, text: &str| {
        cell(text).set_alignment(if at < 2 { CellAlignment::Right } else { CellAlignment::Left })
    };
    table.set_header(
        ["#", "id", "token", "loss"]
            .iter()
            .enumerate()
            .map(|(at, header)| aligned(at, header).add_attribute(Attribute::Bold)),
    );
    for (position, token) in sequence.tokens.iter().enumerate() {
        let texts = [
            position.to_string(),
            token.id.to_string(),
            token.text.as_ref().map_or(String::new(), |text| format!("{text:?}")),
            marks(token),
        ];
        let cells = texts.iter().enumerate().map(|(at, text)| aligned(at, text));
        table.add_row(cells.map(|cell| if token.supervised { cell.fg(Color::Green) } else { cell }));
    }
    prose([heading(row, sequence)]) + &finish(table, 2)
}

pub(super) fn heading(row: u64, SequenceView { side, tokens }: &SequenceView) -> String {
    let side = if *side == "single" { String::new() } else { format!(", {side}") };
    let supervised = tokens.iter().filter(|token| token.supervised).count();
    format!("Row {row}{side}: {}, {supervised} supervised", count(tokens.len(), "token"))
}

pub(super) fn marks(token: &TokenView) -> String {
    let marks = [
        token.supervised.then(|| "supervised".to_owned()),
        token.label.filter(|&label| label != token.id).map(|label| format!("label {label}")),
        (!token.span.is_empty()).then(|| format!("span {}", token.span.join(" and "))),
        (!token.attended).then(|| "not attended".to_owned()),
        token.cut.then(|| "cut by max_length".to_owned()),
    ];
    marks.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
