use crate::parts::Placement;
use crate::{BlobReader, Checkpoint, Fault, StoredTensor, View, limits};

/// How much of a blob is read at once to serve a strided view.
const WINDOW: u64 = 1 << 20;

/// Reads any range of one tensor's elements in row-major order, whatever its strides and however many files it is in.
pub struct ElementReader<'a>(Source<'a>);

enum Source<'a> {
    View(Box<ViewReader<'a>>),
    Parts(&'a Checkpoint, &'a StoredTensor),
}

impl<'a> ElementReader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, tensor: &'a StoredTensor) -> Result<Self, Fault> {
        Ok(Self(match &tensor.view {
            Some(view) if tensor.numel() > view.span(&tensor.shape).unwrap_or(0).max(limits::REPEATED_ELEMENTS) => {
                let what = format!("reading each value of the expanded view {:?}", tensor.shape);
                return Err(limits::exceeded(&what, "2^26 elements"));
            }
            Some(view) => {
                let blob = BlobReader::new(&checkpoint.reopen()?, &checkpoint.blobs[view.blob]);
                Source::View(Box::new(ViewReader { tensor, view, blob }))
            }
            None if checkpoint.has_all_parts(tensor) => Source::Parts(checkpoint, tensor),
            None => return Err(Fault::Refused(format!("the file does not hold the values of {}", tensor.name))),
        }))
    }

    /// Fills `out` with whole little-endian elements from `first` on, which must all exist.
    pub fn read(&mut self, first: u64, out: &mut [u8]) -> Result<(), Fault> {
        match &mut self.0 {
            Source::View(reader) => reader.read(first, out),
            Source::Parts(checkpoint, tensor) => read_parts(checkpoint, tensor, first, out),
        }
    }
}

/// Tensors of one shape without the dimensions along which all of them are expanded, and how many elements each of
/// those that are left stands for.
pub fn without_repeats<const N: usize>(tensors: [&StoredTensor; N]) -> ([StoredTensor; N], u64) {
    let is_expanded = |dim: usize| tensors.iter().all(|it| it.view.as_ref().is_some_and(|view| view.strides[dim] == 0));
    let distinct = tensors.map(|tensor| {
        let shape =
            tensor.shape.iter().enumerate().map(|(dim, &size)| size.min(if is_expanded(dim) { 1 } else { size }));
        StoredTensor { shape: shape.collect(), ..tensor.clone() }
    });
    let repeats = tensors[0].numel() / distinct[0].numel().max(1);
    (distinct, repeats)
}

/// A rank file is open only while it is read, since a job can have more ranks than a process may have open files.
fn read_parts(checkpoint: &Checkpoint, tensor: &StoredTensor, first: u64, out: &mut [u8]) -> Result<(), Fault> {
    let (size, flat) = (tensor.dtype.size(), [tensor.numel()]);
    let mut held = Vec::new();
    for part in &tensor.parts {
        let fragment = checkpoint.fragment(part);
        let placement = Placement::new(&tensor.shape, &flat, part, fragment);
        let (elements, run) = (placement.within(first..first + (out.len() / size) as u64), placement.run());
        if elements.is_empty() {
            continue;
        }
        let mut reader = ElementReader::new(&checkpoint.rank_files[part.file], fragment)?;
        let length = (elements.end - elements.start) as usize * size;
        let slot = |element: u64| (placement.index_of(element) - first) as usize * size;
        if elements.start / run == (elements.end - 1) / run {
            reader.read(elements.start, &mut out[slot(elements.start)..][..length])?;
            continue;
        }
        held.resize(length, 0);
        reader.read(elements.start, &mut held)?;
        let (mut element, mut rest) = (elements.start, &held[..]);
        while !rest.is_empty() {
            let count = (run - element % run).min(elements.end - element);
            let (now, later) = rest.split_at(count as usize * size);
            out[slot(element)..][..now.len()].copy_from_slice(now);
            (element, rest) = (element + count, later);
        }
    }
    Ok(())
}

struct ViewReader<'a> {
    tensor: &'a StoredTensor,
    view: &'a View,
    blob: BlobReader<'a>,
}

impl ViewReader<'_> {
    fn read(&mut self, first: u64, out: &mut [u8]) -> Result<(), Fault> {
        let (shape, size) = (&self.tensor.shape, self.tensor.dtype.size());
        let row_major = View::row_major(0, shape).strides;
        if out.is_empty() {
            return Ok(());
        } else if (0..shape.len()).all(|dim| shape[dim] == 1 || row_major[dim] == self.view.strides[dim]) {
            self.blob.read_at((self.view.offset + first) * size as u64, out)?;
        } else {
            self.gather(first, out)?;
        }
        self.view.to_little_endian(self.tensor.dtype, out);
        Ok(())
    }

    /// Visits the elements in storage order, so that the blob is read forwards and each part of it once.
    fn gather(&mut self, first: u64, out: &mut [u8]) -> Result<(), Fault> {
        let size = self.tensor.dtype.size();
        let mut places: Vec<_> =
            (0..out.len() / size).map(|slot| (self.place_of(first + slot as u64) * size as u64, slot)).collect();
        places.sort_unstable();
        let mut window = Vec::new();
        for near in places.chunk_by(|a, b| a.0 / WINDOW == b.0 / WINDOW) {
            let start = near[0].0;
            window.resize((near[near.len() - 1].0 - start) as usize + size, 0);
            self.blob.read_at(start, &mut window)?;
            for &(place, slot) in near {
                out[slot * size..][..size].copy_from_slice(&window[(place - start) as usize..][..size]);
            }
        }
        Ok(())
    }

    fn place_of(&self, mut index: u64) -> u64 {
        let mut place = self.view.offset;
        for (size, stride) in self.tensor.shape.iter().zip(&self.view.strides).rev() {
            place += index % size * stride;
            index /= size;
        }
        place
    }
}
