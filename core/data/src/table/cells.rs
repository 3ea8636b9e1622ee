//! One row of Arrow columns, as the record that the same row in JSON gives.

use arrow_array::cast::AsArray;
use arrow_array::types::{Float16Type, Float32Type, Float64Type};
use arrow_array::{Array, ArrayRef, RecordBatch, downcast_dictionary_array, downcast_integer_array};
use arrow_schema::{DataType, Field};
use ckpt_audit_formats::json;
use ckpt_audit_sdk::Value;

use crate::limits::ROW_BYTES;
use crate::record::{Record, holds_tokens};

/// The bytes of a batch's own values. Its buffers may be slices of larger ones.
pub fn size_of(batch: &RecordBatch) -> usize {
    batch.columns().iter().map(|column| column.to_data().get_slice_memory_size().unwrap_or(0)).sum()
}

pub fn record(batch: &RecordBatch, row: usize) -> Result<Record, String> {
    let (mut record, mut room) = (Record::default(), Room(ROW_BYTES));
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let name = field.name().clone();
        let list = (holds_tokens(&name) && column.is_valid(row)).then(|| items(column, row)).flatten();
        match list.and_then(|(_, items)| integers(&items)) {
            Some(tokens) => record.push_tokens(name, tokens),
            None => record.push(name, room.value(field, column, row)?)?,
        }
    }
    Ok(record)
}

/// The usual token column, which skips the value tree.
#[allow(clippy::unnecessary_cast, reason = "one arm of the macro is `i64` already")]
fn integers(items: &dyn Array) -> Option<Vec<i64>> {
    if items.null_count() > 0 || items.len() > ROW_BYTES / 8 {
        return None;
    }
    downcast_integer_array!(
        items => Some(items.values().iter().map(|&id| id as i64).collect()),
        _ => None
    )
}

/// A list cell's items, with the field that describes them.
fn items(array: &dyn Array, row: usize) -> Option<(&Field, ArrayRef)> {
    Some(match array.data_type() {
        DataType::List(field) => (field, array.as_list::<i32>().value(row)),
        DataType::LargeList(field) => (field, array.as_list::<i64>().value(row)),
        DataType::ListView(field) => (field, array.as_list_view::<i32>().value(row)),
        DataType::LargeListView(field) => (field, array.as_list_view::<i64>().value(row)),
        DataType::FixedSizeList(field, _) => (field, array.as_fixed_size_list().value(row)),
        _ => return None,
    })
}

/// What one row may still take, counted as JSON would about spell it. Nulls and dictionaries expand without bound.
struct Room(usize);

impl Room {
    fn take(&mut self, bytes: usize) -> Result<(), String> {
        let past = || format!("this row is past the limit of {} MiB; split it or remove it", ROW_BYTES >> 20);
        self.0 = self.0.checked_sub(bytes).ok_or_else(past)?;
        Ok(())
    }

    #[allow(clippy::unnecessary_cast, reason = "one arm of the macro is `i64` already")]
    fn value(&mut self, field: &Field, array: &dyn Array, row: usize) -> Result<Value, String> {
        self.take(8)?;
        if array.is_null(row) {
            return Ok(Value::Null);
        } else if let Some((field, items)) = items(array, row) {
            return (0..items.len()).map(|at| self.value(field, &items, at)).collect::<Result<_, _>>().map(Value::List);
        }
        Ok(downcast_integer_array!(
            array => Value::Int(array.value(row) as i64),
            DataType::Null => Value::Null,
            DataType::Boolean => array.as_boolean().value(row).into(),
            DataType::Float16 => array.as_primitive::<Float16Type>().value(row).to_f64().into(),
            DataType::Float32 => f64::from(array.as_primitive::<Float32Type>().value(row)).into(),
            DataType::Float64 => array.as_primitive::<Float64Type>().value(row).into(),
            DataType::Utf8 => self.text(field, array.as_string::<i32>().value(row))?,
            DataType::LargeUtf8 => self.text(field, array.as_string::<i64>().value(row))?,
            DataType::Utf8View => self.text(field, array.as_string_view().value(row))?,
            DataType::Struct(fields) => {
                let members = fields.iter().zip(array.as_struct().columns());
                let entries = members.map(|(field, member)| Ok((field.name().clone(), self.value(field, member, row)?)));
                Value::Map(entries.collect::<Result<_, String>>()?)
            }
            DataType::Map(..) => {
                let pairs = array.as_map().value(row);
                let mut part = |part: usize, at| self.value(&pairs.fields()[part], pairs.column(part), at);
                let entries = (0..pairs.len()).map(|at| Ok((part(0, at)?.to_string(), part(1, at)?)));
                Value::Map(entries.collect::<Result<_, String>>()?)
            }
            DataType::Dictionary(..) => downcast_dictionary_array!(
                array => array.key(row).map_or(Ok(Value::Null), |key| self.value(field, array.values(), key))?,
                _ => Value::Null
            ),
            // Bytes, dates and the like are never tokens or text. They only have to be there, and be neither.
            other => Value::map([("arrow_type", other.to_string().into())])
        ))
    }

    /// `datasets` keeps objects of mixed shapes, such as messages with tool calls, as JSON in strings.
    fn text(&mut self, field: &Field, text: &str) -> Result<Value, String> {
        self.take(text.len())?;
        if field.extension_type_name() != Some("arrow.json") {
            return Ok(text.into());
        }
        json::parse(text).map_err(|_| format!("`{}` should hold JSON and does not; correct the row", field.name()))
    }
}
