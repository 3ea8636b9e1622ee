use crate::Value;

/// The label of a token that the loss ignores.
pub const IGNORE_INDEX: i64 = -100;

/// The training data, and the special tokens of the model that reads it.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Data {
    /// The path given to `--data`.
    pub path: String,
    /// The start token.
    pub bos: Option<i64>,
    /// The padding token, which may be an end token too.
    pub pad: Option<i64>,
    /// Every token that the tokenizer or a config names as an end.
    pub eos: Vec<i64>,
    /// Those at which generation stops: `generation_config.json`'s, or else `config.json`'s.
    pub stops: Vec<i64>,
    /// The tokenizer's added tokens, such as those of a turn's header, in rising order.
    pub special: Vec<i64>,
    /// The token for whatever the vocabulary lacks.
    pub unknown: Option<i64>,
}

coded_enum! {
    /// Which of a row's sequences this is.
    Side {
        /// The only one, or one document of a packed row.
        Single = 0 "single",
        /// The preferred answer of a pair.
        Chosen = 1 "chosen",
        /// The other answer of a pair.
        Rejected = 2 "rejected",
    }
}

/// Tokens as they enter the model, before truncation and before the labels' shift.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Sequence<'a> {
    /// Which of the row's sequences this is.
    pub side: Side,
    /// The token ids.
    pub input_ids: &'a [i64],
    /// The row's labels or, when it has none, its ids with [`IGNORE_INDEX`] wherever a mask says so.
    /// A faulty row's may have another length than the ids.
    pub labels: &'a [i64],
    /// The attention mask, if the row has one.
    pub attention_mask: Option<&'a [i64]>,
    /// Where its first answer starts, if the labels do not show that: in a row that is too long and has its prompt
    /// supervised too. A prompt that the model has yet to answer has its own length here.
    pub answer: Option<usize>,
}

impl Sequence<'_> {
    /// Whether it is only a prompt, as for GRPO.
    pub fn is_prompt(&self) -> bool {
        self.answer == Some(self.input_ids.len())
    }
}

/// One row of the training data.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "host", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Row<'a> {
    /// Its line in the file or, where rows are not lines, its place; from 1.
    pub number: u64,
    /// Empty when the columns fit no known layout.
    pub sequences: &'a [Sequence<'a>],
    /// Every column by name. Those that hold tokens are `Null` here.
    pub fields: &'a Value,
}

#[cfg(feature = "host")]
impl<'a> Row<'a> {
    #[doc(hidden)]
    pub fn new(number: u64, sequences: &'a [Sequence<'a>], fields: &'a Value) -> Self {
        Self { number, sequences, fields }
    }
}
