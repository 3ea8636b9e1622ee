//! `audit_plugin.h` in Rust. The header documents each field, and a test compares the two layouts.

use std::ffi::c_void;

pub const ABI_MAJOR: u32 = 1;
pub const ABI_MINOR: u32 = 1;
pub const NONE: i64 = -1;

macro_rules! codes {
    ($($name:ident = $code:literal,)*) => {
        $(pub const $name: u32 = $code;)*

        pub const CODES: &[(&str, u32)] = &[$((stringify!($name), $code),)*];
    };
}

codes! {
    VALUE_NULL = 0, VALUE_BOOL = 1, VALUE_INT = 2, VALUE_FLOAT = 3, VALUE_TEXT = 4, VALUE_LIST = 5, VALUE_MAP = 6,
    VALUE_TENSOR = 7,
    ENCODING_STORED = 0, ENCODING_FLOAT32 = 1,
    MEMORY_HOST = 0, MEMORY_CUDA = 1,
}

pub type Visit<T> = unsafe extern "C" fn(user: *mut c_void, item: *const T) -> i32;

/// A struct's name, its size, and each field's name, offset and type.
pub type Layout = (&'static str, usize, &'static [(&'static str, usize, &'static str)]);

macro_rules! c_structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default)]
            pub struct $name {
                $(pub $field: $type,)*
            }
        )*

        pub const LAYOUTS: &[Layout] = &[$(
            (
                stringify!($name),
                size_of::<$name>(),
                &[$((stringify!($field), std::mem::offset_of!($name, $field), stringify!($type)),)*],
            ),
        )*];
    };
}

