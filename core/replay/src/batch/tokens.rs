//! A micro-batch's examples as the tables that a model reads.

use ckpt_audit_sdk::IGNORE_INDEX;

use super::examples::Example;
use crate::losses::Loss;
use crate::models::Sizes;
use crate::settings::Settings;
use crate::{Marks, Sequence};

/// Attention's work grows with the square of the length. Past this and the model's context, a row is an uncut file.
const LONGEST_ROW: usize = 1 << 16;

/// Lines padded on the right to one length, end to end.
#[derive(Default)]
pub struct Tokens {
    pub length: usize,
    pub ids: Vec<u32>,
    pub attended: Vec<bool>,
    /// Where in its line each token's document starts.
    pub starts: Vec<u32>,
    /// For each line, how many of its first tokens all see one another.
    pub prefixes: Vec<usize>,
    /// Rows of the position table, and of the token type table.
    pub positions: Vec<u32>,
    pub types: Vec<u32>,
    /// Under [`Numbering::Blanks`], the second position of each token.
    pub answer_positions: Vec<u32>,
    pub answers: Answers,
    /// How many terms each of a pass's sums has. Each line has a sum, and under ORPO a second for its prompt.
    pub counts: Vec<usize>,
    /// What an encoder reads, where these tokens are its decoder's.
    pub source: Option<Box<Tokens>>,
}

/// What the logits are held against.
pub enum Answers {
    /// What each position should predict.
    Tokens(Vec<Option<Target>>),
    /// Whether an answer starts at each position, and whether one ends.
    Marks(Vec<[f32; 2]>),
    /// Each line's class, or its number.
    Classes(Vec<f64>),
}

impl Default for Answers {
    fn default() -> Self {
        Self::Tokens(Vec::new())
    }
}

#[derive(Clone, Copy)]
pub struct Target {
    pub token: u32,
    /// Which sum its log-probability goes to.
    pub sum: u32,
}

/// How a model numbers its tokens, and what else it works out from their ids.
#[derive(Clone, Copy)]
pub enum Numbering {
    Plain,
    /// Where a row has no mask, the pad token is hidden.
    HidingPadding,
    /// RoBERTa counts from after this id, and skips the tokens that have it.
    AfterPadding(u32),
    /// A decoder reads this token and then the labels.
    Shifted(u32),
    /// ChatGLM-6B's prompt is seen both ways and ends at `start`. The answer has the position of the blank that it
    /// fills, which is the first of these kinds that the row has.
    Blanks {
        start: u32,
        blanks: [u32; 2],
    },
}

impl Tokens {
    pub fn lines(&self) -> usize {
        self.ids.len() / self.length
    }

    pub fn supervised(&self) -> usize {
        self.counts[..self.lines()].iter().sum()
    }
}

pub struct Padder<'a> {
    pub settings: &'a Settings,
    pub sizes: Sizes,
    pub pad: u32,
}

