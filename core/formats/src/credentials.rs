//! Keeps passwords and tokens out of what the program says.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::bytes::{Captures, Regex, RegexBuilder};

pub const HIDDEN: &str = "***";

/// Nearly all text matches none, and then the patterns need not be compiled or tried one by one.
static ANY: LazyLock<Regex> = LazyLock::new(|| compile(&Vec::from_iter(patterns()).join("|")));
static PATTERNS: LazyLock<Vec<Regex>> = LazyLock::new(|| patterns().map(|pattern| compile(&pattern)).collect());

/// The Python package hides the same in the steps that it captures.
fn patterns() -> impl Iterator<Item = String> {
    let listed = include_str!("../../python/ckpt_audit/credentials.txt").lines();
    let mut lines = listed.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let name = lines.next().unwrap_or_default();
    lines.map(move |line| line.replace("<name>", name))
}

fn compile(pattern: &str) -> Regex {
    let mut builder = RegexBuilder::new(pattern);
    builder.case_insensitive(true).unicode(false).build().expect("the tests compile every pattern")
}

/// The text with each credential in it replaced by [`HIDDEN`].
pub fn redact(text: &str) -> Cow<'_, str> {
    if !ANY.is_match(text.as_bytes()) {
        return text.into();
    }
    let hide = |text: Vec<u8>, pattern: &Regex| pattern.replace_all(&text, without_groups).into_owned();
    String::from_utf8_lossy(&PATTERNS.iter().fold(text.into(), hide)).into_owned().into()
}

/// Whether a setting of this name holds a credential, whatever its value.
pub fn is_named(key: &str) -> bool {
    redact(&format!("{key}=anything")) == format!("{key}={HIDDEN}")
}

fn without_groups(found: &Captures) -> Vec<u8> {
    let whole = found.get_match();
    let mut text = whole.as_bytes().to_vec();
    // A pattern's groups are alternatives.
    if let Some(secret) = found.iter().skip(1).flatten().next() {
        text.splice(secret.start() - whole.start()..secret.end() - whole.start(), HIDDEN.bytes());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_hidden_and_their_surroundings_stay() {
        let token = format!("hf_{}", "aB".repeat(17));
        for (text, wanted) in [
            ("https://me:hunter2@host/m: no such file", "https://***@host/m: no such file"),
            ("https:/me:p@ss/w#rd@host:8080/m", "https:/***@host:8080/m"),
            ("git+https://s3cr3t@host/m", "git+https://***@host/m"),
            ("`https://me:hunte` is no number", "`https://me:*** is no number"),
            ("https://host/m?X-Amz-Signature=1f&a=b: gone", "https://host/m?***: gone"),
            ("host/m?sig=1f&a=b", "host/m?sig=***&a=b"),
            ("hub_token: s3cr3t", "hub_token: ***"),
            (r#"{"api_key": "two words", "lr": 1}"#, r#"{"api_key": "***", "lr": 1}"#),
            ("os.environ['WANDB_API_KEY'] = 'x'", "os.environ['WANDB_API_KEY'] = '***'"),
            ("invalid value 'hub_token=s3cr3t' for", "invalid value 'hub_token=***' for"),
            ("export HF_TOKEN=s3cr3t; lr=1", "export HF_TOKEN=***; lr=1"),
            ("login(token=\"s3cr3t-s3cr3t\")", "login(token=\"***\")"),
            ("swanlab_token=0123456789abcdef", "swanlab_token=***"),
            ("train.py --token s3cr3t --hub-token 'a b' --lr 1", "train.py --token *** --hub-token '***' --lr 1"),
            ("-H 'Authorization: Bearer s3cr3t'", "-H 'Authorization: Bearer ***'"),
            (&format!("optimizer={token}, lr=1"), "optimizer=***, lr=1"),
        ] {
            assert_eq!(redact(text), wanted);
            assert_eq!(redact(wanted), wanted);
        }
    }

    #[test]
    fn paths_and_tokenizers_tokens_are_spared() {
        for text in [
            "runs/max_token=512_lr_3e-5/checkpoint-5",
            "runs/token=abcdefghij/secret=none/model.pt",
            "hf_Llama3Instruct8B/sk-learn-baseline/2025-01-01T10:00:00/a@b.pt",
            "hf://datasets/me/rows@main",
            "http://localhost:8080/a",
            "eos_token=<|im_end|>, pad_token: </s>, max_tokens=100000000",
            "secret_encoder.weight: 1 NaN value",
            "--hub_token (line 4) and --token --lr",
        ] {
            assert_eq!(redact(text), text);
        }
        assert_eq!(
            ["hub_token", "token", "eos_token", "tokens", "key"].map(is_named),
            [true, true, false, false, false]
        );
    }
}
