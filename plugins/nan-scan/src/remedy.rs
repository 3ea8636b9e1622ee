//! Why each kind of operation makes NaN or infinity, and what to do about it.

use ckpt_audit_sdk::Dtype;

use crate::origin::Operation;

/// The square of anything larger is past the end of float16.
pub const SQUARE_OVERFLOWS: f64 = 256.0;

const ROOTS: [&str; 3] = ["sqrt", "rsqrt", "pow"];
const NORMS: [&str; 7] = ["linalg_vector_norm", "norm", "std", "std_mean", "cdist", "euclidean_dist", "pdist"];
const LOGARITHMS: [&str; 6] = ["log", "log2", "log10", "log1p", "xlogy", "logit"];
const ARCS: [&str; 5] = ["acos", "asin", "atanh", "acosh", "atan2"];
const QUOTIENTS: [&str; 5] = ["div", "reciprocal", "addcdiv", "remainder", "fmod"];
const AVERAGES: [&str; 7] = ["mean", "var", "std", "var_mean", "std_mean", "median", "nanmean"];

pub struct Remedy {
    pub why: Option<String>,
    pub fix: String,
    pub is_overflow: bool,
}

fn said(why: &str, fix: &str) -> Remedy {
    Remedy { why: Some(why.to_owned()).filter(|why| !why.is_empty()), fix: fix.to_owned(), is_overflow: false }
}

pub fn remedy(operation: Operation) -> Remedy {
    let mut remedy = of_kind(operation);
    // The loss was finite, so something took the value out again.
    if operation.word("spoils") == Some("gradients") && !operation.has("node") && !operation.has("given") {
        let masked = "Later code masked that out of the loss, but the backward pass multiplies it by 0, which is NaN";
        remedy.why = Some(remedy.why.map_or(masked.to_owned(), |why| format!("{why}. {masked}")));
        remedy.fix += "; torch.where on its result is not enough, so replace the masked values of its input";
    }
    remedy
}