c_structs! {
    AuditText { data: *const u8, length: usize }
    AuditValue {
        kind: u32, key: AuditText, integer: i64, number: f64, text: AuditText,
        items: *const AuditValue, item_count: usize,
    }
    AuditStats {
        size: usize, finite: u64, nan: u64, pos_inf: u64, neg_inf: u64, zeros: u64,
        min: f64, max: f64, mean: f64, rms: f64, has_no_blank_run: u32,
    }
    AuditPart { size: usize, file: usize, rank: i64, non_finite: u64 }
    AuditTensor {
        size: usize, file: usize, name: AuditText, dtype: u32, role: u32, origin: u32,
        shape: *const u64, rank: usize, stats: *const AuditStats, position: i64, parameter: i64,
        parts: *const *const AuditPart, part_count: usize, parameter_name: AuditText,
    }
    AuditObservation {
        size: usize, id: usize, kind: u32, subject: AuditText, detail: AuditText, amount: u64,
        tensors: *const usize, tensor_count: usize,
    }
    AuditFile {
        size: usize, path: AuditText, format: AuditText, bytes: u64, origin: u32, has_checksums: u32,
        metadata: AuditValue, observations: *const *const AuditObservation, observation_count: usize,
    }
    AuditSetting { size: usize, key: AuditText, value: AuditValue, source: u32, place: AuditText, spelling: AuditText }
    AuditData {
        size: usize, path: AuditText, bos: i64, pad: i64, eos: *const i64, eos_count: usize,
        stops: *const i64, stop_count: usize, special: *const i64, special_count: usize, unknown: i64,
    }
    AuditSequence {
        size: usize, side: u32, input_ids: *const i64, input_id_count: usize, labels: *const i64, label_count: usize,
        attention_mask: *const i64, attention_mask_count: usize, answer: i64,
    }
    AuditRow {
        size: usize, number: u64, sequences: *const *const AuditSequence, sequence_count: usize, fields: AuditValue,
    }
    AuditRead { size: usize, tensor: usize, first: u64, count: u64, encoding: u32, memory: u32 }
    AuditChunk { size: usize, first: u64, count: u64, data: *const c_void, bytes: u64, stream: *mut c_void }
    AuditFinding {
        size: usize, rule: AuditText, severity: u32, message: AuditText, fix: AuditText, file: i64,
        tensors: *const usize, tensor_count: usize, observations: *const usize, observation_count: usize,
        evidence: AuditValue, change: AuditValue,
    }
    AuditParameter {
        size: usize, name: AuditText, shape: *const u64, rank: usize, tensors: *const usize, tensor_count: usize,
        tied_to: i64, loading: u32, detail: AuditText,
    }
    AuditStray { size: usize, tensor: usize, fit: u32, detail: AuditText }
    AuditModel {
        size: usize, origin: u32, config: usize, class_name: AuditText,
        parameters: *const *const AuditParameter, parameter_count: usize,
        strays: *const *const AuditStray, stray_count: usize,
    }
    AuditLora {
        size: usize, name: AuditText, a: i64, b: i64, weight: i64, is_embedding: u32, rank: i64, rank_place: AuditText,
        has_alpha: u32, alpha: f64, alpha_place: AuditText, divisor: f64, fit: u32, detail: AuditText,
    }
    AuditAdapter {
        size: usize, config: i64, modules: *const *const AuditLora, module_count: usize,
        unsaved: *const *const AuditLora, unsaved_count: usize, planned: *const AuditLora,
        strays: *const *const AuditStray, stray_count: usize,
        missing: *const *const AuditParameter, missing_count: usize,
    }
    AuditTrainable { size: usize, weight: i64, moments: *const usize, moment_count: usize, dtype: u32, set_by: AuditText }
    AuditPlan {
        size: usize, models: *const *const AuditModel, model_count: usize, adapter: *const AuditAdapter,
        trainables: *const *const AuditTrainable, trainable_count: usize, trains_adapter: u32, master_dtype: u32,
    }
    AuditSeries { size: usize, name: AuditText, steps: *const u64, values: *const f64, count: usize }
    AuditMove { size: usize, from: AuditText, steps: u64, distance: f64 }
    AuditHistory {
        size: usize, log: AuditText, series: *const *const AuditSeries, series_count: usize, step: i64, is_last: u32,
        moves: *const *const AuditMove, move_count: usize, unmoved: *const usize, unmoved_count: usize,
        lost: *const AuditText, lost_count: usize, lost_since: AuditText,
    }
    AuditMerged { size: usize, path: AuditText, tensors: *const *const AuditTensor, tensor_count: usize }
    AuditRun {
        size: usize, abi_major: u32, abi_minor: u32, context: *mut c_void,
        files: *const *const AuditFile, file_count: usize,
        tensors: *const *const AuditTensor, tensor_count: usize,
        settings: *const *const AuditSetting, setting_count: usize,
        training: u32, data: *const AuditData, cuda_stream: *mut c_void,
        option: Option<unsafe extern "C" fn(*mut c_void, AuditText, AuditText) -> *const AuditValue>,
        read: Option<unsafe extern "C" fn(*mut c_void, *const AuditRead, Option<Visit<AuditChunk>>, *mut c_void) -> i32>,
        rows: Option<unsafe extern "C" fn(*mut c_void, Option<Visit<AuditRow>>, *mut c_void) -> i32>,
        report: Option<unsafe extern "C" fn(*mut c_void, *const AuditFinding)>,
        skip: Option<unsafe extern "C" fn(*mut c_void, AuditText, AuditText)>,
        inapplicable: Option<unsafe extern "C" fn(*mut c_void, AuditText, AuditText)>,
        fail: Option<unsafe extern "C" fn(*mut c_void, AuditText)>,
        unresolved: *const *const AuditSetting, unresolved_count: usize, plan: *const AuditPlan,
        history: *const AuditHistory, merged: *const AuditMerged,
    }
    AuditOption { size: usize, name: AuditText, summary: AuditText, default_value: AuditValue }
    AuditRule {
        size: usize, name: AuditText, summary: AuditText, explanation: AuditText, symptom: u32,
        options: *const *const AuditOption, option_count: usize,
    }
    AuditPlugin {
        size: usize, abi_major: u32, abi_minor: u32, name: AuditText, version: AuditText, summary: AuditText,
        rules: *const *const AuditRule, rule_count: usize,
        check: Option<unsafe extern "C" fn(*const AuditRun) -> i32>,
    }
}
