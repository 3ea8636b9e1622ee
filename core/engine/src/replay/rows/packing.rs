//! TRL's ways of packing rows into lines of `max_length` tokens.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use ckpt_audit_replay::{Row, Sequence};
use ckpt_audit_sdk::Recipe;

/// `datasets` hands TRL this many rows at a time, and no line has rows of two such groups.
const GROUP: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Strategy {
    /// Best fit, from the longest row down. A row that is too long is cut.
    BestFit,
    /// The same, but the rest of such a row is packed too.
    BestFitSplit,
    /// All rows end to end, cut into lines. A token sees the rows before its own.
    Wrapped,
}

#[derive(Clone, Copy)]
pub struct Packing {
    strategy: Strategy,
    length: usize,
}

/// Some tokens of a row.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub row: u64,
    pub tokens: Range<usize>,
}

impl Packing {
    pub fn of(recipe: &Recipe) -> Result<Option<Self>, String> {
        let strategy = match recipe.value("packing").as_str() {
            Some("bfd") => Strategy::BestFit,
            Some("bfd-split") => Strategy::BestFitSplit,
            Some("wrapped") => Strategy::Wrapped,
            _ => return Ok(None),
        };
        let length = recipe.value("max_length").as_u64().ok_or("packing needs a length; add --set max_length=N")?;
        Ok(Some(Self { strategy, length: length as usize }))
    }

    pub fn lines(self, rows: &[Piece]) -> Vec<Vec<Piece>> {
        let pack = if self.strategy == Strategy::Wrapped { Self::wrap } else { Self::fit };
        rows.chunks(GROUP).flat_map(|group| pack(self, group)).collect()
    }

    fn fit(self, rows: &[Piece]) -> Vec<Vec<Piece>> {
        let kept = if self.strategy == Strategy::BestFit { 1 } else { usize::MAX };
        let of_row = |Piece { row, tokens }: Piece| {
            let starts = tokens.clone().step_by(self.length).take(kept);
            starts.map(move |start| Piece { row, tokens: start..tokens.end.min(start + self.length) })
        };
        let mut pieces: Vec<_> = rows.iter().cloned().flat_map(of_row).collect();
        pieces.sort_by_key(|piece| Reverse(piece.tokens.len()));
        // Of the lines with the least room that is enough, it takes the one that has had that room longest.
        let (mut lines, mut by_room) = (Vec::<Vec<_>>::new(), BTreeMap::<usize, VecDeque<usize>>::new());
        for piece in pieces {
            let fitting =
                by_room.range_mut(piece.tokens.len()..).find_map(|(&room, all)| Some((room, all.pop_front()?)));
            let (room, line) = fitting.unwrap_or((self.length, lines.len()));
            by_room.entry(room - piece.tokens.len()).or_default().push_back(line);
            lines.resize(lines.len().max(line + 1), Vec::new());
            lines[line].push(piece);
        }
        lines
    }

    fn wrap(self, rows: &[Piece]) -> Vec<Vec<Piece>> {
        let (mut lines, mut filled) = (Vec::<Vec<_>>::new(), 0);
        for Piece { row, mut tokens } in rows.iter().cloned() {
            while !tokens.is_empty() {
                let taken = tokens.len().min(self.length - filled % self.length);
                lines.resize(filled / self.length + 1, Vec::new());
                lines[filled / self.length].push(Piece { row, tokens: tokens.start..tokens.start + taken });
                (tokens.start, filled) = (tokens.start + taken, filled + taken);
            }
        }
        lines
    }

    /// A line as a row. `whole` gives each of the file's rows as one sequence.
    pub fn assemble<'a>(self, line: &[Piece], whole: impl Fn(u64) -> &'a Sequence) -> Row {
        let of_piece = |Piece { row, tokens }: &Piece| {
            let Sequence { input_ids, labels, .. } = whole(*row);
            let [input_ids, labels] = [input_ids, labels].map(|it| it[tokens.clone()].to_vec());
            Sequence { input_ids, labels, ..Sequence::default() }
        };
        let mut sequences: Vec<_> = line.iter().map(of_piece).collect();
        if self.strategy == Strategy::Wrapped {
            let input_ids = sequences.iter().flat_map(|it| &it.input_ids).copied().collect();
            let labels = sequences.iter().flat_map(|it| &it.labels).copied().collect();
            sequences = vec![Sequence { input_ids, labels, ..Sequence::default() }];
        }
        Row { number: line[0].row, sequences, packed: line.iter().map(|piece| piece.row).collect(), ..Row::default() }
    }
}
