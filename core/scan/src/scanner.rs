//! Where a scan computes.

use ckpt_audit_compute::cuda::Gpu;
use ckpt_audit_formats::{Checkpoint, Fault};

use crate::cuda::Pipeline;
use crate::piece::Scanned;
use crate::plan::Plan;
use crate::{Kernel, cpu};

/// The processor, or a GPU with the kernels and buffers that it keeps from one file to the next.
pub struct Scanner {
    kernel: Kernel,
    pipeline: Option<Pipeline>,
}

impl Default for Scanner {
    fn default() -> Self {
        Self::cpu(Kernel::available()[0])
    }
}

impl Scanner {
    pub fn cpu(kernel: Kernel) -> Self {
        Self { kernel, pipeline: None }
    }

    pub fn cuda(gpu: Gpu) -> Result<Self, String> {
        Ok(Self { pipeline: Some(Pipeline::new(gpu)?), ..Self::default() })
    }

    pub fn gpu(&self) -> Option<&Gpu> {
        self.pipeline.as_ref().map(Pipeline::gpu)
    }

    /// As `--device` spells it.
    pub fn device(&self) -> String {
        self.gpu().map_or_else(|| "cpu".to_owned(), Gpu::to_string)
    }

    /// One result for each piece, in the plan's order. An error is the device's fault, and not the file's.
    pub(crate) fn run(
        &self,
        checkpoint: &Checkpoint,
        plan: &Plan,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Vec<Result<Scanned, Fault>>, String> {
        match &self.pipeline {
            Some(pipeline) => pipeline.run(checkpoint, plan, progress),
            None => Ok(cpu::run(checkpoint, plan, self.kernel, progress)),
        }
    }
}