impl Padder<'_> {
    fn kept<'v, T>(&self, values: &'v [T]) -> &'v [T] {
        &values[..values.len().min(self.settings.max_length.unwrap_or(usize::MAX))]
    }

    pub fn length_of(&self, line: &Example) -> usize {
        line.documents.iter().map(|document| self.kept(&document.input_ids).len()).sum()
    }

    pub fn check(&self, line: &Example) -> Result<(), String> {
        let (classes, target) = (self.sizes.classes, line.target);
        if classes > 1 && !(target.fract() == 0.0 && (0.0..classes as f64).contains(&target)) {
            return Err(format!(
                "has the label {target}, and the classes are 0 to {}; number them from 0",
                classes - 1
            ));
        }
        let (length, context) = (self.length_of(line), self.sizes.context);
        line.documents.iter().try_for_each(|document| self.check_document(document))?;
        if length > context.max(LONGEST_ROW) {
            return Err(format!("has {length} tokens for a context of {context}; use --set max_length={context}"));
        }
        Ok(())
    }

    fn check_document(&self, sequence: &Sequence) -> Result<(), String> {
        let Sequence { input_ids, labels, attention_mask, types, marks, .. } = sequence;
        let (count, vocabulary, loss) = (input_ids.len(), self.sizes.vocabulary, self.settings.loss);
        let positions = marks.as_ref().and_then(|marks| marks.positions.as_ref());
        let labels: &[_] = if loss == Loss::Classes { &[] } else { labels };
        for (name, length) in [
            ("labels", Some(labels.len()).filter(|_| !matches!(loss, Loss::Seq2Seq | Loss::Classes))),
            ("attention_mask values", attention_mask.as_ref().map(Vec::len)),
            ("start_positions", marks.as_ref().map(|marks| marks.starts.len())),
            ("end_positions", marks.as_ref().map(|marks| marks.ends.len())),
            ("token_type_ids", types.as_ref().map(Vec::len)),
            ("position_ids", positions.map(Vec::len)),
        ] {
            if let Some(length) = length.filter(|&length| length != count) {
                return Err(format!("has {count} ids and {length} {name}; make them the same length"));
            }
        }
        let (ids, labels) = (self.kept(input_ids), self.kept(labels));
        let mut used = ids.iter().chain(labels.iter().filter(|&&id| id != IGNORE_INDEX));
        if let Some(id) = used.find(|id| !(0..vocabulary as i64).contains(id)) {
            return Err(format!("holds {id}, and the embedding has {vocabulary} rows; use this model's tokenizer"));
        }
        let (length, context) = (ids.len(), self.sizes.context);
        if let Some(most) = self.sizes.positions.filter(|&most| length > most) {
            return Err(format!("has {length} tokens for {most} positions; use --set max_length={most}"));
        } else if labels.len() > length.max(context).max(LONGEST_ROW) {
            return Err(format!("has {} labels; use --set max_length={context}", labels.len()));
        }
        for (name, ids, rows) in
            [("token_type_ids", types.as_ref(), self.sizes.types), ("position_ids", positions, self.sizes.positions)]
        {
            let Some((ids, rows)) = ids.zip(rows) else { continue };
            if let Some(id) = ids[..length].iter().find(|id| !(0..rows as i64).contains(id)) {
                return Err(format!("holds {id} in its {name}, and their table has {rows} rows; correct the row"));
            }
        }
        let has = |id: u32| ids.contains(&id.into());
        match self.sizes.numbering {
            Numbering::Blanks { start, blanks } if !has(start) || !blanks.into_iter().any(has) => Err(format!(
                "lacks [gMASK] ({}) or <sop> ({start}) within max_length, at which ChatGLM-6B's own code stops; \
                 end each prompt with both",
                blanks[0]
            )),
            _ => Ok(()),
        }
    }

    /// `limit` is one more bound on the length.
    pub fn pad(&self, lines: &[Example], limit: Option<usize>) -> Tokens {
        let mut tokens = self.inputs(lines, limit);
        let (length, count) = (tokens.length, lines.len());
        match (self.settings.loss, self.sizes.numbering) {
            (Loss::Span, _) => {
                let marks = lines.iter().filter_map(|line| line.documents[0].marks.as_ref());
                // PaddleNLP's collator pads each of a span row's columns with 0.
                let at = |Marks { starts, ends, .. }: &Marks, at| [starts, ends].map(|it| *it.get(at).unwrap_or(&0.0));
                let marks = marks.flat_map(|marks| (0..length).map(move |place| at(marks, place)));
                (tokens.answers, tokens.counts) = (Answers::Marks(marks.collect()), vec![2 * length; count]);
            }
            (Loss::Classes, _) => {
                let targets = lines.iter().map(|line| line.target).collect();
                (tokens.answers, tokens.counts) = (Answers::Classes(targets), vec![1; count]);
            }
            (_, Numbering::Shifted(start)) => {
                let shifted: Vec<_> = lines.iter().map(|line| self.for_decoder(line, start)).collect();
                let longest = lines.iter().map(|line| self.kept(&line.documents[0].labels).len()).max();
                let source = std::mem::replace(&mut tokens, self.inputs(&shifted, longest));
                // The decoder has no mask but the causal one.
                tokens.attended.fill(true);
                tokens.source = Some(source.into());
                self.aim(&mut tokens, &shifted, 0);
            }
            _ => self.aim(&mut tokens, lines, 1),
        }
        tokens
    }

    fn for_decoder(&self, line: &Example, start: u32) -> Example<'static> {
        // Labels are padded before they are shifted, so a short line's decoder reads its last one too.
        let labels = [self.kept(&line.documents[0].labels), &[IGNORE_INDEX]].concat();
        let read = labels.iter().map(|&label| if label == IGNORE_INDEX { self.pad.into() } else { label });
        let input_ids = [start.into()].into_iter().chain(read).take(labels.len()).collect();
        Example { documents: vec![Sequence { input_ids, labels, ..Sequence::default() }].into(), ..*line }
    }

    /// Each place of a line: its document, its place in that, and how much of that is kept. Padding extends the last.
    fn places<'e>(&self, line: &'e Example, length: usize) -> impl Iterator<Item = (&'e Sequence, usize, usize)> {
        let last = line.documents.len() - 1;
        let of_document = move |(index, document): (usize, &'e Sequence)| {
            let kept = self.kept(&document.input_ids).len().min(length);
            (0..if index == last { length } else { kept }).map(move |at| (document, at, kept))
        };
        line.documents.iter().enumerate().flat_map(of_document).take(length)
    }

    /// Ids were checked up to `max_length`. A mismatched pair can bring later ones forward.
    fn known(&self, id: i64) -> Option<u32> {
        u32::try_from(id).ok().filter(|&id| (id as usize) < self.sizes.vocabulary)
    }

    fn inputs(&self, lines: &[Example], limit: Option<usize>) -> Tokens {
        let longest = lines.iter().map(|line| self.length_of(line)).max().unwrap_or(0);
        let length = longest.min(limit.unwrap_or(longest)).max(1);
        let mut tokens = Tokens { length, ..Tokens::default() };
        for line in lines {
            for (place, (document, at, kept)) in self.places(line, length).enumerate() {
                let id = document.input_ids[..kept].get(at).and_then(|&id| self.known(id));
                tokens.ids.push(id.unwrap_or(self.pad));
                tokens.attended.push(id.is_some_and(|id| match &document.attention_mask {
                    Some(mask) => mask[at] != 0,
                    None => !matches!(self.sizes.numbering, Numbering::HidingPadding) || id != self.pad,
                }));
                tokens.starts.push((place - at) as u32);
                let entry = |ids: &Vec<i64>| ids.get(at).map_or(0, |&id| id as u32);
                let given = document.marks.as_ref().and_then(|marks| marks.positions.as_ref());
                // The padding after a packed row's last document may reach past a table of positions.
                tokens.positions.push(given.map_or(at.min(self.sizes.positions.map_or(at, |it| it - 1)) as u32, entry));
                tokens.types.push(document.types.as_ref().map_or(0, entry));
            }
            self.renumber_last_line(&mut tokens);
        }
        tokens
    }

    fn renumber_last_line(&self, tokens: &mut Tokens) {
        let line = tokens.ids.len() - tokens.length..;
        let (ids, positions, mut prefix) = (&tokens.ids[line.clone()], &mut tokens.positions[line], 0);
        match self.sizes.numbering {
            Numbering::AfterPadding(pad) => {
                let mut count = pad;
                for (position, &id) in positions.iter_mut().zip(ids) {
                    count += u32::from(id != pad);
                    *position = if id == pad { pad } else { count };
                }
            }
            Numbering::Blanks { start, blanks } => {
                let place = |wanted: u32| ids.iter().position(|&id| id == wanted);
                prefix = place(start).unwrap_or(ids.len());
                positions[prefix..].fill(blanks.into_iter().find_map(place).unwrap_or(0) as u32);
                tokens.answer_positions.extend((1..=ids.len()).map(|count| count.saturating_sub(prefix) as u32));
            }
            _ => {}
        }
        tokens.prefixes.push(prefix);
    }

    /// Gives each position the label that is `shift` after it.
    fn aim(&self, tokens: &mut Tokens, lines: &[Example], shift: usize) {
        let scores_prompts = self.settings.loss == Loss::Orpo;
        let (mut targets, mut counts) = (Vec::new(), vec![0; lines.len() * (1 + usize::from(scores_prompts))]);
        for (index, line) in lines.iter().enumerate() {
            for (document, at, kept) in self.places(line, tokens.length) {
                let next = |ids: &[i64]| self.known(*ids[..kept].get(at + shift)?);
                let of_prompt = || {
                    let token =
                        next(&document.input_ids).filter(|_| scores_prompts && tokens.attended[targets.len() + 1]);
                    token.map(|token| (token, lines.len() + index))
                };
                let target = next(&document.labels).map(|token| (token, index)).or_else(of_prompt);
                target.iter().for_each(|&(_, sum)| counts[sum] += 1);
                targets.push(target.map(|(token, sum)| Target { token, sum: sum as u32 }));
            }
        }
        (tokens.answers, tokens.counts) = (Answers::Tokens(targets), counts);
    }
}
