//! Compares two checkpoints of any formats, reading each value once.

mod distance;
mod harm;
mod matching;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use ckpt_audit_formats::{Checkpoint, shell};
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::{Loading, Role, Severity, Tensor};
use ckpt_audit_store as store;
use rayon::prelude::*;
use serde::Serialize;

use crate::load::Scanned;
use crate::locate::add_failed_requests;
use crate::single::the_checkpoint;
use crate::supplier::StoredTensors;
use crate::{Device, Progress, Request, Skipped, base};
use distance::Distance;

/// Measured, with the JSON that shows it.
const BYTES_A_PAIR: u64 = 2 << 10;

#[derive(Debug, Serialize)]
pub struct Diff {
    pub before: String,
    pub after: String,
    /// In the order of `after`, and then those that it lacks.
    pub tensors: Vec<Difference>,
    pub skipped: Vec<Skipped>,
    /// That of `--fail-on`. With none, no difference fails.
    #[serde(serialize_with = "crate::report::as_optional_text")]
    pub fail_on: Option<Severity>,
    /// What could not be read. Any of these means exit code 2.
    pub errors: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub struct Difference {
    pub name: String,
    pub status: Status,
    /// How much `--fail-on` holds against it.
    #[serde(serialize_with = "crate::report::as_optional_text")]
    pub severity: Option<Severity>,
    pub role: &'static str,
    pub parameter: Option<String>,
    pub before: Option<Version>,
    pub after: Option<Version>,
    /// How many elements differ. `None` when the values were not compared.
    pub changed: Option<u64>,
    /// The Frobenius norm of the difference, over the elements that are finite in both.
    pub distance: Option<f64>,
    /// `distance` over the norm before; `None` when that is 0.
    pub relative: Option<f64>,
    pub max_change: Option<f64>,
}

/// A tensor as one of the checkpoints has it.
#[derive(Debug, Serialize)]
pub struct Version {
    pub file: String,
    pub name: String,
    pub dtype: &'static str,
    pub shape: Vec<u64>,
    pub non_finite: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Added,
    Removed,
    Reshaped,
    Retyped,
    Changed,
    Unchanged,
    /// In both, with values that could not be read.
    #[default]
    Unread,
}

struct Side {
    files: Vec<Checkpoint>,
    tables: Tables,
}

pub fn diff(request: &Request, progress: &dyn Progress) -> Result<Diff, String> {
    let [before, after] = &request.paths[..] else { return Err("give two checkpoints to compare".to_owned()) };
    if let Device::Cuda(_) | Device::Other(_) = request.device {
        return Err("diff runs on the CPU alone; use --device cpu".to_owned());
    }
    let mut diff = Diff {
        before: before.display().to_string(),
        after: after.display().to_string(),
        tensors: Vec::new(),
        skipped: Vec::new(),
        fail_on: request.gate.fail_on,
        errors: Vec::new(),
    };
    let sides = [Side::open(before, request, &mut diff)?, Side::open(after, request, &mut diff)?];
    let pairs = matching::pair_up(&sides[0].tables, &sides[1].tables);
    let stored = sides.each_ref().map(|side| StoredTensors::new(&side.files));

    let identity = |tensors: [&Tensor; 2]| [0, 1].map(|side| stored[side].identity(tensors[side].index));
    let compared: HashMap<_, _> =
        pairs.iter().filter_map(|pair| comparable(*pair)).map(|it| (identity(it), it)).collect();
    let sizes = compared.values().flatten().map(|it| it.numel().saturating_mul(it.dtype.size() as u64));
    progress.start("comparing", sizes.fold(0, u64::saturating_add));
    let each_once = Vec::from_iter(compared).into_par_iter().with_max_len(1);
    let distances: HashMap<_, _> =
        store::with_readers(|| each_once.map(|(key, it)| (key, distance::measure(it, &stored, progress))).collect());
    let paired = |side: usize| pairs.iter().filter_map(move |pair| pair[1 - side].and(pair[side]));
    let kept = [0, 1].map(|side| paired(side).map(|it| stored[side].identity(it.index)).collect::<HashSet<_>>());
    let is_kept = |side: usize, tensor: &Tensor| {
        let mut parameters = sides[1 - side].tables.plan.models.iter().flat_map(|model| &model.parameters);
        kept[side].contains(&stored[side].identity(tensor.index))
            || parameters.any(|it| it.loading == Loading::Tied && it.name == tensor.plain_key())
    };
    for &pair in &pairs {
        let distance = comparable(pair).map(|tensors| distances[&identity(tensors)].clone());
        let distance = distance.and_then(|distance| distance.map_err(|error| diff.errors.push(error)).ok());
        let mut difference = difference(pair, &sides, distance);
        let is_kept = pair.contains(&None) && (0..2).any(|side| pair[side].is_some_and(|it| is_kept(side, it)));
        difference.severity = harm::severity_of(&difference, is_kept);
        diff.tensors.push(difference);
    }
    add_failed_requests(&mut diff.errors);
    Ok(diff)
}

impl Diff {
    /// The tensors that reach `--fail-on`.
    pub fn failures(&self) -> impl Iterator<Item = &Difference> {
        self.tensors.iter().filter(|tensor| self.fail_on.is_some() && tensor.severity >= self.fail_on)
    }
}

impl Side {
    /// A damaged file is refused, since the tensors that it has lost would pass for removed.
    fn open(path: &Path, request: &Request, diff: &mut Diff) -> Result<Self, String> {
        let (opened, unread) = the_checkpoint(path)?;
        Scanned::check_room(&opened.files, path, BYTES_A_PAIR)?;
        diff.skipped.extend(unread);
        let base_config = base::config_for(&opened, request);
        let unscanned = Scanned::unscanned(opened.files.into_iter().chain(base_config).collect());
        let tables = unscanned.tables(None);
        for file in &tables.files {
            if let Some(seen) = file.observations.iter().find(|seen| seen.kind.is_failure()) {
                return Err(format!("{}: {}; `audit {}` says more", file.path, seen.detail, shell::quote(path)));
            }
        }
        Ok(Self { files: unscanned.files, tables })
    }
}

/// Packed bits under two dtypes have no elements in common.
fn comparable(pair: [Option<&Tensor>; 2]) -> Option<[&Tensor; 2]> {
    let [before, after] = [pair[0]?, pair[1]?];
    let is_packed = before.role == Role::PackedBits || after.role == Role::PackedBits;
    let is_alike = !is_packed && !before.dtype.is_complex() && !after.dtype.is_complex();
    (before.shape == after.shape && (before.dtype == after.dtype || is_alike)).then_some([before, after])
}

fn difference(pair: [Option<&Tensor>; 2], sides: &[Side; 2], distance: Option<Distance>) -> Difference {
    let status = match (pair, &distance) {
        ([None, _], _) => Status::Added,
        ([_, None], _) => Status::Removed,
        ([Some(before), Some(after)], _) if before.shape != after.shape => Status::Reshaped,
        ([Some(before), Some(after)], _) if before.dtype != after.dtype => Status::Retyped,
        (_, None) => Status::Unread,
        (_, Some(distance)) if distance.changed > 0 => Status::Changed,
        (_, Some(_)) => Status::Unchanged,
    };
    let moved = distance.as_ref().and_then(|distance| distance.moved.as_ref());
    let [before, after] = [0, 1].map(|side| {
        pair[side].map(|tensor| Version {
            file: sides[side].tables.files[tensor.file].path.clone(),
            name: tensor.name.clone(),
            dtype: tensor.dtype.name(),
            shape: tensor.shape.clone(),
            non_finite: moved.map(|moved| moved.non_finite[side]),
        })
    });
    let mut latest = [1, 0].into_iter().filter_map(|side| Some((pair[side]?, &sides[side].tables)));
    let Some((tensor, tables)) = latest.next() else { return Difference::default() };
    let measured = moved.filter(|moved| moved.has_finite_pair);
    Difference {
        name: tensor.name.clone(),
        status,
        severity: None,
        role: tensor.role.name(),
        parameter: crate::inspect::parameter_name(tensor, tables),
        before,
        after,
        changed: distance.as_ref().map(|distance| distance.changed),
        distance: measured.map(|moved| moved.distance()),
        relative: measured.and_then(|moved| moved.relative()),
        max_change: measured.map(|moved| moved.largest),
    }
}
