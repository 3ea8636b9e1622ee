//! The modules that architectures are made of, each with its backward pass.
//!
//! Activations are matrices with a row for each token, except between `split_heads` and `attend`.

mod activation;
mod attention;
mod basic;
mod embedding;
mod experts;
mod inputs;
mod linear;
mod norm;
mod rope;

pub use activation::Activation;
pub use attention::{Attended, Attention, Sees, Upcast};
pub use embedding::Embedding;
pub use experts::{Routing, balance};
pub use inputs::{Inputs, counting};
pub use linear::{Linear, Lora, Matrix, row_norms};
pub use norm::{Norm, NormKind};
pub use rope::{Frequencies, Pairing};

pub fn formulas() -> Vec<Box<dyn ckpt_audit_compute::Program>> {
    let all = [activation::formulas(), attention::formulas(), basic::formulas(), norm::formulas(), rope::formulas()];
    all.into_iter().flatten().collect()
}
