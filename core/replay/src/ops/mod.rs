//! The modules that architectures are made of, each with its backward pass.
//!
//! Activations are matrices with a row for each token, except between `split_heads` and `attend`.

mod activation;
mod attention;
mod basic;
mod embedding;
mod linear;
mod norm;
mod rope;

pub use activation::Activation;
pub use attention::{Attention, SCORES_AT_ONCE, Sees};
pub use embedding::Embedding;
pub use linear::{Linear, Lora, Matrix};
pub use norm::Norm;
pub use rope::Frequencies;
