//! `audit plugins` and `audit explain`.

use ckpt_audit_engine::{Catalogue, RuleEntry};
use ckpt_audit_sdk::Value;
use comfy_table::Attribute;

use super::{cell, finish, prose, table};

pub fn listing(catalogue: &Catalogue) -> String {
    let mut table = table();
    for plugin in &catalogue.plugins {
        if !table.is_empty() {
            table.add_row(["", ""]);
        }
        let about = format!("{} ({})", plugin.summary, plugin.library.as_deref().unwrap_or("built in"));
        let heading = [format!("{} {}", plugin.name, plugin.version), about];
        table.add_row(heading.map(|text| cell(text).add_attribute(Attribute::Bold)));
        table.add_rows(plugin.rules.iter().map(|rule| [cell(format!("  {}", rule.parts().1)), cell(&rule.summary)]));
    }
    finish(table, 1)
}

pub fn explain(rules: &[&RuleEntry]) -> String {
    rules.iter().map(|rule| page(rule)).collect::<Vec<_>>().join("\n")
}

fn page(rule: &RuleEntry) -> String {
    let title = format!("{}: {}", rule.rule, rule.summary);
    let text = prose([title.as_str(), ""].into_iter().chain(rule.explanation.lines()));
    if rule.options.is_empty() {
        return text;
    }
    let mut table = table();
    table.add_rows(
        rule.options.iter().map(|it| [cell(format!("  {} = {}", it.name, as_toml(&it.default.0))), cell(&it.summary)]),
    );
    [text, prose([format!("Options, for [rules.{:?}] in audit.toml:", rule.rule)]) + &finish(table, 1)].join("\n")
}

fn as_toml(value: &Value) -> String {
    match value {
        Value::Text(text) => format!("{text:?}"),
        Value::List(items) => format!("[{}]", items.iter().map(as_toml).collect::<Vec<_>>().join(", ")),
        other => other.to_string(),
    }
}
