//! One JSON object as a record. Token columns skip the value tree, which is most of the reader's speed.

use ckpt_audit_formats::json::convert;
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType};

use super::integers::leading_list;
use crate::limits::ROW_VALUES;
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
    let mut cursor = Cursor { text, at: 0 };
    let mut record = Record::default();
    let mut room = ROW_VALUES;
    let mut column = cursor.step(|json| Ok(json.next_object()?.map(str::to_owned)))?;
    while let Some(name) = column {
        let offset = cursor.at;
        if let Some((tokens, length)) = holds_tokens(&name).then(|| leading_list(&text[offset..])).flatten() {
            cursor.at += length;
            record.push_tokens(name, tokens);
        } else {
            if text.len() > ROW_VALUES {
                let cause = format!("this row is past the limit of {ROW_VALUES} values; split it into rows");
                room = room.checked_sub(cursor.count_values()?).ok_or(Invalid { offset, cause })?;
            }
            let value = cursor.step(|json| Ok(convert(&json.next_value()?)))?;
            record.push(name, value).map_err(|cause| Invalid { offset, cause })?;
        }
        column = cursor.step(|json| Ok(json.next_key()?.map(str::to_owned)))?;
    }
    cursor.step(|json| json.finish()).map(|()| record)
}

/// A place in a row. `Jiter` keeps no state between values, so a new one can go on from any.
struct Cursor<'a> {
    text: &'a [u8],
    at: usize,
}

impl Cursor<'_> {
    /// At least as many as the next value holds, without building them: each takes tens of times its text.
    fn count_values(&self) -> Result<usize, Invalid> {
        let mut after = Cursor { ..*self };
        after.step(|json| json.next_skip())?;
        Ok(match self.text[self.at..after.at].trim_ascii_start() {
            [b'"', ..] => 1,
            nested => 1 + memchr::memchr3_iter(b',', b'[', b'{', nested).count(),
        })
    }

    fn step<T>(&mut self, read: impl FnOnce(&mut Jiter) -> Result<T, JiterError>) -> Result<T, Invalid> {
        let mut json = Jiter::new(&self.text[self.at..]).with_allow_inf_nan();
        let value = read(&mut json).map_err(|error| JiterError { index: self.at + error.index, ..error })?;
        self.at += json.current_index();
        Ok(value)
    }
}
