//! The small files that loading a model needs beside its weights. No rule reads these, so they are only verified.

use std::path::Path;

use crate::{Checkpoint, Fault, Format, OpenFile, json, sniff};

const JSON: &[&str] = &[
    "config.json",
    "adapter_config.json",
    "trainer_state.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "tekken.json",
    "chat_template.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "quantize_config.json",
    "model_index.json",
    "scheduler_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "params.json",
];
const SENTENCE_PIECE: &[&str] = &["tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"];
const TEXT: &[&str] = &["vocab.txt", "merges.txt", "chat_template.jinja"];

pub fn is_side_file(name: &str) -> bool {
    [JSON, SENTENCE_PIECE, TEXT].iter().any(|names| names.contains(&name))
}

/// A file with no contents, and with an observation if it is not whole.
pub fn verify(path: &Path) -> Checkpoint {
    Checkpoint::read_with(path, |file, checkpoint| {
        let name = checkpoint.name();
        if name.ends_with(".json") {
            checkpoint.format = Format::Json;
            return json::verify(file);
        }
        sniff::check_download(file)?;
        match file.bytes(file.size.saturating_sub(1), 1)?[..] {
            // A tokenizer of single characters has no merges.
            [] if name != "merges.txt" => Err(Fault::truncated(0, "it is empty")),
            [last] if name.ends_with(".jsonl") && last != b'\n' => Err(Fault::truncated(0, "its last row breaks off")),
            _ if SENTENCE_PIECE.contains(&name.as_str()) => verify_sentence_piece(file),
            _ => Ok(()),
        }
    })
}

/// A protobuf of the pieces, as field 1, and then of their settings. Llama 3 and others give the name to plain text.
fn verify_sentence_piece(file: &OpenFile) -> Result<(), Fault> {
    const PIECE: u8 = 1 << 3 | 2;
    let bytes = file.bytes(0, crate::limits::TEXT_FILE)?;
    if !matches!(bytes[..], [PIECE, _, PIECE, ..]) {
        return Ok(());
    }
    let cut = || Fault::truncated(0, "its SentencePiece model breaks off");
    let mut rest = &bytes[..];
    let mut has_settings = false;
    while let [tag @ (PIECE | 0x12 | 0x1a | 0x22 | 0x2a), field @ ..] = rest {
        let digits = field.iter().take(5).position(|byte| *byte < 0x80).ok_or_else(cut)? + 1;
        let length = field[..digits].iter().rfold(0, |length, byte| length << 7 | usize::from(byte & 0x7f));
        rest = field.get(digits + length..).ok_or_else(cut)?;
        has_settings |= *tag != PIECE;
    }
    if has_settings { Ok(()) } else { Err(cut()) }
}
