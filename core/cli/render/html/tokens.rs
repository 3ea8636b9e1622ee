use ckpt_audit_engine::{RowView, TokenView};
use ckpt_audit_sdk::text::count;
use maud::{Markup, html};

use crate::render::tokens::{heading, marks};

/// A longer sequence is shown by its two ends.
const MOST_TOKENS: usize = 4096;

pub fn section(row: &RowView) -> Markup {
    html! {
        section #tokens {
            h2 { "What the loss counts" }
            @if row.sequences.is_empty() { p { "Row " (row.row) " gives no tokens." } }
            @for sequence in &row.sequences {
                @let (head, rest) = sequence.tokens.split_at(sequence.tokens.len().min(MOST_TOKENS / 2));
                @let (middle, tail) = rest.split_at(rest.len().saturating_sub(MOST_TOKENS / 2));
                h3 { (heading(row.row, sequence)) }
                p.tokens {
                    @for it in head { (token(it)) }
                    @if !middle.is_empty() { em { (count(middle.len(), "token")) " left out" } }
                    @for it in tail { (token(it)) }
                }
            }
            p.tokens.legend {
                span.supervised { "supervised" } span { "context" } span.masked { "not attended" } span.cut { "cut by max_length" }
            }
        }
    }
}

fn token(token: &TokenView) -> Markup {
    html! {
        span.supervised[token.supervised].masked[!token.attended].cut[token.cut] title={ "id " (token.id) " " (marks(token)) } {
            (token.text.as_ref().map_or(token.id.to_string(), |text| text.replace('\n', "\\n")))
        }
    }
}
