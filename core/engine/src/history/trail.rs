//! Follows a run's weights from save to save, by their statistics and a sample of each matrix.

use std::collections::{HashMap, HashSet};

use ckpt_audit_models::names::is_average;
use ckpt_audit_replay::Source;
use ckpt_audit_sdk::text::starts_at_zero;
use ckpt_audit_sdk::{History, Move, Origin, Role, Stats, Tensor};

use crate::subject::Subject;
use crate::supplier::StoredTensors;
use crate::timeline::Place;

const SAMPLED_ELEMENTS: u64 = 256;
const SAMPLED_MATRICES: usize = 256;

/// What is kept of the saves so far.
pub(super) struct Trail {
    /// Of the latest.
    pub place: Place,
    path: String,
    weights: HashMap<String, Weight>,
    /// The latest save that lacked none of them.
    whole: String,
    moves: Vec<Move>,
}

struct Weight {
    shape: Vec<u64>,
    /// In the first save that had it, and in the latest.
    first: Option<Stats>,
    stats: Option<Stats>,
    /// The root mean square that it first had.
    scale: f64,
    sample: Vec<f32>,
}

impl Trail {
    /// Goes on to this save, and tells its `history` what has changed. One that is not scanned gives its names and, for
    /// a run with no log to judge it by, its samples.
    pub fn through(
        subject: &Subject,
        is_scanned: bool,
        place: Place,
        earlier: Option<Self>,
        history: &mut History,
    ) -> Result<Self, String> {
        let is_weight = |it: &&Tensor| {
            it.origin == Origin::Subject && matches!(it.role, Role::Weight | Role::PackedBits) && it.position.is_none()
        };
        let tensors: Vec<_> = subject.tables.tensors.iter().filter(is_weight).filter(|it| !is_average(it)).collect();
        let name = |tensor: &Tensor| [tensor.container(), tensor.plain_key()].join("/").trim_matches('/').to_owned();
        let path = subject.label.display().to_string();
        let (mut known, mut whole, mut moves, from) = match earlier {
            Some(it) => (it.weights, it.whole, it.moves, Some((it.path, place.number - it.place.number))),
            None => (HashMap::new(), path.clone(), Vec::new(), None),
        };

        // A save with other names too is in another layout, and one that is damaged or has none has its own finding.
        let names: HashSet<_> = tensors.iter().map(|tensor| name(tensor)).collect();
        let is_comparable = names.iter().all(|name| known.contains_key(name));
        if !is_comparable {
            known.retain(|name, _| names.contains(name));
        } else if !names.is_empty() && subject.tables.is_whole(Origin::Subject) {
            // A tied weight is saved under both names in some formats.
            let is_tied = |name: &str, lost: &Weight| {
                let is_twin = |it: &Weight| (&it.shape, it.stats) == (&lost.shape, lost.stats);
                let is_in_a_layer = name.split('.').any(|word| word.parse::<u32>().is_ok());
                lost.shape.len() == 2
                    && (is_scanned || !is_in_a_layer)
                    && names.iter().any(|name| is_twin(&known[name]))
            };
            let lost = known.iter().filter(|(name, weight)| !names.contains(*name) && !is_tied(name, weight));
            history.lost = lost.map(|(name, _)| name.clone()).collect();
            history.lost.sort();
        }
        match history.lost.is_empty() {
            true if !names.is_empty() => whole.clone_from(&path),
            true => {}
            false => history.lost_since.clone_from(&whole),
        }

        let (stored, mut distances) = (StoredTensors::new(subject.files()), Vec::new());
        let is_changed = |it: &Tensor| known.get(&name(it)).is_none_or(|weight| weight.stats != it.stats);
        let has_changed = !is_scanned || tensors.iter().any(|tensor| is_changed(tensor));
        let is_matrix = |it: &Tensor| {
            let has_values = if is_scanned { it.stats.is_some() } else { history.series.is_empty() };
            it.shape.len() > 1 && it.role == Role::Weight && has_values && !starts_at_zero(it.key())
        };
        let (matrices, others): (Vec<&Tensor>, Vec<_>) = tensors.iter().copied().partition(|tensor| is_matrix(tensor));
        let spacing = matrices.len() / SAMPLED_MATRICES + 1;
        for (at, &tensor) in matrices.iter().chain(&others).enumerate() {
            let before = known.remove(&name(tensor)).filter(|weight| weight.shape == tensor.shape);
            let is_sampled = before.as_ref().map_or(at % spacing == 0, |weight| !weight.sample.is_empty());
            let mut sample = Vec::new();
            if is_sampled && at < matrices.len() && tensor.numel() > 0 {
                sample.resize(SAMPLED_ELEMENTS.min(tensor.numel()) as usize, 0.0);
                match stored.floats(tensor.index, (tensor.numel() - sample.len() as u64) / 2, &mut sample) {
                    // Its own check will say why, if it gets one.
                    Err(_) if !is_scanned => sample.clear(),
                    read => read?,
                }
            }
            if let Some(before) = &before {
                history
                    .unmoved
                    .extend((tensor.stats.is_some() && before.first == tensor.stats).then_some(tensor.index));
                distances.extend(before.distance_to(&sample));
            }
            let of_sample =
                || (sample.iter().map(|it| f64::from(*it).powi(2)).sum::<f64>() / sample.len() as f64).sqrt();
            let own = (tensor.stats, tensor.stats.map_or_else(of_sample, |stats| stats.rms));
            let (first, scale) = before.map_or(own, |weight| (weight.first, weight.scale));
            known.insert(
                name(tensor),
                Weight { shape: tensor.shape.clone(), first, stats: tensor.stats, scale, sample },
            );
        }
        history.unmoved.sort_unstable();
        distances.sort_by(f64::total_cmp);
        let distance =
            distances.get(distances.len() / 2).copied().or((!has_changed && !names.is_empty()).then_some(0.0));
        moves.extend(from.zip(distance).map(|((from, steps), distance)| Move::new(&from, steps, distance)));
        history.moves.clone_from(&moves);
        Ok(Self { place, path, weights: known, whole, moves })
    }
}

impl Weight {
    /// `None` if it has not changed, is not finite, or had no size to measure by.
    fn distance_to(&self, sample: &[f32]) -> Option<f64> {
        let squares: f64 = self.sample.iter().zip(sample).map(|(a, b)| (f64::from(*a) - f64::from(*b)).powi(2)).sum();
        Some((squares / sample.len() as f64).sqrt() / self.scale).filter(|it| it.is_normal())
    }
}
