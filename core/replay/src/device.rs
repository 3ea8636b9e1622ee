//! What replay does only on a GPU: checks that it computes in float32, and keeps frozen weights on it.

use std::cell::{Cell, RefCell};
use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;

use candle_core::{DType, Device, Tensor};

use crate::error::describe;
use crate::parameters::{ParameterId, Parameters};
use crate::precision::Precision;

/// Wide enough that cuBLAS would use its tensor cores if it were allowed to.
const PROBE: usize = 128;

/// candle's device for this GPU. An error says why replay cannot use it.
pub fn open_cuda(ordinal: usize) -> Result<Device, String> {
    #[cfg(feature = "cuda")]
    candle_core::cuda::set_gemm_reduced_precision_f32(false);
    let device = Device::new_cuda(ordinal).map_err(|error| describe(&error))?;
    match keeps_float32(&device).map_err(|error| describe(&error)) {
        Ok(true) => Ok(device),
        Ok(false) => {
            Err("it multiplies matrices in TF32, which rounds like float16. Unset NVIDIA_TF32_OVERRIDE".into())
        }
        // candle's kernels are PTX for the toolkit and the GPU of the build, and this is the first that is loaded.
        Err(error) if error.contains("PTX") || error.contains("NO_BINARY") => Err(format!(
            "{error}. Build again with a toolkit no newer than the driver, and CUDA_COMPUTE_CAP set for this GPU"
        )),
        Err(error) => Err(error),
    }
}

/// Whether a product keeps a bit that TF32 lacks. The sum is exact in any order.
fn keeps_float32(device: &Device) -> candle_core::Result<bool> {
    let value = 1.0 + 2f32.powi(-14);
    let (left, ones) = (Tensor::full(value, (PROBE, PROBE), device)?, Tensor::full(1f32, (PROBE, PROBE), device)?);
    let product = left.matmul(&ones)?.flatten_all()?.to_vec1::<f32>()?;
    Ok(product.iter().all(|&sum| sum == value * PROBE as f32))
}

/// Frozen weights that stay on a GPU, each in the dtype that the model holds it in. Those that find no room are read
/// from their file for each use, as all are on the CPU.
#[derive(Default)]
pub struct Resident {
    room: Cell<u64>,
    tensors: RefCell<HashMap<ParameterId, Tensor>>,
}

impl Resident {
    pub fn allow(&self, bytes: u64) {
        self.room.set(bytes);
    }

    /// Some rows of a frozen parameter as float32, where `read` gives any rows from its file.
    pub fn rows(
        &self,
        parameters: &Parameters,
        id: ParameterId,
        rows: Range<usize>,
        read: impl Fn(Range<usize>) -> crate::Result<Tensor>,
    ) -> crate::Result<Tensor> {
        let parameter = &parameters.list[id];
        let dtype = match parameter.precision {
            Precision::F16 => DType::F16,
            Precision::BF16 => DType::BF16,
            Precision::F32 => DType::F32,
        };
        let mut tensors = self.tensors.borrow_mut();
        let whole = match tensors.entry(id) {
            Entry::Occupied(kept) => kept.into_mut(),
            Entry::Vacant(place) => {
                let bytes = (parameter.count() as u64).saturating_mul(dtype.size_in_bytes() as u64);
                let Some(room) = self.room.get().checked_sub(bytes) else { return read(rows) };
                let whole = Tensor::zeros(parameter.shape.as_slice(), dtype, parameters.device)?;
                for block in parameters.blocks(id) {
                    whole.slice_set(&read(block.clone())?.to_dtype(dtype)?, 0, block.start)?;
                }
                self.room.set(room);
                place.insert(whole)
            }
        };
        Ok(whole.narrow(0, rows.start, rows.len())?.to_dtype(DType::F32)?)
    }
}
