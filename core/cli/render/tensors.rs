use ckpt_audit_engine::{Inspection, TensorRow};
use ckpt_audit_sdk::text::{count, grouped, number};
use comfy_table::{Attribute, Cell, CellAlignment, Color};

use super::{cell, finish, printable, prose};

const HEADERS: [&str; 10] = ["name", "dtype", "shape", "nan", "inf", "zeros", "min", "max", "mean", "rms"];
/// What a narrow terminal loses, in order. JSON always has them.
const EXPENDABLE: [&str; 5] = ["mean", "zeros", "rms", "min", "shape"];
const NARROWEST_NAME: usize = 40;

pub fn table(inspection: &Inspection) -> String {
    let files = inspection.tensors.chunk_by(|a, b| a.file == b.file);
    let mut sections: Vec<_> = files
        .map(|rows| prose([format!("{}: {}", rows[0].file, count(rows.len(), "tensor"))]) + &file_table(rows))
        .collect();
    if inspection.tensors.is_empty() && inspection.errors.is_empty() {
        sections.push("No tensors.\n".to_owned());
    }
    if !inspection.skipped.is_empty() {
        sections.push(prose(inspection.skipped.iter().map(|skipped| format!("Not read: {}", skipped.reason))));
    }
    sections.join("\n")
}

fn file_table(rows: &[TensorRow]) -> String {
    let mut table = super::table();
    let texts: Vec<_> = rows.iter().map(texts).collect();
    let widths: Vec<_> = (0..HEADERS.len())
        .map(|at| texts.iter().map(|row| row[at].len()).fold(HEADERS[at].len(), usize::max) + 2)
        .collect();
    let mut shown: Vec<_> = (0..HEADERS.len()).collect();
    for header in EXPENDABLE {
        let needed = widths[0].min(NARROWEST_NAME) + shown[1..].iter().map(|&at| widths[at]).sum::<usize>() - 2;
        if table.width().is_some_and(|width| needed > usize::from(width)) {
            shown.retain(|&at| HEADERS[at] != header);
        }
    }

    let align = |at: usize, cell: Cell| if at > 2 { cell.set_alignment(CellAlignment::Right) } else { cell };
    table.set_header(shown.iter().map(|&at| align(at, cell(HEADERS[at]).add_attribute(Attribute::Bold))));
    for row in &texts {
        table.add_row(shown.iter().map(|&at| match (HEADERS[at], align(at, Cell::new(&row[at]))) {
            ("nan" | "inf", cell) if !matches!(row[at].as_str(), "0" | "-") => cell.fg(Color::Red),
            (_, cell) => cell,
        }));
    }
    finish(table, 0)
}

fn texts(row: &TensorRow) -> [String; HEADERS.len()] {
    let [nan, inf, zeros] = [row.nan, row.inf, row.zeros].map(|count| count.map_or("-".to_owned(), grouped));
    let [min, max, mean, rms] = [row.min, row.max, row.mean, row.rms].map(|value| value.map_or("-".to_owned(), number));
    let unsaid = row.parameter.as_ref().filter(|parameter| !row.name.contains(&format!("/{parameter}/")));
    let name = unsaid.map_or(row.name.clone(), |parameter| format!("{} ({parameter})", row.name));
    [printable(&name), row.dtype.to_owned(), format!("{:?}", row.shape), nan, inf, zeros, min, max, mean, rms]
}
