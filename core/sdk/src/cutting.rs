use std::ops::Range;

use crate::{IGNORE_INDEX, Recipe, Sequence, Side};

coded_enum! {
    /// What a trainer does with a row that is longer than `max_length`: the recipe's `long_rows`.
    LongRows {
        /// Keeps the first tokens.
        KeepStart = 0 "keep-start",
        /// Keeps the last tokens.
        KeepEnd = 1 "keep-end",
        /// Shares the length between each prompt and its answer, and spares a short answer, as LLaMA-Factory does.
        ShortenPrompt = 2 "shorten-prompt",
        /// Keeps the first tokens and the last, and drops a row whose prompt leaves fewer than three, as OpenRLHF does.
        ShortenAnswer = 3 "shorten-answer",
        /// Leaves the row out.
        Drop = 4 "drop",
        /// Stops with an error.
        Refuse = 5 "refuse",
        /// Carries the rest on into the next block.
        Wrap = 6 "wrap",
    }
}

/// How a recipe fits rows into its `max_length`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Cutting {
    /// `None` when there is no limit, or when it is not known what becomes of a long row.
    pub max_length: Option<usize>,
    /// What becomes of one.
    pub long_rows: LongRows,
}

/// What becomes of one row.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Fate {
    /// It fits.
    Whole,
    /// These parts of each sequence are kept.
    Cut(Vec<Kept>),
    /// All of it is trained on, in several blocks.
    Wrapped,
    /// It is left out.
    Dropped,
    /// The trainer stops at it.
    Refused,
}

/// The positions that are kept of one sequence.
#[derive(Clone, Debug, PartialEq)]
pub struct Kept(Vec<Range<usize>>);

impl Kept {
    fn run(range: Range<usize>) -> Self {
        Self(vec![range])
    }

    /// Whether the token at this position is kept.
    pub fn contains(&self, at: usize) -> bool {
        self.0.iter().any(|range| range.contains(&at))
    }

    /// What is kept of a value for each token. A faulty row may have too few.
    pub fn of<T: Copy>(&self, values: &[T]) -> Vec<T> {
        let part = |range: &Range<usize>| &values[range.start.min(values.len())..range.end.min(values.len())];
        self.0.iter().map(part).collect::<Vec<_>>().concat()
    }
}

impl Cutting {
    /// The recipe's way.
    pub fn of(recipe: &Recipe) -> Self {
        let long_rows = LongRows::ALL.iter().copied().find(|way| recipe.is("long_rows", way.name()));
        let is_known = recipe.unresolved.iter().all(|open| open.key != "long_rows" && open.key != "supervise");
        let max_length = recipe.value("max_length").as_u64().filter(|&most| most > 0 && is_known);
        Self { max_length: max_length.map(|most| most as usize), long_rows: long_rows.unwrap_or_default() }
    }

    /// The least `max_length` at which a row stays whole.
    pub fn length_needed(&self, sequences: &[Sequence]) -> usize {
        let needed = |sequence: &Sequence| match (self.long_rows, prompt_length(sequence.labels)) {
            (LongRows::ShortenAnswer, prompt @ 1..) => length(sequence).max(prompt + LEAST_ANSWER),
            _ => length(sequence),
        };
        sequences.iter().map(needed).max().unwrap_or(0)
    }

    /// What becomes of a row with these sequences.
    pub fn fate(&self, sequences: &[Sequence]) -> Fate {
        let Some(most) = self.max_length.filter(|&most| self.length_needed(sequences) > most) else {
            return Fate::Whole;
        };
        let each = |cut: &dyn Fn(&Sequence) -> Kept| Fate::Cut(sequences.iter().map(cut).collect());
        let has_no_room = |it: &Sequence| prompt_length(it.labels) > most.saturating_sub(LEAST_ANSWER);
        match self.long_rows {
            LongRows::KeepStart => each(&|_| Kept::run(0..most)),
            LongRows::KeepEnd => each(&|it| Kept::run(length(it).saturating_sub(most)..length(it))),
            LongRows::ShortenPrompt if sequences.iter().any(|it| it.side != Side::Single) => {
                let prompt = sequences.iter().map(|it| prompt_length(it.labels)).min().unwrap_or(0);
                let longest = sequences.iter().map(length).max().unwrap_or(prompt);
                let (of_prompt, of_answer) = share(prompt, longest - prompt, most);
                each(&|_| Kept(vec![0..of_prompt, prompt..prompt + of_answer]))
            }
            LongRows::ShortenPrompt => each(&|it| share_by_turn(it.labels, most)),
            LongRows::ShortenAnswer if sequences.iter().any(has_no_room) => Fate::Dropped,
            LongRows::ShortenAnswer => each(&|it| match length(it) {
                length if length > most && prompt_length(it.labels) > 0 => Kept(vec![0..most - 1, length - 1..length]),
                _ => Kept::run(0..most),
            }),
            LongRows::Drop => Fate::Dropped,
            LongRows::Refuse => Fate::Refused,
            LongRows::Wrap => Fate::Wrapped,
        }
    }
}

/// The room that [`LongRows::ShortenAnswer`] wants after a prompt.
const LEAST_ANSWER: usize = 3;

fn length(sequence: &Sequence) -> usize {
    sequence.input_ids.len().max(sequence.labels.len())
}

fn prompt_length(labels: &[i64]) -> usize {
    labels.iter().take_while(|&&label| label == IGNORE_INDEX).count()
}

/// Earlier turns take what they need first.
fn share_by_turn(labels: &[i64], mut room: usize) -> Kept {
    let (mut kept, mut at) = (Vec::new(), 0);
    while at < labels.len() && room > 0 {
        let prompt = prompt_length(&labels[at..]);
        let answer = labels[at + prompt..].iter().take_while(|&&label| label != IGNORE_INDEX).count();
        let (of_prompt, of_answer) = share(prompt, answer, room);
        kept.extend([at..at + of_prompt, at + prompt..at + prompt + of_answer]);
        (at, room) = (at + prompt + answer, room - of_prompt - of_answer);
    }
    Kept(kept)
}

/// How much of a prompt and of its answer fit. A side that takes under half of the room stays whole.
fn share(prompt: usize, answer: usize, room: usize) -> (usize, usize) {
    let for_answer = match () {
        _ if answer * 2 < room => room,
        _ if prompt * 2 < room => room - prompt,
        _ => (room as f64 * (answer as f64 / (prompt + answer) as f64)) as usize,
    };
    let of_answer = answer.min(for_answer);
    (prompt.min(room - of_answer), of_answer)
}