fn of_kind(operation: Operation) -> Remedy {
    let (op, result, is_backward) = (operation.op(), operation.result(), operation.has("node"));
    let ranges: Vec<_> = operation.operands().map(|operand| operand.range().unwrap_or((0.0, 0.0))).collect();
    let ((least, most), second) = (ranges.first().copied().unwrap_or((0.0, 0.0)), ranges.get(1).copied());
    let is_empty = operation.operands().next().is_some_and(|operand| operand.size() == 0.0);
    let is_whole_power = op == "pow" && second.is_none_or(|(power, _)| power >= 1.0 && power.fract() == 0.0);
    let (low, high) = if op == "reciprocal" { (least, most) } else { second.unwrap_or((0.0, 0.0)) };
    match op {
        _ if let Some((kind, _)) = operation.bad_from_the_start() => match kind {
            "input" => said("", "mend that row, or the preprocessing that makes it"),
            "buffer" => said(
                "",
                "start from a save that passes. If the forward pass writes to it, this step may have spoilt it",
            ),
            "tensor" => said("", "find the code that made it, which ran before the step's first module"),
            _ => said("", "start from weights that pass; training on cannot repair these"),
        },
        _ if operation.has("is_foreign") => said(
            "A kernel outside PyTorch wrote it, or nothing did",
            "check the custom kernel that fills it against a plain version, and that it writes every element",
        ),
        _ if op.contains("ctc_loss") => said(
            "No alignment exists when a target, with a blank between its repeats, is longer than its input",
            "filter out the rows whose target is too long for their input, or downsample less; zero_infinity=True ignores them",
        ),
        _ if let Some(mask) = operation.word("mask") => match op.contains("softmax") || op.contains("attention") {
            true => said(
                &format!("The mask from {mask} hides a whole row, and a softmax with nothing to see is 0/0"),
                "let every row see one position, or mask with torch.finfo(dtype).min in place of minus infinity",
            ),
            false => said(
                &format!("It read a value that the mask from {mask} had made infinite"),
                "keep labels and weights off the masked places, or mask with a large finite number",
            ),
        },
        _ if is_empty || op.starts_with("nll_loss") && result.nan() > 0 => said(
            if is_empty {
                "It is a mean of nothing, which is 0/0"
            } else {
                "Every label is ignored, and a mean of nothing is 0/0"
            },
            "take the sum and divide by a count that is clamped to 1, or leave the term out when it has no element",
        ),
        _ if AVERAGES.contains(&op) && !is_backward && result.nan() > 0 && result.dtype() != Dtype::F16 => said(
            "The variance of one value is 0/0",
            "pass correction=0, or give it two values or more, as with drop_last=True",
        ),
        _ if ROOTS.contains(&op) && !is_whole_power && least < 0.0 => said(
            "A negative number has no root",
            "clamp its input to a small positive value first, as with x.clamp_min(1e-12)",
        ),
        _ if ROOTS.contains(&op) && !is_whole_power && least == 0.0 || NORMS.contains(&op) && is_backward => said(
            if is_backward { "The slope of a root at 0 is infinite" } else { "It divides by the root of 0" },
            "add an eps under the root, as in (x + 1e-12).sqrt(), or in float16 1e-6; masking its result is not enough",
        ),
        _ if LOGARITHMS.contains(&op) && (!is_backward || least <= 0.0) => said(
            if result.nan() > 0 && !is_backward {
                "A negative number has no logarithm"
            } else {
                "The logarithm of 0 is minus infinity"
            },
            "clamp its input to a small positive value, or compute from logits with log_softmax, logsigmoid or logsumexp",
        ),
        _ if ARCS.contains(&op) => said(
            match op {
                "atan2" => "It has no slope at (0, 0)",
                _ if is_backward => "Its slope at 1 and -1 is infinite",
                _ => "Its input is outside its domain, as rounding can make a cosine",
            },
            "keep its input inside the domain by an eps, as with x.clamp(-1 + 1e-6, 1 - 1e-6)",
        ),
        _ if QUOTIENTS.contains(&op) && low <= 0.0 && high >= 0.0 => {
            said("It divides by 0", "add an eps to the divisor, or clamp it away from 0; if it is a count, to 1")
        }
        _ if op.contains("norm") && result.nan() > 0 && most.max(-least) < 1e4 && !is_backward => {
            said("It divides by a variance of 0", "give it an eps that is not 0 in its dtype")
        }
        _ if op.contains("cholesky") || op.starts_with("linalg") && !op.contains("norm") => said(
            "Its matrix is singular or has repeated eigenvalues",
            "add a small multiple of the identity to the matrix, and compute it in float64",
        ),
        _ if result.inf() > 0 || result.dtype() == Dtype::F16 || most.max(-least) > 1e18 => {
            overflow(operation, most.max(-least))
        }
        _ => said(
            "",
            "keep its inputs inside its domain; if they are, try it on another device, since its kernel may be at fault",
        ),
    }
}

fn overflow(operation: Operation, peak: f64) -> Remedy {
    let (op, is_half) = (operation.op(), operation.result().dtype() == Dtype::F16);
    let why = match op {
        "pow" | "mul" if is_half && peak > SQUARE_OVERFLOWS && !operation.has("node") => {
            "That is an overflow: float16 ends at 65504, so it cannot hold the square of anything over 256"
        }
        _ if is_half => "That is an overflow: float16 ends at 65504",
        _ => "That is an overflow: float32 and bfloat16 end at 3.4e38",
    };
    let fix = match op {
        "exp" | "expm1" | "cosh" | "sinh" => {
            "subtract the maximum first or clamp its input, or use logsumexp or softplus"
        }
        _ if is_half => "compute it with more range than float16",
        _ => "find why its inputs have grown so large: a rate that is too high, an unscaled input or a bad weight",
    };
    Remedy { is_overflow: true, ..said(why, fix) }
}
