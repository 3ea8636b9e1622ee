use std::collections::BTreeMap;
use std::ops::Range;

use ckpt_audit_sdk::{Finding, Report, Result, Row, Rule, Sequence, Severity, Value};

use super::Check;
use crate::columns::{has_marks, has_raw_spans};
use crate::kept::Kept;
use crate::setup::{Setup, is_attended};
use crate::tally::Tally;

pub const RULE: Rule = Rule::new(
    "bad-span",
    "A span lies outside its text",
    "Checks the answers of UIE's rows: the `start` and `end` of each `result_list` entry, which count characters of \
`content` from 0 and exclude the end, or a tokenized row's `start_positions` and `end_positions`.

PaddleNLP does not check them. It marks the row's last position for any offset that it cannot find, so the model is \
taught to point at padding. A mark outside 0 to 1 leaves the loss with no lower bound.

It is an error when a span is empty, reversed or outside its text; when its `text` shows that it counts bytes or \
includes its end; when a span or the prompt cannot fit in max_length; and when marks are not one for each token, lie \
outside 0 to 1, or are on padding. It is a warning when a \
span begins or ends with white space, when its `text` is not what its offsets select, and when a row's marks do not \
pair up or max_length cuts them off.

A row with no answer is healthy, and so is a class label, which has negative offsets into the prompt.

Compute the offsets from the text as it is saved: `start = content.index(text)` and `end = start + len(text)`.",
);

/// `[CLS]`, and a `[SEP]` after the prompt and after the content.
const SPECIAL_TOKENS: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Miscounted,
    Outside,
    NoRoom,
    NotMarks,
    OnPadding,
    OnSpace,
    OtherText,
    Unpaired,
    CutOff,
}

/// A fault, with what shows it.
type Found = Option<(Fault, String)>;

#[derive(Default)]
pub struct BadSpan {
    any_spans: bool,
    /// The rows with each fault, and what the first of them has.
    faults: BTreeMap<Fault, (Tally, String)>,
}

impl Check for BadSpan {
    fn visit(&mut self, setup: &Setup, row: &Row, _: &Kept) {
        let found = match row.sequences {
            [sequence] if has_marks(row) => Vec::from_iter(in_marks(setup, row, sequence)),
            _ if has_raw_spans(row) => in_text(setup, row),
            _ => return,
        };
        self.any_spans = true;
        for (fault, example) in found {
            self.faults.entry(fault).or_insert((Tally::default(), example)).0.add(row);
        }
    }

    fn conclude(&self, setup: &Setup, rows: u64, report: &mut Report) -> Result<()> {
        if !self.any_spans {
            report.inapplicable(&RULE, "no row has spans");
        } else {
            report.needs(&RULE, setup.recipe, &["max_length"]);
        }
        for (fault, (tally, example)) in &self.faults {
            let (severity, what, effect, fix) = fault.explain();
            let message =
                format!("in {}, {what}: row {} has {example}. {effect}.", tally.of(rows, setup), tally.first());
            report.add(tally.attach(rows, Finding::new(&RULE, severity, message).fix(fix)));
        }
        Ok(())
    }
}

impl Fault {
    /// Its severity, what it is, what it does, and the fix.
    fn explain(self) -> (Severity, &'static str, &'static str, &'static str) {
        use Severity::{Error, Warning};
        const MARKS_THE_END: &str = "PaddleNLP marks the last position in its place, which is usually padding";
        const WRONG: &str = "The model is taught a wrong answer";
        const OFFSETS: &str = "count characters of `content` from 0, with `end` one past the answer's last";
        const MARKS: &str = "give each token a 0, or a 1 where an answer starts or ends, and pad with 0";
        const LONGER: &str = "raise max_length, or shorten the rows";
        match self {
            Self::Miscounted => (Error, "spans are not counted as UIE counts them", WRONG, OFFSETS),
            Self::Outside => (Error, "a span does not lie in its text", MARKS_THE_END, OFFSETS),
            Self::NoRoom => (Error, "there is no room for the answer", "It cannot be trained on", LONGER),
            Self::NotMarks => (Error, "the marks do not fit the loss", "The loss fails, or has no lower bound", MARKS),
            Self::OnPadding => {
                (Error, "padding is marked as an answer", WRONG, "correct the span's offsets in the text")
            }
            Self::OnSpace => {
                (Warning, "a span's edge is in no token", MARKS_THE_END, "trim the white space off the span")
            }
            Self::OtherText => (Warning, "a span's offsets do not select its `text`", WRONG, OFFSETS),
            Self::Unpaired => (Warning, "the marks do not pair up", WRONG, MARKS),
            Self::CutOff => (Warning, "truncation removes a mark", WRONG, LONGER),
        }
    }
}

