//! What the trainer leaves of a row.

use ckpt_audit_sdk::{Fate, Row, Sequence};

use crate::setup::Setup;

pub struct Kept<'a> {
    pub fate: &'a Fate,
    /// One for each of the row's sequences, or none when the row is not trained on.
    pub sequences: &'a [Sequence<'a>],
}

/// Cuts a row once for all the rules.
pub fn with_kept(setup: &Setup, row: &Row, visit: impl FnOnce(&Kept)) {
    let fate = &setup.cutting.fate(row.sequences);
    let Fate::Cut(parts) = fate else {
        let is_left_out = matches!(fate, Fate::Dropped | Fate::Refused);
        return visit(&Kept { fate, sequences: if is_left_out { &[] } else { row.sequences } });
    };
    let columns: Vec<_> = (row.sequences.iter().zip(parts))
        .map(|(whole, kept)| {
            (kept.of(whole.input_ids), kept.of(whole.labels), whole.attention_mask.map(|it| kept.of(it)))
        })
        .collect();
    let mut sequences = row.sequences.to_vec();
    for (sequence, (ids, labels, mask)) in sequences.iter_mut().zip(&columns) {
        (sequence.input_ids, sequence.labels, sequence.attention_mask) = (ids, labels, mask.as_deref());
    }
    visit(&Kept { fate, sequences: &sequences });
}
