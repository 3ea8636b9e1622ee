use ckpt_audit_engine::{RowView, TokenView};
use ckpt_audit_sdk::text::count;
use maud::{Markup, html};

use crate::render::tokens::{heading, marks};

/// A longer sequence is shown by its two ends.
const MOST_TOKENS: usize = 4096;

pub fn section(row: &RowView, shows_text: bool) -> Markup {
    let spell = if shows_text { spelled } else { counted };
    html! {
        section #tokens {
            h2 { "What the loss counts" }
            @if row.sequences.is_empty() { p { "Row " (row.row) " gives no tokens." } }
            @for sequence in &row.sequences {
                h3 { (heading(row.row, sequence)) }
                p.tokens { (spell(&sequence.tokens)) }
            }
            p.tokens.legend {
                span.supervised { "supervised" } span { "context" } span.masked { "not attended" } span.cut { "cut by max_length" }
            }
            @if !shows_text { p.quiet { "The row's text is left out. " code { "--show-rows" } " puts it in." } }
        }
    }
}

fn spelled(tokens: &[TokenView]) -> Markup {
    let (head, rest) = tokens.split_at(tokens.len().min(MOST_TOKENS / 2));
    let (middle, tail) = rest.split_at(rest.len().saturating_sub(MOST_TOKENS / 2));
    let token = |it: &TokenView| {
        let text = it.text.as_ref().map_or(it.id.to_string(), |text| text.replace('\n', "\\n"));
        styled(it, &text, Some(format!("id {} {}", it.id, marks(it))))
    };
    html! {
        @for it in head { (token(it)) }
        @if !middle.is_empty() { em { (count(middle.len(), "token")) " left out" } }
        @for it in tail { (token(it)) }
    }
}

/// The mask alone, as the length of each run. Ids would give the text away.
fn counted(tokens: &[TokenView]) -> Markup {
    let kind = |it: &TokenView| (it.supervised, it.attended, it.cut);
    let mut runs = tokens.chunk_by(|a, b| kind(a) == kind(b));
    html! {
        @for run in runs.by_ref().take(MOST_TOKENS) { (styled(&run[0], &count(run.len(), "token"), None)) }
        @if let rest @ 1.. = runs.flatten().count() { em { (count(rest, "token")) " left out" } }
    }
}

fn styled(token: &TokenView, text: &str, title: Option<String>) -> Markup {
    html! { span.supervised[token.supervised].masked[!token.attended].cut[token.cut] title=[title] { (text) } }
}
