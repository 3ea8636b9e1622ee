//! One JSON object as a record. Token columns skip the value tree, which is most of the reader's speed.

use ckpt_audit_formats::json::convert;
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, NumberAny, NumberInt, Peek};

use crate::record::{Record, holds_tokens};

/// Why a row could not be parsed, and at which of its bytes.
pub struct Invalid {
    pub offset: usize,
    pub cause: String,
}

impl From<JiterError> for Invalid {
    fn from(error: JiterError) -> Self {
        use JsonErrorType::*;
        let cause = match error.error_type {
            JiterErrorType::JsonError(
                EofWhileParsingList | EofWhileParsingObject | EofWhileParsingString | EofWhileParsingValue,
            ) => "the row breaks off before its JSON ends; complete it or remove it".to_owned(),
            JiterErrorType::JsonError(InvalidUnicodeCodePoint) => {
                "the text is not valid UTF-8; save the file as UTF-8".to_owned()
            }
            JiterErrorType::JsonError(TrailingCharacters) => {
                "more follows the row's closing `}`; write one object to a line, with no comma".to_owned()
            }
            cause => format!("not valid JSON ({cause}); correct the row or remove it"),
        };
        Self { offset: error.index, cause }
    }
}

pub fn parse(text: &[u8]) -> Result<Record, Invalid> {
    // `Jiter` keeps no state between values, so a new one can go on wherever another stopped.
    let from = |offset: usize| Jiter::new(&text[offset..]).with_allow_inf_nan();
    let mut record = Record::default();
    let mut key = from(0);
    let mut column = key.next_object()?.map(str::to_owned);
    let mut at = key.current_index();
    let mut longest = 0;
    while let Some(name) = column {
        let start = at;
        let within = |error: JiterError| Invalid::from(JiterError { index: start + error.index, ..error });
        let mut json = from(start);
        if let Some(tokens) = holds_tokens(&name).then(|| plain_integers(&mut json, longest)).flatten() {
            longest = longest.max(tokens.len());
            record.push_tokens(name, tokens);
        } else {
            json = from(start);
            let value = convert(&json.next_value().map_err(within)?);
            record.push(name, value).map_err(|cause| Invalid { offset: start, cause })?;
        }
        column = json.next_key().map_err(within)?.map(str::to_owned);
        if column.is_none() {
            json.finish().map_err(within)?;
            return Ok(record);
        }
        at += json.current_index();
    }
    key.finish()?;
    Ok(record)
}

/// The next value, if it is a list of integers and nothing else.
fn plain_integers(json: &mut Jiter, capacity: usize) -> Option<Vec<i64>> {
    let mut integers = Vec::with_capacity(capacity.max(64));
    let mut next: Option<Peek> = json.next_array().ok()?;
    while let Some(peek) = next {
        let NumberAny::Int(NumberInt::Int(integer)) = json.known_number(peek).ok()? else { return None };
        integers.push(integer);
        next = json.array_step().ok()?;
    }
    Some(integers)
}
