//! The `tojson` filter of transformers, which is Python's `json.dumps`. Jinja's own escapes HTML and spaces otherwise.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, Value};

use super::template::failure;

const MOST_DEPTH: usize = 256;
const MOST_INDENT: usize = 64;

struct Writer {
    out: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
}

pub fn tojson(value: Value, ensure_ascii: Option<Value>, options: Kwargs) -> Result<String, Error> {
    let option = |name| options.get::<Option<Value>>(name).map(|value| value.filter(|value| !value.is_none()));
    let indent = option("indent")?.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(MOST_INDENT)),
        None => indent.to_string(),
    });
    let (comma, colon) = match option("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ensure_ascii = option("ensure_ascii")?.or(ensure_ascii).is_some_and(|flag| flag.is_true());
    let sort_keys = option("sort_keys")?.is_some_and(|flag| flag.is_true());
    options.assert_all_used()?;
    let mut writer = Writer { out: String::new(), ensure_ascii, sort_keys, indent, comma, colon };
    writer.value(&value, 0)?;
    Ok(writer.out)
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            _ if depth > MOST_DEPTH => {
                return Err(failure("tojson was given a value that nests too deeply".to_owned()));
            }
            ValueKind::None => self.out += "null",
            ValueKind::Bool => self.out += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if value.is_integer() => self.out += &value.to_string(),
            ValueKind::Number => self.out += &python_float(f64::try_from(value.clone())?),
            ValueKind::String => self.string(&value.to_string()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.container(value, depth)?,
            kind => return Err(failure(format!("tojson was given a value that is {kind}"))),
        }
        Ok(())
    }

    fn container(&mut self, container: &Value, depth: usize) -> Result<(), Error> {
        let is_map = container.kind() == ValueKind::Map;
        let mut items: Vec<_> = container.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.out.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.out += &self.comma;
            }
            self.new_line(depth + 1);
            if is_map {
                self.string(&item.to_string());
                self.out += &self.colon;
                self.value(&container.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.out.push('\n');
            self.out += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                self.out.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.out.push(character);
            }
        }
    }
}

/// Rust and Python choose the same digits and notation, but Python's exponent has a sign and two digits.
pub fn python_float(number: f64) -> String {
    let text = format!("{number:?}").replace("inf", "Infinity");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
