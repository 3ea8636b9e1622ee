use crate::{BlobReader, Checkpoint, Fault, StoredTensor, View};

/// How much of a blob is read at once to serve a strided view.
const WINDOW: u64 = 1 << 20;

/// Reads any range of one tensor's elements in row-major order, whatever its strides.
pub struct ElementReader<'a> {
    tensor: &'a StoredTensor,
    view: &'a View,
    blob: BlobReader<'a>,
}

impl<'a> ElementReader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, tensor: &'a StoredTensor) -> Result<Self, Fault> {
        let absent = || Fault::Refused(format!("the file does not hold the values of {}", tensor.name));
        let view = tensor.view.as_ref().ok_or_else(absent)?;
        Ok(Self { tensor, view, blob: BlobReader::new(&checkpoint.reopen()?, &checkpoint.blobs[view.blob]) })
    }

    /// Fills `out` with whole little-endian elements from `first` on, which must all exist.
    pub fn read(&mut self, first: u64, out: &mut [u8]) -> Result<(), Fault> {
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
