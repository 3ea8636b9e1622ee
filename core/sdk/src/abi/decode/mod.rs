//! C structs as Rust values.
//!
//! # Safety
//! Every function here needs the pointers that it is given, and those inside the structs, to be null or valid as
//! `audit_plugin.h` describes them.

#![allow(unsafe_op_in_unsafe_fn, reason = "the one contract above covers every operation")]

mod history;
mod plan;

use super::Tables;
use super::raw::*;
use crate::{
    Data, Dtype, File, Finding, Merged, Observation, Observed, Origin, Part, Recipe, Role, Sequence, Setting, Severity,
    Side, Source, Stats, Tensor, Value,
};

/// Deeper than any tree that a reader builds, and shallow enough to stop a cyclic one from C.
const MAX_DEPTH: usize = 600;

/// Copies a size-prefixed struct, written against an older or newer header. Fields that it lacks stay zero.
pub unsafe fn sized<T: Copy + Default>(pointer: *const T) -> T {
    let mut copy = T::default();
    if !pointer.is_null() {
        let size = pointer.cast::<usize>().read().min(size_of::<T>());
        std::ptr::copy_nonoverlapping(pointer.cast::<u8>(), (&raw mut copy).cast::<u8>(), size);
    }
    copy
}

pub unsafe fn slice<'a, T>(first: *const T, count: usize) -> &'a [T] {
    if first.is_null() { &[] } else { std::slice::from_raw_parts(first, count) }
}

pub unsafe fn each<T: Copy + Default + 'static>(list: *const *const T, count: usize) -> impl Iterator<Item = T> {
    slice(list, count).iter().map(|&item| sized(item))
}

pub unsafe fn text(text: AuditText) -> String {
    let bytes = slice(text.data, text.length);
    // The strict check is several times as fast, and every row's column names come through here.
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes).into_owned(), str::to_owned)
}

pub unsafe fn value(raw: &AuditValue) -> Value {
    nested_value(raw, 0)
}

unsafe fn nested_value(raw: &AuditValue, depth: usize) -> Value {
    let items = || slice(raw.items, raw.item_count).iter();
    match raw.kind {
        _ if depth > MAX_DEPTH => Value::Null,
        VALUE_BOOL => Value::Bool(raw.integer != 0),
        VALUE_INT => Value::Int(raw.integer),
        VALUE_FLOAT => Value::Float(raw.number),
        VALUE_TEXT => Value::Text(text(raw.text)),
        VALUE_LIST => Value::List(items().map(|item| nested_value(item, depth + 1)).collect()),
        VALUE_MAP => Value::Map(items().map(|item| (text(item.key), nested_value(item, depth + 1))).collect()),
        VALUE_TENSOR => Value::Tensor(raw.integer as usize),
        _ => Value::Null,
    }
}

pub unsafe fn tables(run: &AuditRun) -> Tables {
    let settings = |list, count| each(list, count).map(|raw| setting(&raw)).collect();
    Tables {
        files: each(run.files, run.file_count).enumerate().map(|(index, raw)| file(index, &raw)).collect(),
        tensors: each(run.tensors, run.tensor_count).enumerate().map(|(index, raw)| tensor(index, &raw)).collect(),
        recipe: Recipe {
            training: run.training != 0,
            settings: settings(run.settings, run.setting_count),
            unresolved: settings(run.unresolved, run.unresolved_count),
        },
        plan: plan::plan(run.plan),
        data: (!run.data.is_null()).then(|| data(&sized(run.data))),
        history: history::history(run.history),
        merged: (!run.merged.is_null()).then(|| merged(&sized(run.merged), run.tensor_count)),
    }
}

unsafe fn merged(raw: &AuditMerged, first: usize) -> Merged {
    let tensors = each(raw.tensors, raw.tensor_count).zip(first..).map(|(raw, index)| tensor(index, &raw));
    Merged { path: text(raw.path), tensors: tensors.collect() }
}

pub unsafe fn sequence<'a>(raw: &AuditSequence) -> Sequence<'a> {
    Sequence {
        side: Side::from_code(raw.side),
        input_ids: slice(raw.input_ids, raw.input_id_count),
        labels: slice(raw.labels, raw.label_count),
        attention_mask: (!raw.attention_mask.is_null()).then(|| slice(raw.attention_mask, raw.attention_mask_count)),
        answer: raw.answer.try_into().ok().filter(|_| raw.size > std::mem::offset_of!(AuditSequence, answer)),
    }
}

