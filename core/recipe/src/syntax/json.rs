//! JSON, with the comments and trailing commas that people add.

use jsonc_parser::ast::Value as Json;
use jsonc_parser::common::Ranged;

use super::{Lines, Mistake, Node};

pub(super) fn parse(text: &str) -> Result<Node, Mistake> {
    match jsonc_parser::parse_to_ast(text, &Default::default(), &Default::default()) {
        Ok(parsed) => Ok(parsed.value.map(|json| convert(&json, &Lines::new(text))).unwrap_or_default()),
        // Python writes a bare `NaN` or `Infinity`, which only the checkpoints' JSON reader takes.
        Err(error) => match ckpt_audit_formats::json::parse(text) {
            Ok(value) => Ok(Node::from_value(&value)),
            Err(_) => Err((error.line_display(), format!("this is not valid JSON: {}", error.kind()))),
        },
    }
}

fn convert(json: &Json, lines: &Lines) -> Node {
    let line = lines.of(json.start());
    match json {
        Json::StringLit(text) => Node::leaf(line, text.value.as_ref()),
        Json::NumberLit(number) => Node::leaf(line, number.value),
        Json::BooleanLit(flag) => Node::leaf(line, flag.value),
        Json::NullKeyword(_) => Node::default(),
        Json::Array(array) => Node::list(line, array.elements.iter().map(|item| convert(item, lines))),
        Json::Object(object) => {
            let children =
                object.properties.iter().map(|entry| (entry.name.as_str().to_owned(), convert(&entry.value, lines)));
            Node::section(line, children.collect())
        }
    }
}
