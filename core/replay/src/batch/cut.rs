//! Rows as the recipe's `long_rows` leaves them.

use std::borrow::Cow;

use ckpt_audit_sdk::{Fate, LongRows};

use crate::losses::Loss;
use crate::settings::Settings;
use crate::{Error, Result, Row, Sequence};

/// `None` for a row that is dropped.
pub fn cut<'a>(row: Cow<'a, Row>, settings: &Settings) -> Result<Option<Cow<'a, Row>>> {
    let cutting = &settings.cutting;
    // Padding keeps the start by itself, and KTO joins a prompt to another row's answer before that.
    if cutting.long_rows == LongRows::KeepStart || matches!(settings.loss, Loss::Span | Loss::Seq2Seq) {
        return Ok(Some(row));
    }
    let sequences: Vec<_> = row.sequences.iter().map(borrowed).collect();
    let too_long = |outcome: &str| {
        let (number, way, length) = (row.number, cutting.long_rows, cutting.length_needed(&sequences));
        Error::Data(format!(
            "row {number} is longer than max_length, and under long_rows={way} {outcome}; use --set max_length={length} \
             or --set long_rows=keep-start"
        ))
    };
    match cutting.fate(&sequences) {
        Fate::Whole => Ok(Some(row)),
        Fate::Cut(parts) => {
            let sequences = row.sequences.iter().zip(parts).map(|(whole, kept)| Sequence {
                side: whole.side,
                input_ids: kept.of(&whole.input_ids),
                labels: kept.of(&whole.labels),
                attention_mask: whole.attention_mask.as_ref().map(|mask| kept.of(mask)),
                types: whole.types.as_ref().map(|types| kept.of(types)),
                marks: None,
            });
            Ok(Some(Cow::Owned(Row { sequences: sequences.collect(), packed: row.packed.clone(), ..*row })))
        }
        Fate::Dropped => Ok(None),
        Fate::Refused => Err(too_long("the trainer stops at it")),
        _ => Err(too_long("it runs on into the next block, which replay does not implement")),
    }
}

fn borrowed(sequence: &Sequence) -> ckpt_audit_sdk::Sequence<'_> {
    let mut borrowed = ckpt_audit_sdk::Sequence::default();
    (borrowed.side, borrowed.input_ids, borrowed.labels) = (sequence.side, &sequence.input_ids, &sequence.labels);
    borrowed
}