pub unsafe fn finding(raw: &AuditFinding) -> Finding {
    Finding {
        rule: text(raw.rule),
        severity: Severity::from_code(raw.severity.min(Severity::Error as u32)),
        message: text(raw.message),
        fix: text(raw.fix),
        file: raw.file.try_into().ok(),
        tensors: slice(raw.tensors, raw.tensor_count).to_vec(),
        observations: slice(raw.observations, raw.observation_count).to_vec(),
        evidence: value(&raw.evidence).entries().to_vec(),
        change: value(&raw.change).entries().to_vec(),
    }
}

unsafe fn file(index: usize, raw: &AuditFile) -> File {
    File {
        index,
        path: text(raw.path),
        format: text(raw.format),
        size: raw.bytes,
        origin: Origin::from_code(raw.origin),
        has_checksums: raw.has_checksums != 0,
        metadata: value(&raw.metadata),
        observations: each(raw.observations, raw.observation_count).map(|raw| observation(&raw)).collect(),
    }
}

unsafe fn observation(raw: &AuditObservation) -> Observation {
    Observation {
        id: raw.id,
        kind: Observed::from_code(raw.kind),
        subject: text(raw.subject),
        detail: text(raw.detail),
        amount: raw.amount,
        tensors: slice(raw.tensors, raw.tensor_count).to_vec(),
    }
}

unsafe fn tensor(index: usize, raw: &AuditTensor) -> Tensor {
    let AuditStats { finite, nan, pos_inf, neg_inf, zeros, min, max, mean, rms, has_no_blank_run, .. } =
        sized(raw.stats);
    let has_no_blank_run = has_no_blank_run != 0;
    Tensor {
        index,
        file: raw.file,
        name: text(raw.name),
        dtype: Dtype::from_code(raw.dtype),
        shape: slice(raw.shape, raw.rank).to_vec(),
        role: Role::from_code(raw.role),
        origin: Origin::from_code(raw.origin),
        stats: (!raw.stats.is_null()).then_some(Stats {
            finite,
            nan,
            pos_inf,
            neg_inf,
            zeros,
            min,
            max,
            mean,
            rms,
            has_no_blank_run,
        }),
        position: raw.position.try_into().ok(),
        parameter: raw.parameter.try_into().ok(),
        parameter_name: text(raw.parameter_name),
        parts: each(raw.parts, raw.part_count).map(|raw| part(&raw)).collect(),
    }
}

fn part(raw: &AuditPart) -> Part {
    Part { file: raw.file, rank: raw.rank.try_into().ok(), non_finite: raw.non_finite }
}

unsafe fn setting(raw: &AuditSetting) -> Setting {
    Setting {
        key: text(raw.key),
        value: value(&raw.value),
        source: Source::from_code(raw.source),
        place: text(raw.place),
        spelling: text(raw.spelling),
    }
}

unsafe fn data(raw: &AuditData) -> Data {
    let token = |id: i64| (id != NONE).then_some(id);
    Data {
        path: text(raw.path),
        bos: token(raw.bos),
        pad: token(raw.pad),
        eos: slice(raw.eos, raw.eos_count).to_vec(),
        stops: slice(raw.stops, raw.stop_count).to_vec(),
        special: slice(raw.special, raw.special_count).to_vec(),
        unknown: token(raw.unknown).filter(|_| raw.size > std::mem::offset_of!(AuditData, unknown)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_hosts_tensor_reads_as_far_as_it_is_known() {
        #[repr(C)]
        struct Newer(AuditTensor, [u64; 4]);

        let known = AuditTensor { size: size_of::<Newer>(), file: 3, dtype: 999, role: 999, ..AuditTensor::default() };
        let newer = Newer(known, [u64::MAX; 4]);
        // SAFETY: its pointers are null, and it is as large as it says.
        let read = unsafe { tensor(0, &sized((&raw const newer).cast())) };
        assert_eq!((read.file, read.dtype, read.role), (3, Dtype::Unknown, Role::Other));
    }

    #[test]
    fn what_an_older_host_lacks_reads_as_zero() {
        let older =
            AuditStats { size: std::mem::offset_of!(AuditStats, rms), mean: 1.0, rms: 2.0, ..AuditStats::default() };
        // SAFETY: it is at least as large as it says.
        let read = unsafe { sized(&older) };
        assert_eq!((read.mean, read.rms), (1.0, 0.0));
    }
}
