use ckpt_audit_sdk::{Finding, Report, Result, Row, Rule, Sequence, text};

use super::Check;
use crate::columns::has_labels;
use crate::kept::Kept;
use crate::setup::{Setup, Task, is_attended};
use crate::tally::Tally;

pub const RULE: Rule = Rule::new(
    "padding-supervised",
    "Padding has labels",
    "Checks for labels on padding: on positions that the attention mask hides, and on pad tokens that end a sequence \
or a decoder's labels. This is a warning.

Padding is trivial to predict. It makes the loss look better than it is, drowns the gradient of the real tokens, and \
teaches the model to write pad tokens.

One end token after the text is not padding, even where the pad token is the end token and the mask hides it. Where \
the two are the same and the mask hides nothing, it takes a run of three to count.

Set the labels to -100 wherever attention_mask is 0.",
);

/// A template and a tokenizer may each add an end token; more in a row are padding.
const RUN_OF_END_TOKENS: usize = 3;

#[derive(Default)]
pub struct PaddingSupervised {
    rows: Tally,
    on_padding: u64,
    labels: u64,
    has_looked: bool,
}

impl Check for PaddingSupervised {
    fn visit(&mut self, setup: &Setup, row: &Row, kept: &Kept) {
        // Without labels of its own, a row's padding is the collator's to mask.
        if setup.task == Task::Other || !has_labels(row) {
            return;
        }
        self.has_looked = true;
        let sequences = row.sequences.iter().zip(kept.sequences);
        let is_seq2seq = setup.task == Task::Seq2Seq;
        for (_, sequence) in sequences.filter(|(whole, _)| is_seq2seq || whole.labels.len() == whole.input_ids.len()) {
            let count = match is_seq2seq {
                true => padded_targets(setup, sequence),
                false => hidden_labels(setup, sequence).max(trailing_pad_labels(setup, sequence)),
            };
            self.labels += sequence.labels.iter().skip(setup.shift()).filter(|&&label| label >= 0).count() as u64;
            if count > 0 {
                self.rows.add(row);
                self.on_padding += count as u64;
            }
        }
    }

    fn conclude(&self, setup: &Setup, rows: u64, report: &mut Report) -> Result<()> {
        if !self.has_looked {
            report.inapplicable(&RULE, "no row brings its own labels for the next token");
        } else if self.rows.any() {
            let message = format!(
                "in {}, padding is supervised: {} of all labels. The loss looks too good, and the model learns to pad.",
                self.rows.of(rows, setup),
                text::percent(self.on_padding as f64 / self.labels as f64),
            );
            let padding =
                if setup.task == Task::Seq2Seq { "labels == tokenizer.pad_token_id" } else { "attention_mask == 0" };
            let finding = Finding::warning(&RULE, message)
                .fix(format!("pad `labels` with -100: `labels[{padding}] = -100`"))
                .evidence("padding_labels", self.on_padding);
            report.add(self.rows.attach(rows, finding));
        }
        Ok(())
    }
}

/// A decoder's labels are its own text, which ends with the end token.
fn padded_targets(setup: &Setup, sequence: &Sequence) -> usize {
    let Some(pad) = setup.data.pad else { return 0 };
    let count = sequence.labels.iter().rev().take_while(|&&label| label == pad).count();
    match setup.data.eos.contains(&pad) {
        true if count >= RUN_OF_END_TOKENS => count - 1,
        true => 0,
        false => count,
    }
}

fn hidden_labels(setup: &Setup, sequence: &Sequence) -> usize {
    // A mask that hides everything is `empty-attention`'s to report.
    let Some(mask) = sequence.attention_mask.filter(|mask| mask.contains(&0) && mask.iter().any(|&bit| bit != 0))
    else {
        return 0;
    };
    let ends_text = |at: usize| mask[at - 1] != 0 && setup.data.eos.contains(&sequence.labels[at]);
    let end = mask.len().min(sequence.labels.len());
    (1..end).filter(|&at| mask[at] == 0 && sequence.labels[at] >= 0 && !ends_text(at)).count()
}

fn trailing_pad_labels(setup: &Setup, sequence: &Sequence) -> usize {
    let Some(pad) = setup.data.pad else { return 0 };
    let length = sequence.input_ids.len();
    let run = (1..length).rev().take_while(|&at| sequence.input_ids[at] == pad);
    let count = run.filter(|&at| sequence.labels[at] == pad && is_attended(sequence, at)).count();
    match setup.data.eos.contains(&pad) {
        true if count >= RUN_OF_END_TOKENS => count - 1,
        true => 0,
        // A pad id may be a word too, such as `<unk>`, and a chunk of text may happen to end with it.
        false if count == 1 && !setup.data.eos.contains(&sequence.input_ids[length - 2]) => 0,
        false => count,
    }
}
