//! Where a DTensor's local tensor lies in the whole.

use crate::checkpoint;
use crate::pickle::{Id, Pickle};

/// One rank's share of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Shard {
    pub(crate) whole: Vec<u64>,
    pub(crate) origin: Vec<u64>,
    pub(crate) sizes: Vec<u64>,
    /// How many ranks its mesh has, and which of them this is.
    pub(crate) ranks: u64,
    pub(crate) place: u64,
}

/// From a `DTensorSpec` and the whole's shape. `None` if it holds a partial sum, or is laid out in an unknown way.
pub(super) fn shard(pickle: &Pickle, spec: Id, whole: Id) -> Option<Shard> {
    let (whole, mesh) = (pickle.sizes(whole)?, pickle.field(spec, "mesh")?);
    let (mesh_sizes, coordinates) =
        (mesh_sizes(pickle, mesh)?, pickle.sizes(pickle.field(mesh, "_coordinate_on_dim")?)?);
    let placements = pickle.list(pickle.field(spec, "placements")?);
    let is_in_mesh = coordinates.iter().zip(&mesh_sizes).all(|(at, size)| at < size);
    if !is_in_mesh || [placements.len(), coordinates.len()] != [mesh_sizes.len(); 2] {
        return None;
    }
    let ranks = checkpoint::numel(&whole).and(checkpoint::numel(&mesh_sizes))?;
    let (mut cuts, mut strided) = (Vec::new(), Vec::new());
    for ((&placement, &size), &at) in placements.iter().zip(&mesh_sizes).zip(&coordinates) {
        let dim = || Some(pickle.size(pickle.field(placement, "dim")?)? as usize).filter(|&dim| dim < whole.len());
        match pickle.call(placement)?.0.rsplit('.').next()? {
            "Replicate" => {}
            "Shard" => cuts.push((dim()?, size, at)),
            // FSDP cuts what tensor parallelism has cut already, though its dimension of the mesh comes first.
            "_StridedShard" => strided.insert(0, (dim()?, size, at)),
            _ => return None,
        }
    }
    let (mut origin, mut sizes) = (vec![0; whole.len()], whole.clone());
    for (dim, size, at) in cuts.into_iter().chain(strided) {
        let chunk = sizes[dim].div_ceil(size);
        let start = chunk.saturating_mul(at).min(sizes[dim]);
        (origin[dim], sizes[dim]) = (origin[dim] + start, chunk.min(sizes[dim] - start));
    }
    let place = coordinates.iter().zip(&mesh_sizes).fold(0, |place, (at, size)| place * size + at);
    Some(Shard { whole, origin, sizes, ranks, place })
}

/// A mesh has been a tensor of ranks, then a layout with a nested shape, and then a layout with axes.
fn mesh_sizes(pickle: &Pickle, mesh: Id) -> Option<Vec<u64>> {
    let product = |id: Id| pickle.size(id).or_else(|| checkpoint::numel(&pickle.sizes(id)?));
    let Some(layout) = pickle.field(mesh, "_layout") else {
        return pickle.sizes(*pickle.call(pickle.field(mesh, "mesh")?)?.1.get(2)?);
    };
    let few = |id: Id| pickle.list(id).iter().take(crate::limits::DIMENSIONS);
    match (pickle.field(layout, "axes"), pickle.field(layout, "shape")) {
        (Some(axes), _) => few(axes).map(|&axis| product(pickle.field(axis, "shape")?)).collect(),
        (None, shape) => {
            pickle.size(shape?).map(|only| vec![only]).or_else(|| few(shape?).map(|&it| product(it)).collect())
        }
    }
}
