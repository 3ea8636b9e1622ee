use ckpt_audit_sdk::{Finding, Report, Result, Row, Rule};

use super::Check;
use crate::kept::Kept;
use crate::setup::{Setup, is_attended};
use crate::tally::Tally;

pub const RULE: Rule = Rule::new(
    "double-bos",
    "Rows begin with two start tokens",
    "Checks whether a sequence's first two attended tokens are both the start token. This is a warning.

It happens when a chat template writes the start token and the tokenizer then adds its own. The model is trained on \
a beginning that it will not see in use, and some families lose much of their quality.

Where the start token also pads and rows have no attention mask, left padding looks the same. Then it is reported \
only if no row begins with just one, or with more than two.

Tokenize templated text with add_special_tokens=False, or take the start token out of the text.",
);

#[derive(Default)]
pub struct DoubleBos {
    rows: Tally,
    /// Rows whose two start tokens could be left padding, and whether other rows show that they are.
    doubtful: Tally,
    is_padding: bool,
}

impl Check for DoubleBos {
    fn visit(&mut self, setup: &Setup, row: &Row, _: &Kept) {
        let Some(bos) = setup.data.bos else { return };
        let may_pad = setup.data.pad.map_or(setup.data.eos.contains(&bos), |pad| pad == bos);
        for sequence in row.sequences {
            let attended = sequence.input_ids.iter().enumerate().skip_while(|&(at, _)| !is_attended(sequence, at));
            let run = attended.take_while(|&(at, &id)| id == bos && is_attended(sequence, at)).count();
            match (may_pad && sequence.attention_mask.is_none(), run) {
                (true, 2) => self.doubtful.add(row),
                (true, _) => self.is_padding = true,
                (false, 2..) => self.rows.add(row),
                (false, _) => {}
            }
        }
    }

    fn conclude(&self, setup: &Setup, rows: u64, report: &mut Report) -> Result<()> {
        if setup.data.bos.is_none() {
            report.inapplicable(&RULE, "the model has no start token");
        }
        let affected = if self.rows.any() || self.is_padding { &self.rows } else { &self.doubtful };
        if let (true, Some(bos)) = (affected.any(), setup.data.bos) {
            let message = format!(
                "in {}, the start token (id {bos}) comes twice, usually from the template and then the tokenizer. \
                 The model will see only one in use.",
                affected.of(rows, setup),
            );
            let finding = Finding::warning(&RULE, message)
                .fix("tokenize templated text with `add_special_tokens=False`, or take the start token out of the text")
                .evidence("bos", bos);
            report.add(affected.attach(rows, finding));
        }
        Ok(())
    }
}
