//! The modules that architectures are made of, each with its backward pass.
//!
//! Activations are matrices with a row for each token, except between `split_heads` and `attend`.

mod activation;
mod attention;
mod basic;
mod embedding;
mod inputs;
mod linear;
mod norm;
mod rope;

pub use activation::Activation;
pub use attention::{Attention, Sees};
pub use embedding::Embedding;
pub use inputs::{Inputs, counting};
pub use linear::{Linear, Lora, Matrix};
pub use norm::Norm;
pub use rope::Frequencies;

pub fn formulas() -> Vec<Box<dyn ckpt_audit_compute::Program>> {
    [activation::formulas(), attention::formulas(), norm::formulas(), rope::formulas()].into_iter().flatten().collect()
}
