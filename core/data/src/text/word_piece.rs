//! The tokenizer of BERT and ERNIE, for a model that has only a `vocab.txt`.

use ckpt_audit_sdk::Value;
use serde_json::json;

use crate::model::ModelFiles;

pub const SPECIAL_TOKENS: [(&str, &str); 5] = [
    ("unk_token", "[UNK]"),
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("pad_token", "[PAD]"),
    ("mask_token", "[MASK]"),
];

/// PaddleNLP splits at symbols as well as at punctuation, and takes a few letters for symbols.
const PADDLE_SYMBOLS: &str = r"[\p{S}\x{B2}\x{BA}\x{3007}\x{B5}\x{D8}\x{14B}\x{1B1}]";

/// The `tokenizer.json` that does what the Python class does with this vocabulary.
pub fn describe(vocabulary: &str, model: &ModelFiles) -> String {
    let ids: serde_json::Map<_, _> =
        vocabulary.lines().zip(0..).map(|(word, id)| (word.to_owned(), json!(id))).collect();
    let specials = SPECIAL_TOKENS.map(|(name, usual)| model.special_token(name).unwrap_or(usual));
    let [unknown, cls, sep, ..] = specials;
    let added = specials.iter().filter_map(|&token| {
        Some(json!({"id": ids.get(token)?, "content": token, "special": true, "normalized": false,
                    "single_word": false, "lstrip": false, "rstrip": false}))
    });
    let ends = ids.get(cls).zip(ids.get(sep));
    let flag = |key| Value::as_bool(model.tokenizer_config.get(key));
    let mut splitters = vec![json!({"type": "BertPreTokenizer"})];
    if model.find("model_state.pdparams").is_some() || model.family() == Some("ernie") {
        splitters.push(
            json!({"type": "Split", "pattern": {"Regex": PADDLE_SYMBOLS}, "behavior": "Isolated", "invert": false}),
        );
    }
    let description = json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "strip_accents": flag("strip_accents"),
                       "handle_chinese_chars": flag("tokenize_chinese_chars").unwrap_or(true),
                       "lowercase": flag("do_lower_case").unwrap_or(true)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "post_processor": ends.map(|ends| json!({"type": "BertProcessing", "cls": [cls, ends.0], "sep": [sep, ends.1]})),
        "model": {"type": "WordPiece", "vocab": ids, "unk_token": unknown, "continuing_subword_prefix": "##",
                  "max_input_chars_per_word": 100},
    });
    description.to_string()
}
