use std::collections::{HashMap, HashSet};

use ckpt_audit_sdk::text::{bytes, count, fold_names, is_lora, starts_at_zero};
use ckpt_audit_sdk::{File, Finding, Origin, Report, Result, Role, Rule, Run, Tensor};

use crate::zero_runs::Elements;

pub const RULE: Rule = Rule::new(
    "zeroed",
    "Weights that cannot be zero are",
    "A downloader or a file system makes a file at its full size and then fills it in. If it is interrupted, the rest \
     reads as zeros, and safetensors has no checksum to show it: the model loads and gives nonsense.\n\n\
     It is an error when zeros begin or end in the middle of a row, when they fill the last rows of a file, or when \
     they fill what no model starts at zero: an embedding, a key, value or input projection, a final norm unlike the \
     others, or neighbouring matrices that other layers have values in. So is a quantization scale that is \
     all zero beside codes that are not.\n\n\
     Biases, a new LoRA's B, Gemma's norms, output layers that start at zero as in ControlNet and DiT, padded and \
     pruned rows, and optimizer state are healthy. One matrix that is zero in only some layers is a note.\n\n\
     Download or copy the file again, and compare its SHA-256 with the source's.",
);

/// Modules that take a model's or a block's input. With one at zero, nothing comes after it.
const INPUTS: &[&str] = &[
    "embed_tokens",
    "tok_embeddings",
    "word_embeddings",
    "embed_in",
    "wte",
    "k_proj",
    "v_proj",
    "qkv_proj",
    "query_key_value",
    "c_attn",
    "gate_proj",
    "up_proj",
    "gate_up_proj",
    "c_fc",
];
const FINAL_NORMS: &[&str] = &["norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm"];
/// Parts of the names of tables that are padded with rows of zeros.
const PADDED: &[&str] = &["emb", "wte", "wpe", "head", "shared", "classifier", "score", "output.weight"];
/// Fewer zeros at the end of a tensor may be chance.
const SHORTEST_TAIL: u64 = 4;
const DOWNLOAD_FIX: &str = "download or copy the file again, and compare its SHA-256 with the source's";

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let stored: Vec<_> =
        run.tensors().iter().filter(|tensor| tensor.numel() > 0 && !is_inside_blocks(run, tensor)).collect();
    let weights = || stored.iter().copied().filter(|tensor| is_weight(tensor) && tensor.stats.is_some());
    if weights().next().is_none() {
        report.inapplicable(&RULE, "no weights");
    }
    crate::quantization::zero_scales(run).into_iter().for_each(|finding| report.add(finding));
    if !weights().any(|tensor| zeros(tensor) >= SHORTEST_TAIL) {
        return Ok(());
    }
    let mut model = Model { run, fewest_zeros: HashMap::new(), norms: Vec::new() };
    for tensor in weights() {
        let fewest = model.fewest_zeros.entry(kind(tensor)).or_insert(u64::MAX);
        *fewest = zeros(tensor).min(*fewest);
        model.norms.extend((tensor.shape.len() == 1 && is_norm(tensor)).then_some(tensor));
    }
    for tensors in stored.chunk_by(|a, b| a.file == b.file) {
        let file = &run.files()[tensors[0].file];
        if !file.is_damaged() {
            model.judge(file, tensors)?.into_iter().for_each(|finding| report.add(finding.file(file)));
        }
    }
    Ok(())
}

/// A GGUF scale lies among its codes, and not after them.
pub fn is_inside_blocks(run: &Run, tensor: &Tensor) -> bool {
    tensor.role == Role::QuantizationScale && run.files()[tensor.file].format == "gguf"
}

fn zeros(tensor: &Tensor) -> u64 {
    tensor.stats.map_or(0, |stats| stats.zeros)
}

fn is_weight(tensor: &Tensor) -> bool {
    let is_index = ["g_idx", "qzeros", "zero_point"].iter().any(|end| tensor.name.ends_with(end));
    tensor.role == Role::MasterCopy
        || is_quant_state(tensor)
        || matches!(tensor.role, Role::Weight | Role::PackedBits) && tensor.position.is_none() && !is_index
}

