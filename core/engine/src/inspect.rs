//! Lists tensors with their statistics, and judges nothing.

use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::{Stats, Tensor};
use serde::Serialize;

use crate::discover::discover;
use crate::load::{Opened, Scanned, open};
use crate::{Progress, Request, Skipped, base};

/// Measured, with the table that shows it.
const BYTES_A_ROW: u64 = 3 << 10;

#[derive(Debug, Default, Serialize)]
pub struct Inspection {
    pub tensors: Vec<TensorRow>,
    pub skipped: Vec<Skipped>,
    /// What could not be read. Any of these means exit code 2.
    pub errors: Vec<String>,
    pub device: String,
}

#[derive(Debug, Serialize)]
pub struct TensorRow {
    pub file: String,
    pub name: String,
    pub dtype: &'static str,
    pub shape: Vec<u64>,
    pub role: &'static str,
    /// For optimizer state: its parameter's name, or `#12` when only the position is certain.
    pub parameter: Option<String>,
    /// The counts are `None` when the values were not read.
    pub nan: Option<u64>,
    pub inf: Option<u64>,
    pub zeros: Option<u64>,
    pub min: Option<f64>,
    pub max: Option<f64>,
    pub mean: Option<f64>,
    pub rms: Option<f64>,
}

pub fn inspect(request: &Request, progress: &dyn Progress) -> Result<Inspection, String> {
    let scanner = request.device.scanner()?;
    let mut inspection = Inspection { device: scanner.device(), ..Inspection::default() };
    for mut input in discover(&request.paths) {
        for opened in open(&mut input) {
            let base_config = base::config_for(&opened, request);
            let Opened { label, mut files, strays, .. } = opened;
            files.extend(strays);
            files.extend(base_config);
            Scanned::check_room(&files, &label, BYTES_A_ROW)?;
            let tables = Scanned::new(files, &label, &scanner, &Default::default(), progress)?.tables(None);
            inspection.tensors.extend(tables.tensors.iter().map(|tensor| row(tensor, &tables)));
            for file in &tables.files {
                let failures = file.observations.iter().filter(|seen| seen.kind.is_failure());
                inspection.errors.extend(failures.map(|seen| format!("{}: {}", file.path, seen.detail)));
            }
        }
        inspection.skipped.extend(input.passed_over.into_iter().map(Skipped::unread));
        inspection.errors.extend(input.errors);
    }
    crate::locate::add_failed_requests(&mut inspection.errors);
    Ok(inspection)
}

fn row(tensor: &Tensor, tables: &Tables) -> TensorRow {
    let over_finite = |pick: fn(Stats) -> f64| tensor.stats.filter(|stats| stats.finite > 0).map(pick);
    TensorRow {
        file: tables.files[tensor.file].path.clone(),
        name: tensor.name.clone(),
        dtype: tensor.dtype.name(),
        shape: tensor.shape.clone(),
        role: tensor.role.name(),
        parameter: parameter_name(tensor, tables),
        nan: tensor.stats.map(|stats| stats.nan),
        inf: tensor.stats.map(|stats| stats.inf()),
        zeros: tensor.stats.map(|stats| stats.zeros),
        min: over_finite(|stats| stats.min),
        max: over_finite(|stats| stats.max),
        mean: over_finite(|stats| stats.mean),
        rms: over_finite(|stats| stats.rms),
    }
}

/// For optimizer state and gradients: the parameter's name, or `#12` when only its position is certain.
pub(crate) fn parameter_name(tensor: &Tensor, tables: &Tables) -> Option<String> {
    let name = tensor.parameter.map(|index| tables.tensors[index].key().to_owned());
    name.or(tensor.position.map(|position| format!("#{position}")))
}
