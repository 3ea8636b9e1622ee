//! What the host lends to a plugin, as C structs.

use crate::abi::Tables;
use crate::abi::encode::{Arena, optional, text};
use crate::abi::raw::*;
use crate::{Data, File, Merged, Observation, Part, Row, Sequence, Setting, Stats, Tensor};

impl<'a> Arena<'a> {
    /// The tables of a run; the caller adds the context and the functions.
    pub fn run(&mut self, tables: &'a Tables) -> AuditRun {
        let files = tables.files.iter().map(|file| self.file(file)).collect();
        let settings = tables.recipe.settings.iter().map(|setting| self.setting(setting)).collect();
        let unresolved = tables.recipe.unresolved.iter().map(|setting| self.setting(setting)).collect();
        AuditRun {
            size: size_of::<AuditRun>(),
            abi_major: ABI_MAJOR,
            abi_minor: ABI_MINOR,
            files: self.pointers(files),
            file_count: tables.files.len(),
            tensors: self.tensors(&tables.tensors),
            tensor_count: tables.tensors.len(),
            settings: self.pointers(settings),
            setting_count: tables.recipe.settings.len(),
            training: tables.recipe.training.into(),
            data: tables.data.as_ref().map_or(std::ptr::null(), |given| self.array(vec![data(given)])),
            unresolved: self.pointers(unresolved),
            unresolved_count: tables.recipe.unresolved.len(),
            plan: self.plan(&tables.plan),
            history: self.history(&tables.history),
            merged: tables.merged.as_ref().map_or(std::ptr::null(), |merged| self.merged(merged)),
            ..AuditRun::default()
        }
    }

    fn tensors(&mut self, tensors: &'a [Tensor]) -> *const *const AuditTensor {
        let all_stats = self.array(tensors.iter().map(|t| stats(t.stats.unwrap_or_default())).collect());
        let raw = tensors.iter().enumerate().map(|(at, t)| self.tensor(t, all_stats.wrapping_add(at))).collect();
        self.pointers(raw)
    }

    fn merged(&mut self, Merged { path, tensors }: &'a Merged) -> *const AuditMerged {
        let (size, tensor_count) = (size_of::<AuditMerged>(), tensors.len());
        let raw = AuditMerged { size, path: text(path), tensors: self.tensors(tensors), tensor_count };
        self.array(vec![raw])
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
            parameter_name: text(&tensor.parameter_name),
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

fn stats(Stats { finite, nan, pos_inf, neg_inf, zeros, min, max, mean, rms, has_no_blank_run }: Stats) -> AuditStats {
    let has_no_blank_run = has_no_blank_run.into();
    AuditStats {
        size: size_of::<AuditStats>(),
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
    }
}

fn part(part: &Part) -> AuditPart {
    AuditPart { size: size_of::<AuditPart>(), file: part.file, rank: optional(part.rank), non_finite: part.non_finite }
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
        stops: data.stops.as_ptr(),
        stop_count: data.stops.len(),
        special: data.special.as_ptr(),
        special_count: data.special.len(),
        unknown: optional(data.unknown),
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
        answer: optional(sequence.answer),
    }
}