/// bitsandbytes keeps a weight's settings as JSON, which has no zero byte.
fn is_quant_state(tensor: &Tensor) -> bool {
    tensor.name.contains(".quant_state.bitsandbytes")
}

fn is_matrix(tensor: &Tensor) -> bool {
    is_weight(tensor) && tensor.shape.len() > 1 && tensor.numel() > 1 && !tensor.key().contains("bias")
}

/// The last part of a weight's module.
fn module(tensor: &Tensor) -> &str {
    let module = tensor.key().strip_suffix(".weight").unwrap_or_default();
    module.trim_end_matches(".base_layer").rsplit('.').next().unwrap_or_default()
}

fn is_norm(tensor: &Tensor) -> bool {
    module(tensor).contains("norm") || module(tensor).starts_with("ln")
}

/// What a tensor shares with its like in other layers.
fn kind(tensor: &Tensor) -> (String, &[u64], bool) {
    let parts = tensor.name.split(['.', '/', '_']).filter(|part| part.parse::<u64>().is_err());
    let name = parts.collect::<Vec<_>>().join(".");
    (name, &tensor.shape, tensor.origin == Origin::Base)
}

struct Model<'a> {
    run: &'a Run<'a>,
    /// For each kind of tensor, the fewest zeros that one has.
    fewest_zeros: HashMap<(String, &'a [u64], bool), u64>,
    norms: Vec<&'a Tensor>,
}

