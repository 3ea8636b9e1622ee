//! JSON as Python writes it, with bare `NaN` and `Infinity`.

use std::path::Path;

use ckpt_audit_sdk::Value;
use jiter::{JsonErrorType, JsonValue};

use crate::{Checkpoint, Fault, Format, text};

/// Reads a JSON file that accompanies a checkpoint, such as `config.json`.
pub fn open(path: &Path) -> Checkpoint {
    Checkpoint::read_with(path, |file, checkpoint| {
        checkpoint.format = Format::Json;
        checkpoint.metadata = parse(&text::read(file)?)?;
        Ok(())
    })
}

pub fn parse(text: &str) -> Result<Value, Fault> {
    use JsonErrorType::*;
    JsonValue::parse(text.as_bytes(), true).map(|json| convert(&json)).map_err(|error| {
        let line = error.get_position(text.as_bytes()).line;
        match error.error_type {
            _ if text.trim().is_empty() => Fault::truncated(0, "it is empty"),
            EofWhileParsingList | EofWhileParsingObject | EofWhileParsingString | EofWhileParsingValue => {
                Fault::truncated(0, format!("its JSON breaks off at line {line}"))
            }
            cause => Fault::malformed(format!("line {line} is not valid JSON: {cause}")),
        }
    })
}

pub fn convert(json: &JsonValue) -> Value {
    match json {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(flag) => Value::Bool(*flag),
        JsonValue::Int(integer) => Value::Int(*integer),
        JsonValue::BigInt(integer) => Value::Float(integer.to_string().parse().unwrap_or(f64::NAN)),
        JsonValue::Float(number) => Value::Float(*number),
        JsonValue::Str(text) => text.as_ref().into(),
        JsonValue::Array(items) => Value::List(items.iter().map(convert).collect()),
        JsonValue::Object(entries) => Value::map(entries.iter().map(|(key, value)| (key.as_ref(), convert(value)))),
    }
}
