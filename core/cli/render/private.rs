//! What a report must not give away: credentials, and the text of training rows.

use std::borrow::Cow;

use ckpt_audit_engine::credentials::{HIDDEN, is_named, redact};
use ckpt_audit_engine::{Finding, Report};
use ckpt_audit_sdk::Value;

/// Its `rows` are places in a batch, and what it quotes is code.
const CITES_NO_ROW: &str = "nan-scan/first-non-finite";
const WITHHELD: &str = "\"...\"";

/// Takes the text of rows out of the findings, and of the evidence whatever is named as a credential.
pub fn withhold(report: &mut Report, shows_rows: bool) {
    for finding in report.findings.iter_mut().chain(report.allowed.iter_mut().map(|it| &mut it.finding)) {
        hide_texts(&mut finding.evidence.0, &|key| is_named(key).then_some(HIDDEN), None);
        if !shows_rows && finding.evidence.0.has("rows") && finding.rule != CITES_NO_ROW {
            withhold_rows(finding);
        }
    }
}

/// A rule puts what it cites of a row in double quotes. The row may hold more, so all between the outermost goes.
fn withhold_rows(Finding { message, evidence, .. }: &mut Finding) {
    if let Some((first, last)) = message.find('"').zip(message.rfind('"')).filter(|(first, last)| first < last) {
        message.replace_range(first..=last, WITHHELD);
    }
    hide_texts(&mut evidence.0, &|key| (key != "columns").then_some(WITHHELD), None);
}

/// Replaces each text that lies under a key for which `stand_in` has one.
fn hide_texts(value: &mut Value, stand_in: &impl Fn(&str) -> Option<&'static str>, here: Option<&'static str>) {
    match value {
        Value::Text(text) if let Some(hidden) = here => *text = hidden.to_owned(),
        Value::List(items) => items.iter_mut().for_each(|item| hide_texts(item, stand_in, here)),
        Value::Map(entries) => {
            entries.iter_mut().for_each(|(key, item)| hide_texts(item, stand_in, here.or_else(|| stand_in(key))))
        }
        _ => {}
    }
}

/// A JSON document with no credential in any of its strings.
pub fn redact_json(document: &str) -> String {
    let (mut safe, mut rest) = (String::with_capacity(document.len()), document);
    while let Some(start) = rest.find('"') {
        let mut strings = serde_json::Deserializer::from_str(&rest[start..]).into_iter::<String>();
        let text = strings.next().and_then(Result::ok).expect("a quote outside a string begins one");
        safe += &rest[..start];
        safe += &serde_json::Value::from(redact(&text)).to_string();
        rest = &rest[start + strings.byte_offset()..];
    }
    safe + rest
}

/// The same for the texts and attributes of a page, in which `<`, `>` and `"` are only ever markup.
pub fn redact_markup(page: &str) -> String {
    let is_markup = |c| matches!(c, '<' | '>' | '"');
    let mut safe = String::with_capacity(page.len());
    for piece in page.split_inclusive(is_markup) {
        let (escaped, end) = piece.split_at(piece.trim_end_matches(is_markup).len());
        match redact(&quick_xml::escape::unescape(escaped).unwrap_or(escaped.into())) {
            Cow::Borrowed(_) => safe += escaped,
            Cow::Owned(text) => safe += &quick_xml::escape::escape(text),
        }
        safe += end;
    }
    safe
}
