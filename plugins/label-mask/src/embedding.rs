//! The token embedding: which tensor it is, whether it trains, and which of its rows are alike.

use ckpt_audit_sdk::{Origin, Result, Role, Run, Tensor, Value};

use crate::setup::document;

/// What the common families call the module.
const MODULES: &[&str] = &[
    "embed_tokens",
    "wte",
    "word_embeddings",
    "tok_embeddings",
    "embed_in",
    "shared",
    "token_embedding",
    "token_embeddings",
    "tok_emb",
];
/// Names that other embeddings have too, taken only when the config's vocabulary agrees.
const VAGUE_MODULES: &[&str] = &["embeddings", "embedding", "embed"];
const ELEMENTS_AT_ONCE: u64 = 1 << 20;
const LANES: usize = 16;

/// The subject's own embedding, which may have been resized, or else its base's.
pub fn find<'a>(run: &'a Run, configured: Option<u64>) -> Option<&'a Tensor> {
    let is_embedding = |tensor: &&Tensor| {
        let (Some(module), &[rows, width]) = (module(tensor), &tensor.shape[..]) else { return false };
        let is_named = MODULES.contains(&module) || VAGUE_MODULES.contains(&module) && configured == Some(rows);
        // Packed 4-bit weights are one column.
        is_named && rows > 0 && width > 1 && tensor.role == Role::Weight
    };
    let candidates = run.tensors().iter().filter(is_embedding);
    candidates.min_by_key(|tensor| (tensor.origin, u64::MAX - tensor.shape[0], tensor.name.contains("original_module")))
}

/// The table of learned positions, which rotary models lack.
pub fn find_positions<'a>(run: &'a Run) -> Option<&'a Tensor> {
    let is_table = |tensor: &&Tensor| {
        matches!(module(tensor), Some("wpe" | "position_embeddings")) && tensor.shape.len() == 2 && tensor.numel() > 0
    };
    // A model of several parts may have one for each, and rows go through only one.
    let mut tables = run.tensors().iter().filter(|tensor| tensor.role == Role::Weight).filter(is_table);
    tables.next().filter(|first| tables.all(|other| other.shape == first.shape))
}

fn module(tensor: &Tensor) -> Option<&str> {
    let name = if tensor.key() == "weight" { &tensor.name } else { tensor.plain_key() };
    name.strip_suffix("weight")?.rsplit(['.', '/']).nth(1)
}

/// Whether LoRA training leaves the embedding as it is.
pub fn is_frozen(run: &Run, embedding: &Tensor) -> bool {
    let (adapter, recipe) = (document(run, "adapter_config.json"), run.recipe());
    let module = module(embedding).unwrap_or_default();
    let names_it = |value: &Value| value.to_string().contains(module);
    let saved_by_adapter = embedding.origin == Origin::Subject && adapter.has("peft_type");
    let saved = ["modules_to_save", "target_modules"].map(|key| adapter.get(key));
    let planned = ["modules_to_save", "lora_targets"].map(|key| recipe.value(key));
    let trains = saved.into_iter().chain(planned).any(names_it)
        || !adapter.get("trainable_token_indices").is_null()
        || saved_by_adapter && embedding.name.contains("modules_to_save");
    (adapter.has("peft_type") || recipe.known("lora_r").is_some()) && !trains
}

/// A few numbers for each row, from one pass over the tensor.
pub struct Sketches<'a> {
    run: &'a Run<'a>,
    tensor: &'a Tensor,
    pub norms: Vec<f32>,
    /// Sums of every sixteenth element. Rows that are close have sums about as close, and others rarely do.
    sums: Vec<[f32; LANES]>,
    /// Row numbers in the order of their first sum.
    sorted: Vec<usize>,
}

impl<'a> Sketches<'a> {
    pub fn read(run: &'a Run<'a>, tensor: &'a Tensor) -> Result<Self> {
        let (rows, width) = (tensor.shape[0], tensor.shape[1]);
        let step = (ELEMENTS_AT_ONCE / width).max(1);
        let (mut norms, mut sums) = (Vec::new(), Vec::new());
        for first in (0..rows).step_by(step as usize) {
            for row in run.values(tensor, first * width..rows.min(first + step) * width)?.chunks(width as usize) {
                let (mut sum, mut squares) = ([0f32; LANES], [0f32; LANES]);
                for part in row.chunks(LANES) {
                    for ((sum, squares), value) in sum.iter_mut().zip(&mut squares).zip(part) {
                        (*sum, *squares) = (*sum + value, *squares + value * value);
                    }
                }
                norms.push(squares.iter().sum::<f32>().sqrt());
                sums.push(sum);
            }
        }
        let mut sorted: Vec<_> = (0..norms.len()).filter(|&row| norms[row].is_finite()).collect();
        sorted.sort_by(|&a, &b| sums[a][0].total_cmp(&sums[b][0]));
        Ok(Self { run, tensor, norms, sums, sorted })
    }

    pub fn median_norm(&self) -> f32 {
        let mut norms: Vec<_> = self.sorted.iter().map(|&row| self.norms[row]).collect();
        norms.sort_by(f32::total_cmp);
        norms.get(norms.len() / 2).copied().unwrap_or_default()
    }

    /// Another row that lies within `share` of this one's norm from it.
    pub fn near_copy(&self, row: usize, share: f32) -> Result<Option<usize>> {
        const MOST_COMPARED: usize = 4;
        let (reach, sums) = (share * self.norms[row], &self.sums[row]);
        let from = self.sorted.partition_point(|&other| self.sums[other][0] < sums[0] - reach / 2.0);
        let near = self.sorted[from..].iter().take_while(|&&other| self.sums[other][0] <= sums[0] + reach / 2.0);
        let alike = near.filter(|&&other| other != row && distance(&self.sums[other], sums) <= 2.0 * reach);
        for &other in alike.take(MOST_COMPARED) {
            if distance(&self.values(row)?, &self.values(other)?) <= reach {
                return Ok(Some(other));
            }
        }
        Ok(None)
    }

    fn values(&self, row: usize) -> Result<Vec<f32>> {
        let width = self.tensor.shape[1];
        self.run.values(self.tensor, row as u64 * width..(row as u64 + 1) * width)
    }
}

fn distance(one: &[f32], other: &[f32]) -> f32 {
    one.iter().zip(other).map(|(a, b)| (a - b) * (a - b)).sum::<f32>().sqrt()
}