fn in_text(setup: &Setup, row: &Row) -> Vec<(Fault, String)> {
    let [prompt, content] =
        ["prompt", "content"].map(|column| Vec::from_iter(row.fields.get(column).as_str().unwrap_or_default().chars()));
    let room = setup.max_length().saturating_sub(prompt.len() + SPECIAL_TOKENS);
    if room == 0 {
        return vec![(
            Fault::NoRoom,
            format!("a prompt of {} characters, with {}", prompt.len(), setup.cite("max_length")),
        )];
    }
    let results = row.fields.get("result_list").items().iter();
    results.filter_map(|result| in_result(setup, result, [&prompt, &content], room)).collect()
}

fn in_result(setup: &Setup, result: &Value, [prompt, content]: [&[char]; 2], room: usize) -> Found {
    let offset = |key| result.get(key).as_f64().filter(|offset| offset.fract() == 0.0).map(|offset| offset as i64);
    let (Some(start), Some(end)) = (offset("start"), offset("end")) else {
        return Some((Fault::Outside, format!("{:.60}, with no integer `start` and `end`", result.to_string())));
    };
    // One place, for the [SEP], lies between the prompt and the content.
    let (name, text, first) =
        if start < 0 { ("prompt", prompt, -1 - prompt.len() as i64) } else { ("content", content, 0) };
    let place = |offset: i64| usize::try_from(offset.checked_sub(first)?).ok();
    let span = format!("the span {start} to {end}");
    let said = result.get("text").as_str();
    if let (Some(from), Some(to), Some(said)) = (place(start), place(end), said)
        && let Some(how) = other_count(text, from..to, said)
    {
        return Some((Fault::Miscounted, format!("{span}, which is \"{said:.30}\" only {how}")));
    }
    let Some(selected @ [head, ..]) = place(start).zip(place(end)).and_then(|(from, to)| text.get(from..to)) else {
        return Some((Fault::Outside, format!("{span} in a {name} of {} characters", text.len())));
    };
    let spelled = String::from_iter(selected);
    let is_blank = |character: &char| character.is_whitespace() || character.is_control();
    match said {
        Some(said) if said.trim() != spelled.trim() => {
            Some((Fault::OtherText, format!("{span}, which is \"{spelled:.30}\" and not \"{said:.30}\"")))
        }
        _ if start >= 0 && selected.len() > room => {
            Some((Fault::NoRoom, format!("{span}, and {} leaves {room} characters", setup.cite("max_length"))))
        }
        _ if is_blank(head) || selected.last().is_some_and(is_blank) => {
            Some((Fault::OnSpace, format!("{span}, which is \"{spelled:.30}\"")))
        }
        _ => None,
    }
}

/// How a span would have to be read to select what it says, where characters up to its end do not.
fn other_count(text: &[char], span: Range<usize>, said: &str) -> Option<&'static str> {
    let selects = |span: Range<usize>| text.get(span).is_some_and(|part| String::from_iter(part).trim() == said.trim());
    if said.is_empty() || selects(span.clone()) {
        return None;
    }
    let whole = String::from_iter(text);
    let units = |text: &str| Vec::from_iter(text.encode_utf16());
    let readings = [
        (whole.get(span.clone()) == Some(said), "in bytes of UTF-8"),
        (units(&whole).get(span.clone()) == Some(&units(said)), "in units of UTF-16, as JavaScript counts"),
        (selects(span.start..span.end.saturating_add(1)), "with its end included"),
    ];
    readings.into_iter().find_map(|(fits, how)| fits.then_some(how))
}

fn in_marks(setup: &Setup, row: &Row, sequence: &Sequence) -> Found {
    let mut marked = [Vec::new(), Vec::new()];
    for (column, marked) in ["start_positions", "end_positions"].into_iter().zip(&mut marked) {
        let (marks, ids) = (row.fields.get(column).items(), sequence.input_ids);
        if marks.len() != ids.len() {
            return Some((Fault::NotMarks, format!("{} `{column}` for {} ids", marks.len(), ids.len())));
        }
        for (at, mark) in marks.iter().enumerate() {
            match mark.as_f64().or(mark.as_bool().map(f64::from)) {
                // Smoothed labels put a little everywhere.
                Some(0.0..0.5) => {}
                Some(0.5..=1.0) => marked.push(at),
                _ => return Some((Fault::NotMarks, format!("{:.20} in `{column}`", mark.to_string()))),
            }
        }
    }
    let is_padding = |at: &&usize| match sequence.attention_mask {
        Some(_) => !is_attended(sequence, **at),
        None => Some(sequence.input_ids[**at]) == setup.data.pad,
    };
    let ([starts, ends], all) = (&marked, marked.concat());
    if let Some(at) = all.iter().find(is_padding) {
        Some((Fault::OnPadding, format!("a mark at position {at}")))
    } else if starts.is_empty() != ends.is_empty() || ends.first() < starts.first() || ends.last() < starts.last() {
        Some((Fault::Unpaired, format!("starts at {starts:?} and ends at {ends:?}")))
    } else {
        let at = all.iter().find(|&&at| at >= setup.max_length())?;
        Some((Fault::CutOff, format!("one at position {at}, with {}", setup.cite("max_length"))))
    }
}
