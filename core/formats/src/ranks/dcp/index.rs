//! `.metadata`: a pickle that lists each item of the state dict, its chunks, and the bytes that hold each chunk.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use ckpt_audit_sdk::Dtype;

use super::tree::Key;
use crate::pickle::{Budget, Id, Pickle};
use crate::{Fault, checkpoint, limits, shards};

/// Charged for each item and chunk, which a pickle can repeat for two bytes.
const BYTES_PER_ENTRY: u64 = 128;

pub(super) struct Item {
    pub name: String,
    /// Its keys in the state dict before that was flattened.
    pub path: Vec<Key>,
    /// `None` for what is no tensor, and was saved as one chunk of bytes.
    pub tensor: Option<(Dtype, Vec<u64>)>,
    pub chunks: Vec<Chunk>,
}

pub(super) struct Chunk {
    pub origin: Vec<u64>,
    pub sizes: Vec<u64>,
    pub file: usize,
    pub bytes: Range<u64>,
}

#[derive(Default)]
pub(super) struct Index {
    pub items: Vec<Item>,
    pub files: Vec<String>,
    item_named: HashMap<String, usize>,
    file_named: HashMap<String, usize>,
    /// Ranks that save without talking to each other all write what they have in common.
    seen: HashSet<(usize, Vec<u64>)>,
}

impl Index {
    pub fn add(&mut self, pickle: &Pickle) -> Result<(), Fault> {
        let budget = &mut Budget::default();
        let table = |name: &str| pickle.field(pickle.root, name).map(|id| pickle.entries(id));
        let (Some(items), Some(stored)) = (table("state_dict_metadata"), table("storage_data")) else {
            return Err(Fault::malformed("it is not the metadata of a distributed checkpoint"));
        };
        let text = |id: Id, budget: &mut Budget| {
            let text = pickle.text(id).ok_or_else(|| Fault::malformed("a name in it is not a string"))?;
            budget.charge(BYTES_PER_ENTRY + text.len() as u64).map(|()| text)
        };

        let mut places = HashMap::new();
        for (key, place) in stored {
            let name = text(pickle.field(key, "fqn").unwrap_or_default(), budget)?;
            let origin = pickle.field(key, "offset").and_then(|id| pickle.sizes(id)).unwrap_or_default();
            let file = text(pickle.field(place, "relative_path").unwrap_or_default(), budget)?;
            budget.charge(8 * origin.len() as u64)?;
            places.insert((name, origin), (self.file(file)?, bytes_of(pickle, place, name)?));
        }
        let mut paths = HashMap::new();
        for (name, path) in table("planner_data").unwrap_or_default() {
            if pickle.text(name).is_some() {
                paths.insert(text(name, budget)?, path);
            }
        }
        for (name, described) in items {
            let name = text(name, budget)?;
            let path = match paths.get(name).map_or(&[][..], |&path| pickle.list(path)) {
                [] => vec![Key::Name(name.to_owned())],
                path if path.len() >= limits::NESTING => return Err(limits::exceeded("its nesting", limits::NESTING)),
                path => {
                    let key = |&id: &Id| match pickle.size(id) {
                        Some(index) => budget.charge(BYTES_PER_ENTRY).map(|()| Key::Index(index)),
                        None => text(id, budget).map(|key| Key::Name(key.to_owned())),
                    };
                    path.iter().map(key).collect::<Result<_, _>>()?
                }
            };
            let Described { tensor, boxes } = describe(pickle, described, name, budget)?;
            let item = *self.item_named.entry(name.to_owned()).or_insert(self.items.len());
            if item == self.items.len() {
                self.items.push(Item { name: name.to_owned(), path, tensor, chunks: Vec::new() });
            } else if self.items[item].tensor != tensor {
                return Err(Fault::malformed(format!("{name} is listed twice, with different shapes or dtypes")));
            }
            for (origin, sizes) in boxes {
                if self.seen.insert((item, origin.clone())) {
                    let nowhere = || Fault::malformed(format!("no file is given for {name} at {origin:?}"));
                    let (file, bytes) = places.remove(&(name, origin.clone())).ok_or_else(nowhere)?;
                    self.items[item].chunks.push(Chunk { origin, sizes, file, bytes });
                }
            }
        }
        Ok(())
    }

    fn file(&mut self, given: &str) -> Result<usize, Fault> {
        let name = shards::inside(given).ok_or_else(|| shards::escapes(given))?;
        let file = *self.file_named.entry(name.clone()).or_insert(self.files.len());
        self.files.extend((file == self.files.len()).then_some(name));
        Ok(file)
    }
}

fn bytes_of(pickle: &Pickle, place: Id, name: &str) -> Result<Range<u64>, Fault> {
    if let Some(&[transform, ..]) = pickle.field(place, "transform_descriptors").map(|id| pickle.list(id)) {
        let transform = pickle.text(transform).unwrap_or("?");
        return Err(Fault::Refused(format!("its chunks pass through {transform}, which audit does not undo")));
    }
    let number = |key: &str| pickle.size(pickle.field(place, key)?);
    let bytes = number("offset").and_then(|start| Some(start..start.checked_add(number("length")?)?));
    bytes.ok_or_else(|| Fault::malformed(format!("{name} has an invalid offset or length")))
}

struct Described {
    tensor: Option<(Dtype, Vec<u64>)>,
    /// The origin and sizes of each chunk that is not empty.
    boxes: Vec<(Vec<u64>, Vec<u64>)>,
}

fn describe(pickle: &Pickle, item: Id, name: &str, budget: &mut Budget) -> Result<Described, Fault> {
    let Some(chunks) = pickle.field(item, "chunks") else {
        return Ok(Described { tensor: None, boxes: vec![Default::default()] });
    };
    let sizes = |of: Id, key: &str| pickle.sizes(pickle.field(of, key)?);
    let shape = sizes(item, "size").filter(|shape| checkpoint::numel(shape).is_some());
    let shape = shape.ok_or_else(|| Fault::malformed(format!("{name} has an impossible shape")))?;
    // The properties' state is a tuple that begins with the dtype, and was a dict.
    let dtype = pickle.field(item, "properties").and_then(|properties| {
        let first = pickle.list(pickle.instance(properties)?.state?).first().copied();
        Dtype::parse(pickle.global(first.or_else(|| pickle.field(properties, "dtype"))?)?)
    });

    let mut boxes = Vec::new();
    for &chunk in pickle.list(chunks) {
        budget.charge(BYTES_PER_ENTRY + (name.len() + 24 * shape.len()) as u64)?;
        let outside = || Fault::malformed(format!("a chunk of {name} lies outside its shape {shape:?}"));
        let (origin, sizes) = sizes(chunk, "offsets").zip(sizes(chunk, "sizes")).ok_or_else(outside)?;
        if sizes.contains(&0) {
            continue;
        }
        let ends = origin.iter().zip(&sizes).map(|(origin, size)| origin.saturating_add(*size));
        if [origin.len(), sizes.len()] != [shape.len(); 2] || ends.zip(&shape).any(|(end, whole)| end > *whole) {
            return Err(outside());
        }
        boxes.push((origin, sizes));
    }
    Ok(Described { tensor: Some((dtype.unwrap_or_default(), shape)), boxes })
}
