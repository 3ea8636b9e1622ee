//! Tensors and formulas, on the CPU or an NVIDIA GPU.
//!
//! All arithmetic is float32. An operation gives an [`Unrounded`], which is computed when it is stored in some
//! [`Precision`], and can be measured on the way. Nothing waits for a GPU until a [`Later`] or a tensor is read.

#![deny(unsafe_code)]

mod backend;
mod cpu;
pub mod cuda;
mod device;
mod error;
mod formula;
pub mod formulas;
mod later;
mod layout;
mod precision;
mod self_test;
mod tensor;
#[cfg(test)]
mod tests;
mod unrounded;

pub use cpu::memory::available as free_host_memory;
pub use cpu::threads;
pub use device::{Device, Values};
pub use error::{Error, Result};
pub use formula::{Fate, Formula, Library, Program, Real};
pub use later::{Figures, Later};
pub use precision::Precision;
pub use self_test::{Check, check_thoroughly};
pub use tensor::Tensor;
pub use unrounded::Unrounded;
