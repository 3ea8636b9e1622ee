//! Where tensors are, and how they get there.

use std::fmt;
use std::rc::Rc;

use crate::backend::Backend;
use crate::cpu::Cpu;
use crate::cuda::{Cuda, Gpu};
use crate::formulas::Constant;
use crate::{Formula, Library, Precision, Result, Tensor, self_test};

/// Fills a slice from some element on. The error names the file.
type Read<'a, T> = &'a (dyn Fn(usize, &mut [T]) -> std::result::Result<(), String> + Sync);

/// Values on their way to a device, which reads them in pieces and on several threads.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub floats: Read<'a, f32>,
    /// The same values as little-endian bytes, where they are stored in a precision. A GPU takes them as they are.
    pub stored: Option<(Precision, Read<'a, u8>)>,
}

#[derive(Clone)]
pub struct Device {
    pub(crate) backend: Rc<dyn Backend>,
}

/// As `--device` spells it.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.backend.name())
    }
}

impl Device {
    pub fn cpu() -> Self {
        Self { backend: Rc::new(Cpu) }
    }

    /// A GPU that runs the library's formulas beside this crate's. Each of its kernels has agreed with the CPU.
    pub fn cuda(gpu: &Gpu, library: &Library) -> Result<Self> {
        let cuda = Rc::new(Cuda::new(gpu, library)?);
        self_test::pass(&cuda, library)?;
        Ok(Self { backend: cuda })
    }

    pub fn is_gpu(&self) -> bool {
        self.backend.is_gpu()
    }

    /// The bytes that can be taken now, if that can be known.
    pub fn free_memory(&self) -> Option<u64> {
        self.backend.free_memory()
    }

    /// The bytes that one value takes here.
    pub fn size_of(&self, precision: Precision) -> usize {
        self.backend.size_of(precision)
    }

    pub fn zeros(&self, shape: &[usize], precision: Precision) -> Result<Tensor> {
        self.allocate(shape, precision, true)
    }

    /// A tensor of no particular values, all of which are to be written.
    pub fn blank(&self, shape: &[usize], precision: Precision) -> Result<Tensor> {
        self.allocate(shape, precision, false)
    }

    pub fn full(&self, shape: &[usize], value: f32) -> Result<Tensor> {
        Constant { value }.of([&self.zeros(shape, Precision::F32)?]).exact()
    }

    pub fn upload(&self, values: &Values, shape: &[usize], precision: Precision) -> Result<Tensor> {
        let tensor = self.blank(shape, precision)?;
        if tensor.count() > 0 {
            self.backend.upload(values, &tensor)?;
        }
        Ok(tensor)
    }

    pub fn tensor(&self, values: &[f32], shape: &[usize], precision: Precision) -> Result<Tensor> {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        let floats = |first: usize, out: &mut [f32]| {
            out.copy_from_slice(&values[first..][..out.len()]);
            Ok(())
        };
        self.upload(&Values { floats: &floats, stored: None }, shape, precision)
    }

    fn allocate(&self, shape: &[usize], precision: Precision, zeroed: bool) -> Result<Tensor> {
        let buffer = self.backend.allocate(shape.iter().product::<usize>().max(1), precision, zeroed)?;
        Ok(Tensor::over(buffer, shape, precision, self))
    }
}
