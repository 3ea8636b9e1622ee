//! The model files: the module's state dict, in which stage 3 leaves every parameter empty.

use std::collections::{HashMap, HashSet};

use ckpt_audit_sdk::{Role, Value};

use super::files::Slice;
use super::partition::{Parameter, Partitioning};
use super::{Place, Reader};
use crate::Fault;

/// What describes the partitions, or is read apart.
const LAYOUT_KEYS: &[&str] = &["module", "param_shapes", "frozen_param_shapes", "frozen_param_fragments", "ds_config"];

/// One flat tensor from each rank that has it.
pub(super) type Flats = Vec<(u64, Place)>;

#[derive(Default)]
pub(super) struct Model<'a> {
    /// For each parameter group, its parameters' shapes in their order.
    pub shapes: &'a [Value],
    /// The state dict, with `Null` for what is partitioned and not found yet.
    module: Vec<(&'a str, Value)>,
    places: HashMap<&'a str, usize>,
    rest: Vec<(String, Value)>,
}

impl<'a> Model<'a> {
    pub fn holds(&self, name: &str) -> bool {
        self.places.get(name).is_some_and(|&place| !self.module[place].1.is_null())
    }

    pub fn set(&mut self, name: &'a str, value: Value) {
        match *self.places.entry(name).or_insert(self.module.len()) {
            new if new == self.module.len() => self.module.push((name, value)),
            place => self.module[place].1 = value,
        }
    }

    /// A tied weight stays under its first name alone.
    pub fn into_entries(mut self) -> Vec<(String, Value)> {
        let module = Value::map(self.module.into_iter().filter(|(_, value)| !value.is_null()));
        self.rest.insert(0, ("module".to_owned(), module));
        self.rest
    }
}

impl<'a> Reader<'a> {
    pub(super) fn model(&mut self, slice: &Slice, layers: &'a [(String, Place)]) -> Result<Model<'a>, Fault> {
        let sources = self.sources;
        let Some(&file) = slice.models.values().find(|&&file| sources[file].metadata.has("module")) else {
            return Ok(Model::default());
        };
        let saved = &sources[file].metadata;
        let is_partitioned = self.joiner.whole.rank_files[file].rank.is_some();
        let buffers: HashSet<_> = saved.get("buffer_names").items().iter().filter_map(Value::as_str).collect();
        let mut model = Model { shapes: saved.get("param_shapes").items(), ..Model::default() };
        for (name, value) in saved.get("module").entries() {
            let value = match value {
                Value::Tensor(index) if is_partitioned && self.stored((file, *index)).shape == [0] => Value::Null,
                value => self.adopt(file, value)?,
            };
            if let Value::Tensor(index) = value
                && buffers.contains(name.as_str())
                && self.joiner.whole.tensors[index].role == Some(Role::Weight)
            {
                self.joiner.whole.tensors[index].role = Some(Role::Buffer);
            }
            model.set(name, value);
        }
        for (name, place) in layers {
            self.used.insert(*place);
            let tensor = self.joiner.copy(format!("{}module/{name}", self.prefix), place.0, self.stored(*place))?;
            model.set(name, Value::Tensor(tensor));
        }
        if is_partitioned {
            self.frozen(slice, saved.get("frozen_param_shapes"), &mut model)?;
        }
        model.rest = self.adopt_entries(file, saved, LAYOUT_KEYS)?;
        Ok(model)
    }

    /// Under stage 3 each rank's model file has its share of each frozen parameter.
    fn frozen(&mut self, slice: &Slice, shapes: &'a Value, model: &mut Model<'a>) -> Result<(), Fault> {
        let mut shares: HashMap<&str, Flats> = HashMap::new();
        for (&rank, &file) in &slice.models {
            for (name, share) in self.sources[file].metadata.get("frozen_param_fragments").entries() {
                let (Value::Tensor(index), flats) = (share, shares.entry(name).or_default()) else { continue };
                if flats.last().is_none_or(|(last, _)| *last != rank) {
                    flats.push((rank, (file, *index)));
                }
            }
        }
        for shape in shapes.entries().chunks(1) {
            let name = shape[0].0.as_str();
            let (Some(partitioning), Some(flats)) = (Partitioning::of_each(shape, slice.world), shares.get(name))
            else {
                continue;
            };
            if !model.holds(name) && self.all_fit(&partitioning, flats) {
                let parameter = &partitioning.parameters[0];
                model.set(name, self.join(&format!("module/{name}"), None, &partitioning, parameter, flats)?);
            }
        }
        Ok(())
    }

    pub(super) fn all_fit(&self, partitioning: &Partitioning, flats: &Flats) -> bool {
        let Some(&(_, first)) = flats.first() else { return false };
        flats.iter().all(|&(rank, place)| {
            partitioning.fits(rank, self.stored(place)) && self.stored(place).dtype == self.stored(first).dtype
        })
    }

    /// Adds a parameter's tensor, cut out of flat ones that all fit.
    pub(super) fn join(
        &mut self,
        name: &str,
        role: Option<Role>,
        partitioning: &Partitioning,
        parameter: &Parameter,
        flats: &Flats,
    ) -> Result<Value, Fault> {
        let dtype = self.stored(flats[0].1).dtype;
        let tensor = self.joiner.tensor(format!("{}{name}", self.prefix), dtype, &parameter.shape, role)?;
        for &(rank, place) in flats {
            let (origin, fragment) = partitioning.fragment(parameter, rank, self.stored(place));
            self.joiner.part(tensor, vec![origin], place.0, &fragment)?;
            self.used.insert(place);
        }
        Ok(Value::Tensor(tensor))
    }
}
