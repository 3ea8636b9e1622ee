use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Lines, Mistake, Node};

pub(super) fn parse(text: &str) -> Result<Node, Mistake> {
    let lines = Lines::new(text);
    match DeTable::parse(text) {
        Ok(root) => Ok(section(1, root.get_ref(), &lines)),
        Err(error) => Err((
            lines.of(error.span().unwrap_or_default().start),
            format!("this is not valid TOML: {}", error.message()),
        )),
    }
}

fn section(line: usize, table: &DeTable, lines: &Lines) -> Node {
    Node::section(line, table.iter().map(|(key, value)| (key.get_ref().to_string(), convert(value, lines))).collect())
}

fn convert(value: &Spanned<DeValue>, lines: &Lines) -> Node {
    let line = lines.of(value.span().start);
    match value.get_ref() {
        DeValue::String(text) => Node::leaf(line, text.as_ref()),
        DeValue::Integer(integer) => Node::leaf(line, i64::from_str_radix(integer.as_str(), integer.radix()).ok()),
        DeValue::Float(number) => Node::leaf(line, number.as_str()),
        DeValue::Boolean(flag) => Node::leaf(line, *flag),
        DeValue::Datetime(_) => Node::default(),
        DeValue::Array(items) => Node::list(line, items.iter().map(|item| convert(item, lines))),
        DeValue::Table(table) => section(line, table, lines),
    }
}
