//! Rust values as C structs. The structs borrow the values' text and arrays, and an [`Arena`] holds the rest.

use std::any::Any;
use std::marker::PhantomData;
use std::rc::Rc;

use super::raw::*;
use crate::{Finding, Value};

pub fn text(text: &str) -> AuditText {
    AuditText { data: text.as_ptr(), length: text.len() }
}

pub fn optional(index: Option<impl TryInto<i64>>) -> i64 {
    index.and_then(|index| index.try_into().ok()).unwrap_or(NONE)
}

/// Keeps arrays alive, and at one address, for as long as C structs point at them.
#[derive(Default)]
pub struct Arena<'a> {
    arrays: Vec<Rc<dyn Any>>,
    borrowed: PhantomData<&'a ()>,
}

impl<'a> Arena<'a> {
    pub fn array<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        if items.is_empty() {
            return std::ptr::null();
        }
        let items = Rc::new(items);
        self.arrays.push(items.clone());
        items.as_ptr()
    }

    /// An array of pointers to `items`, which is how structs that can grow are listed.
    pub fn pointers<T: 'static>(&mut self, items: Vec<T>) -> *const *const T {
        let count = items.len();
        let first = self.array(items);
        self.array((0..count).map(|index| first.wrapping_add(index)).collect())
    }

    pub fn value(&mut self, value: &'a Value) -> AuditValue {
        let of = |kind| AuditValue { kind, ..AuditValue::default() };
        match value {
            Value::Null => of(VALUE_NULL),
            Value::Bool(flag) => AuditValue { integer: i64::from(*flag), ..of(VALUE_BOOL) },
            Value::Int(integer) => AuditValue { integer: *integer, ..of(VALUE_INT) },
            Value::Float(number) => AuditValue { number: *number, ..of(VALUE_FLOAT) },
            Value::Text(string) => AuditValue { text: text(string), ..of(VALUE_TEXT) },
            Value::Tensor(index) => AuditValue { integer: *index as i64, ..of(VALUE_TENSOR) },
            Value::Map(entries) => self.map(entries),
            Value::List(list) => {
                let items = list.iter().map(|item| self.value(item)).collect();
                AuditValue { items: self.array(items), item_count: list.len(), ..of(VALUE_LIST) }
            }
        }
    }

    fn map(&mut self, entries: &'a [(String, Value)]) -> AuditValue {
        let items = entries.iter().map(|(key, value)| AuditValue { key: text(key), ..self.value(value) }).collect();
        AuditValue { kind: VALUE_MAP, items: self.array(items), item_count: entries.len(), ..AuditValue::default() }
    }

    pub fn finding(&mut self, finding: &'a Finding) -> AuditFinding {
        AuditFinding {
            size: size_of::<AuditFinding>(),
            rule: text(&finding.rule),
            severity: finding.severity as u32,
            message: text(&finding.message),
            fix: text(&finding.fix),
            file: optional(finding.file),
            tensors: finding.tensors.as_ptr(),
            tensor_count: finding.tensors.len(),
            observations: finding.observations.as_ptr(),
            observation_count: finding.observations.len(),
            evidence: self.map(&finding.evidence),
            change: self.map(&finding.change),
        }
    }
}
