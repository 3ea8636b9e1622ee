//! Tokenizer classes for which transformers 5 keeps the file's vocabulary, but splits text its own way.

use ckpt_audit_sdk::Value;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

/// The families for which transformers is known to trust a `tokenizer_class` of `GPT2Tokenizer`.
const TRUSTED: [&str; 2] = ["gpt2", "llama"];

/// SmolLM2's file splits off digits first, for one, and `GPT2Tokenizer` does not.
pub fn apply(tokenizer: &mut tokenizers::Tokenizer, settings: &Value, family: Option<&str>) {
    let class = settings.get("tokenizer_class").as_str().map(|class| class.trim_end_matches("Fast"));
    if class == Some("GPT2Tokenizer") && family.is_none_or(|family| TRUSTED.contains(&family)) {
        let add_prefix_space = settings.get("add_prefix_space").as_bool().unwrap_or(false);
        tokenizer.with_pre_tokenizer(Some(ByteLevel::new(add_prefix_space, true, true)));
    }
}
