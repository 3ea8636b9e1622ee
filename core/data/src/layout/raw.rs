//! Rows of text, tokenized as TRL does it.

use ckpt_audit_sdk::{IGNORE_INDEX, Side, Value};

use crate::record::{Record, Tokens};
use crate::text::{Chat, Tokenizer};

#[derive(Clone, Copy, PartialEq)]
pub enum Supervise {
    Completion,
    /// TRL's default: every token, unless the row sets a prompt apart.
    AllButPrompts,
    All,
}

/// Plain text or a conversation.
#[derive(Clone)]
pub enum Content {
    Text(String),
    Turns(Vec<Value>),
}

pub enum RawRow {
    Whole(Content),
    /// A prompt, and that prompt with each of its answers.
    Answered(Content, Vec<(Side, Content)>),
}

impl RawRow {
    pub fn recognise(record: &Record, text_column: &str) -> Option<Self> {
        let column = |name: &str| Content::of(record.field(name));
        let prompt = column("prompt");
        let turns =
            || ["messages", "conversations"].into_iter().filter_map(column).find(|c| matches!(c, Content::Turns(_)));
        if let (Some(chosen), Some(rejected)) = (column("chosen"), column("rejected")) {
            // In LLaMA-Factory's pairs the conversation is the prompt, and each answer one message.
            let history = turns().filter(|_| matches!(record.field("chosen"), Value::Map(_)));
            let prompt = history.or(prompt).map(|prompt| prompt.into_prompt_for(&chosen));
            // Without a prompt of their kind the answers hold it themselves, as what they begin with.
            let (prompt, chosen, rejected) = match prompt.and_then(|p| Some((p.then(&chosen)?, p.then(&rejected)?, p)))
            {
                Some((chosen, rejected, prompt)) => (prompt, chosen, rejected),
                None => (chosen.shared_start(&rejected)?, chosen, rejected),
            };
            return Some(Self::Answered(prompt, vec![(Side::Chosen, chosen), (Side::Rejected, rejected)]));
        }
        if let (Some(prompt), Some(completion)) = (prompt, column("completion")) {
            let whole = prompt.then(&completion)?;
            return Some(Self::Answered(prompt, vec![(Side::Single, whole)]));
        }
        turns().or_else(|| column(text_column)).map(Self::Whole)
    }

    pub fn tokenize(
        &self,
        record: &Record,
        tokenizer: &Tokenizer,
        supervise: Supervise,
    ) -> Result<Vec<Tokens>, String> {
        let encode = |content: &Content, is_prompt: bool| match content {
            Content::Text(text) if is_prompt => tokenizer.encode(text, true),
            Content::Text(text) => tokenizer.encode(&tokenizer.with_end_token(text), true),
            Content::Turns(turns) => Chat::new(tokenizer, record)?.encode(turns, is_prompt),
        };
        match self {
            Self::Whole(Content::Turns(turns)) if supervise == Supervise::Completion => {
                let (ids, labels) = Chat::new(tokenizer, record)?.encode_with_labels(turns)?;
                Ok(vec![Tokens { side: Side::Single, ids, labels, attention: None, marks: None }])
            }
            Self::Whole(content) => Ok(vec![supervised_from(0, Side::Single, encode(content, false)?)]),
            Self::Answered(prompt, wholes) => {
                let is_preference = wholes.len() > 1 || !record.field("label").is_null();
                let prompt = match prompt {
                    _ if supervise == Supervise::All && !is_preference => Vec::new(),
                    Content::Turns(turns) if turns.is_empty() => Vec::new(),
                    _ => encode(prompt, true)?,
                };
                let encoded: Vec<_> = wholes.iter().map(|(_, whole)| encode(whole, false)).collect::<Result<_, _>>()?;
                // Tokens may merge across the boundary, so the answer starts where the ids first differ.
                let start = encoded.iter().map(|ids| shared_length(&prompt, ids)).min().unwrap_or(0);
                Ok(wholes.iter().zip(encoded).map(|((side, _), ids)| supervised_from(start, *side, ids)).collect())
            }
        }
    }
}

impl Content {
    fn of(value: &Value) -> Option<Self> {
        match value {
            Value::Text(text) => Some(Self::Text(text.clone())),
            Value::List(turns) => turns.iter().map(turn).collect::<Option<_>>().map(Self::Turns),
            Value::Map(_) => Some(Self::Turns(vec![turn(value)?])),
            _ => None,
        }
    }

    /// A text before a bare assistant's turn is what the user said.
    fn into_prompt_for(self, answer: &Self) -> Self {
        match (self, answer) {
            (Self::Text(text), Self::Turns(turns)) if turns.len() == 1 => {
                Self::Turns(vec![Value::map([("role", "user".into()), ("content", text.into())])])
            }
            (prompt, _) => prompt,
        }
    }

    fn then(&self, more: &Self) -> Option<Self> {
        match (self, more) {
            (Self::Text(text), Self::Text(more)) => Some(Self::Text(format!("{text}{more}"))),
            (Self::Turns(turns), Self::Turns(more)) => Some(Self::Turns([&turns[..], more].concat())),
            _ => None,
        }
    }

    fn shared_start(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Self::Text(text), Self::Text(other)) => {
                let shared = &text[..text.floor_char_boundary(shared_length(text.as_bytes(), other.as_bytes()))];
                Some(Self::Text(shared.strip_suffix(' ').unwrap_or(shared).to_owned()))
            }
            (Self::Turns(turns), Self::Turns(other)) => {
                let length = shared_length(turns, other).min(turns.len().saturating_sub(1));
                Some(Self::Turns(turns[..length].to_vec()))
            }
            _ => None,
        }
    }
}

/// A message as transformers hands it to a template: without null fields. ShareGPT's spelling is translated.
fn turn(message: &Value) -> Option<Value> {
    if message.get("role").as_str().is_some() {
        return Some(Value::map(message.entries().iter().filter(|(_, value)| !value.is_null()).cloned()));
    }
    let role = match message.get("from").as_str()? {
        "human" => "user",
        "gpt" => "assistant",
        other => other,
    };
    Some(Value::map([("role", role.into()), ("content", message.get("value").as_str()?.into())]))
}

fn shared_length<T: PartialEq>(one: &[T], other: &[T]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}

fn supervised_from(start: usize, side: Side, ids: Vec<i64>) -> Tokens {
    let mut labels = ids.clone();
    labels[..start].fill(IGNORE_INDEX);
    Tokens { side, ids, labels, attention: None, marks: None }
}
