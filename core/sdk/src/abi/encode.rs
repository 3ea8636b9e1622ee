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

#[cfg(feature = "host")]
mod inputs {
    use super::*;
    use crate::abi::Tables;
    use crate::{Data, File, Observation, Part, Row, Sequence, Setting, Stats, Tensor};

    impl<'a> Arena<'a> {
        /// The tables of a run; the caller adds the context and the functions.
        pub fn run(&mut self, tables: &'a Tables) -> AuditRun {
            let files = tables.files.iter().map(|file| self.file(file)).collect();
            let settings = tables.recipe.settings.iter().map(|setting| self.setting(setting)).collect();
            let all_stats = self.array(tables.tensors.iter().map(|t| stats(t.stats.unwrap_or_default())).collect());
            let tensors = tables.tensors.iter().enumerate().map(|(at, t)| self.tensor(t, all_stats.wrapping_add(at)));
            let tensors = tensors.collect();
            AuditRun {
                size: size_of::<AuditRun>(),
                abi_major: ABI_MAJOR,
                abi_minor: ABI_MINOR,
                files: self.pointers(files),
                file_count: tables.files.len(),
                tensors: self.pointers(tensors),
                tensor_count: tables.tensors.len(),
                settings: self.pointers(settings),
                setting_count: tables.recipe.settings.len(),
                training: tables.recipe.training.into(),
                data: tables.data.as_ref().map_or(std::ptr::null(), |given| self.array(vec![data(given)])),
                ..AuditRun::default()
            }
        }

        pub fn row(&mut self, row: &Row<'a>) -> AuditRow {
            AuditRow {
                size: size_of::<AuditRow>(),
                number: row.number,
                sequences: self.pointers(row.sequences.iter().map(sequence).collect()),
                sequence_count: row.sequences.len(),
                fields: self.value(row.fields),
            }
        }

        fn file(&mut self, file: &'a File) -> AuditFile {
            AuditFile {
                size: size_of::<AuditFile>(),
                path: text(&file.path),
                format: text(&file.format),
                bytes: file.size,
                origin: file.origin as u32,
                has_checksums: file.has_checksums.into(),
                metadata: self.value(&file.metadata),
                observations: self.pointers(file.observations.iter().map(observation).collect()),
                observation_count: file.observations.len(),
            }
        }

        fn tensor(&mut self, tensor: &'a Tensor, stats: *const AuditStats) -> AuditTensor {
            AuditTensor {
                size: size_of::<AuditTensor>(),
                file: tensor.file,
                name: text(&tensor.name),
                dtype: tensor.dtype as u32,
                role: tensor.role as u32,
                origin: tensor.origin as u32,
                shape: tensor.shape.as_ptr(),
                rank: tensor.shape.len(),
                stats: tensor.stats.map_or(std::ptr::null(), |_| stats),
                position: optional(tensor.position),
                parameter: optional(tensor.parameter),
                parts: self.pointers(tensor.parts.iter().map(part).collect()),
                part_count: tensor.parts.len(),
            }
        }

        fn setting(&mut self, setting: &'a Setting) -> AuditSetting {
            AuditSetting {
                size: size_of::<AuditSetting>(),
                key: text(&setting.key),
                value: self.value(&setting.value),
                source: setting.source as u32,
                place: text(&setting.place),
                spelling: text(&setting.spelling),
            }
        }
    }

    fn stats(Stats { finite, nan, pos_inf, neg_inf, zeros, min, max, mean, rms }: Stats) -> AuditStats {
        AuditStats { size: size_of::<AuditStats>(), finite, nan, pos_inf, neg_inf, zeros, min, max, mean, rms }
    }

    fn part(part: &Part) -> AuditPart {
        AuditPart {
            size: size_of::<AuditPart>(),
            file: part.file,
            rank: optional(part.rank),
            non_finite: part.non_finite,
        }
    }

    fn observation(seen: &Observation) -> AuditObservation {
        AuditObservation {
            size: size_of::<AuditObservation>(),
            id: seen.id,
            kind: seen.kind as u32,
            subject: text(&seen.subject),
            detail: text(&seen.detail),
            amount: seen.amount,
            tensors: seen.tensors.as_ptr(),
            tensor_count: seen.tensors.len(),
        }
    }

    fn data(data: &Data) -> AuditData {
        AuditData {
            size: size_of::<AuditData>(),
            path: text(&data.path),
            bos: optional(data.bos),
            pad: optional(data.pad),
            eos: data.eos.as_ptr(),
            eos_count: data.eos.len(),
        }
    }

    fn sequence(sequence: &Sequence) -> AuditSequence {
        AuditSequence {
            size: size_of::<AuditSequence>(),
            side: sequence.side as u32,
            input_ids: sequence.input_ids.as_ptr(),
            input_id_count: sequence.input_ids.len(),
            labels: sequence.labels.as_ptr(),
            label_count: sequence.labels.len(),
            attention_mask: sequence.attention_mask.map_or(std::ptr::null(), <[i64]>::as_ptr),
            attention_mask_count: sequence.attention_mask.map_or(0, <[i64]>::len),
        }
    }
}