impl<'a> Model<'a> {
    /// `tensors` are a file's, in its order.
    fn judge(&self, file: &File, tensors: &[&'a Tensor]) -> Result<Option<Finding>> {
        // Where checksums hold, the bytes are the ones that were saved.
        let is_unsealed = !file.has_checksums && tensors.iter().all(|tensor| tensor.parts.is_empty());
        let (mut blank, mut torn, mut lost) = (Vec::new(), Vec::new(), 0);
        let mut end = 0;
        let mut reaches_end = false;
        for group in tensors.chunk_by(|_, next| next.is_all_zero()) {
            // One tensor, and those after it that are all zero.
            end += group.len();
            let (head, rest) = if group[0].is_all_zero() { (None, group) } else { (Some(group[0]), &group[1..]) };
            let is_last = end == tensors.len();
            let torn_head =
                head.filter(|_| is_unsealed).map(|head| self.tear(head, rest, is_last)).transpose()?.flatten();
            let runs_on = torn_head.is_some_and(|(_, reaches_next)| reaches_next);
            if let Some((head, (elements, _))) = head.zip(torn_head) {
                torn.push(head);
                lost += elements * head.dtype.size() as u64;
            }
            let is_empty_shard = is_unsealed && rest.len() == tensors.len() && file.name().contains("-of-");
            let is_lost = runs_on || self.cannot_be_zero(rest) || is_empty_shard && rest.iter().any(|it| is_matrix(it));
            if is_lost {
                blank.extend(rest);
                lost += rest.iter().map(|tensor| tensor.numel() * tensor.dtype.size() as u64).sum::<u64>();
                reaches_end = is_last;
            }
        }
        if blank.is_empty() && torn.is_empty() {
            return Ok(self.note(tensors));
        }

        let names = |tensors: &[&Tensor]| fold_names(tensors.iter().map(|tensor| self.run.describe(tensor)));
        let parts = [("part of", &torn), ("all of", &blank)].into_iter().filter(|(_, tensors)| !tensors.is_empty());
        let parts: Vec<_> = parts.map(|(how_much, tensors)| format!("{how_much} {}", names(tensors))).collect();
        let (how, fix) = match is_unsealed {
            true if reaches_end => (", up to the file's end", DOWNLOAD_FIX),
            true => ("", DOWNLOAD_FIX),
            false => ("", "they were saved so: check that the weights were loaded and gathered before saving"),
        };
        let message = format!("at least {} of weights are zeros{how}: {}", bytes(lost), parts.join("; "));
        let finding = Finding::error(&RULE, message).fix(fix).evidence("zeroed_bytes", lost);
        Ok(Some(finding.tensors(torn.into_iter().chain(blank))))
    }

    /// How many elements were lost from a tensor that has values too, and whether up to its end.
    fn tear(&self, tensor: &'a Tensor, next: &[&Tensor], is_last: bool) -> Result<Option<(u64, bool)>> {
        let (all, zeros, name) = (tensor.numel(), zeros(tensor), tensor.key().to_ascii_lowercase());
        let is_learned = is_matrix(tensor) || is_weight(tensor) && (name.ends_with("weight") || !next.is_empty());
        if is_quant_state(tensor) && zeros > 0 {
            return Ok(Some((zeros, !next.is_empty())));
        }
        if zeros < SHORTEST_TAIL || !is_learned {
            return Ok(None);
        }
        let elements = Elements::new(self.run, tensor);
        if is_last || next.iter().any(|tensor| is_matrix(tensor) && !starts_at_zero(tensor.key())) {
            let start = elements.start_of_zeros(all)?;
            let tail = all - start;
            let is_padded = PADDED.iter().any(|part| name.contains(part)) && tail * 2 < all;
            let is_like_others = self.fewest_zeros[&kind(tensor)] >= tail && self.has_like(tensor);
            let is_dense = (zeros.saturating_sub(tail)) * 10 < start;
            let ends_file = is_last && is_dense && tail >= elements.row && !is_padded && !is_like_others;
            if tail >= SHORTEST_TAIL && (ends_file || elements.is_ragged(&(start..all))?) {
                return Ok(Some((tail, true)));
            }
        }
        // Tables of positions and filters are computed, with zeros wherever the formula has them.
        let is_computed = ["pos", "filter", "basis", "mel", "window"].iter().any(|part| name.contains(part));
        let hole = if is_matrix(tensor) && !is_computed { elements.hole(zeros)? } else { None };
        Ok(hole.map(|hole| (hole.end - hole.start, hole.end == all)))
    }

    fn has_like(&self, tensor: &Tensor) -> bool {
        let is_like = |other: &&Tensor| other.index != tensor.index && other.shape == tensor.shape;
        self.run.tensors().iter().filter(is_like).any(|other| kind(other) == kind(tensor))
    }

    /// Whether its like in another layer has values.
    fn is_odd(&self, tensor: &'a Tensor) -> bool {
        is_matrix(tensor) && self.fewest_zeros.get(&kind(tensor)).is_some_and(|&fewest| fewest < tensor.numel())
    }

    /// `tensors` are neighbours, and all zero. A model starts only the last step of a branch at zero.
    fn cannot_be_zero(&self, tensors: &[&'a Tensor]) -> bool {
        let is_input =
            |tensor: &Tensor| is_matrix(tensor) && INPUTS.contains(&module(tensor)) && !is_lora(&tensor.name);
        // Where norms add 1 to their weight, as Gemma's do, the others start at zero too.
        let is_final_norm = |tensor: &Tensor| {
            let others = || self.norms.iter().filter(|it| it.index != tensor.index && it.shape == tensor.shape);
            FINAL_NORMS.contains(&module(tensor))
                && tensor.shape.len() == 1
                && !tensor.key().contains(|c: char| c.is_ascii_digit())
                && others().next().is_some()
                && others().all(|other| !other.is_all_zero())
        };
        let odd: Vec<_> = tensors.iter().filter(|tensor| self.is_odd(tensor)).collect();
        let kinds: HashSet<_> = odd.iter().map(|tensor| kind(tensor).0).collect();
        tensors.iter().any(|tensor| is_input(tensor) || is_quant_state(tensor) || is_final_norm(tensor))
            || kinds.len() > 1 && !odd.iter().all(|tensor| starts_at_zero(tensor.key()))
    }

    fn note(&self, tensors: &[&'a Tensor]) -> Option<Finding> {
        let is_odd = |tensor: &&'a Tensor| tensor.is_all_zero() && self.is_odd(tensor) && !is_lora(&tensor.name);
        let odd: Vec<_> = tensors.iter().copied().filter(is_odd).collect();
        let names = fold_names(odd.iter().map(|tensor| &tensor.name));
        let message = format!("{} all zero, unlike the same in other layers: {names}", count(odd.len(), "weight"));
        let fix = "nothing, if these layers were added to start at zero; otherwise download or copy the file again";
        (!odd.is_empty()).then(|| Finding::note(&RULE, message).fix(fix).tensors(odd))
    }
}
