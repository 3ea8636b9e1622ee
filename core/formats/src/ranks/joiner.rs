//! Builds a checkpoint whose tensors are made of fragments of rank files.

use ckpt_audit_sdk::{Dtype, Observation, Observed, Role, Value};

use crate::pickle::Budget;
use crate::{Checkpoint, Fault, Part, StoredTensor, limits, roles};

/// Charged for each tensor and each part, with its rows in the tables that follow.
const BYTES_PER_PART: u64 = 256;

pub(super) struct Joiner {
    /// Its rank files list only the fragments that were added here.
    pub whole: Checkpoint,
    pub budget: Budget,
}

impl Joiner {
    pub fn new(whole: Checkpoint) -> Self {
        Self { whole, budget: Budget::default() }
    }

    /// Adds a tensor with no parts yet, and gives its index.
    pub fn tensor(&mut self, name: String, dtype: Dtype, shape: &[u64], role: Option<Role>) -> Result<usize, Fault> {
        self.budget.charge(BYTES_PER_PART + (name.len() + 8 * shape.len()) as u64)?;
        self.whole.tensors.push(StoredTensor { name, dtype, shape: shape.to_vec(), role, ..StoredTensor::default() });
        Ok(self.whole.tensors.len() - 1)
    }

    /// Makes a fragment, whose view is into `file`, the part of `tensor` that begins at `origin`.
    pub fn part(&mut self, tensor: usize, origin: Vec<u64>, file: usize, fragment: &StoredTensor) -> Result<(), Fault> {
        if fragment.numel() > 0 {
            self.budget.charge(BYTES_PER_PART + 24 * origin.len().saturating_sub(1) as u64)?;
            let fragments = &mut self.whole.rank_files[file].tensors;
            self.whole.tensors[tensor].parts.push(Part { file, fragment: fragments.len(), origin });
            let StoredTensor { dtype, shape, view, .. } = fragment;
            fragments.push(StoredTensor {
                dtype: *dtype,
                shape: shape.clone(),
                view: view.clone(),
                ..Default::default()
            });
        }
        Ok(())
    }

    /// Adds a tensor that one file holds whole.
    pub fn copy(&mut self, name: String, file: usize, stored: &StoredTensor) -> Result<usize, Fault> {
        let tensor = self.tensor(name, stored.dtype, &stored.shape, stored.role)?;
        self.whole.tensors[tensor].shard.clone_from(&stored.shard);
        self.part(tensor, vec![0; stored.shape.len()], file, stored).map(|()| tensor)
    }

    /// Notes that ranks hold copies of `subject` which must be equal, and are not.
    pub fn observe_replicas(&mut self, subject: &str, detail: String, amount: u64, tensors: Vec<usize>) {
        let mut seen = Observation::default();
        (seen.kind, seen.subject, seen.detail) = (Observed::ReplicasDiffer, subject.to_owned(), detail);
        (seen.amount, seen.tensors) = (amount, tensors);
        self.whole.observe(seen);
    }

    /// The same for a count that every rank of one save has alike. Each comes with its rank's name.
    pub fn compare_counts(&mut self, key: &str, mut counts: impl Iterator<Item = (String, u64)>) {
        if let Some(((ours, a), (theirs, b))) =
            counts.next().and_then(|first| Some((first.clone(), counts.find(|it| it.1 != first.1)?)))
        {
            self.observe_replicas(key, format!("{key} is {a} on {ours}, and {b} on {theirs}"), 0, Vec::new());
        }
    }

    pub fn finish(mut self, metadata: Result<Value, Fault>) -> Checkpoint {
        match metadata.and_then(|tree| self.whole.rank_files.iter().try_for_each(limits::check_work).map(|()| tree)) {
            Ok(metadata) => self.whole.metadata = metadata,
            Err(fault) => {
                self.whole.rank_files.iter_mut().for_each(Checkpoint::forget_contents);
                self.whole.forget_contents();
                self.whole.observations.retain(|seen| seen.tensors.is_empty());
                self.whole.observe(fault);
            }
        }
        roles::assign(&mut self.whole);
        self.whole
    }
}

/// A copy of a tree, with each tensor's index replaced.
pub(super) fn renumbered(
    value: &Value,
    index_of: &mut dyn FnMut(usize) -> Result<usize, Fault>,
) -> Result<Value, Fault> {
    Ok(match value {
        Value::Tensor(index) => Value::Tensor(index_of(*index)?),
        Value::List(items) => {
            Value::List(items.iter().map(|item| renumbered(item, index_of)).collect::<Result<_, _>>()?)
        }
        Value::Map(entries) => {
            let entries = entries.iter().map(|(key, item)| Ok((key.clone(), renumbered(item, index_of)?)));
            Value::Map(entries.collect::<Result<_, Fault>>()?)
        }
        other => other.clone(),
    })
}
