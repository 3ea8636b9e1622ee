//! What the name of a file or folder says of its place in a run.

use std::ops::Range;

use crate::discover::words;

/// What precedes the number in a save's name, most telling first: `epoch=3-step=1200.ckpt` is step 1200.
const COUNTERS: [&str; 8] = ["step", "steps", "iter", "iteration", "checkpoint", "ckpt", "epoch", "model"];
/// By itself, `model_0004999.pth` is a step, and `model_1.pth` may be one of several models.
const FEWEST_MODEL_DIGITS: usize = 3;
/// What precedes a number that tells apart things which are not one after the other.
const IDENTIFIERS: &str = "rank fold seed shard part of layer block expert tp pp mp dp consolidated run exp train trial \
     version v stage task member client split lr bs dim fp bf int top acc loss encoder";
/// What may follow a count of steps. Other letters are a unit, as in `7b` and `512px`.
const COUNT_UNITS: &str = "k e ep epoch epochs s step steps it iter iters";
/// The models that a save of several files has to have all of.
const MODELS: &str = "g gen generator netg d disc discriminator netd dur actor critic encoder decoder unet transformer";
/// Its other parts.
const STATES: &str = "opt optim optimizer optimiser do scheduler sched scaler state ema";
/// Words that any save's name may have.
const FILLERS: &str = "model checkpoint ckpt net weights nan inf";
/// How a run picks out one save.
const PICKS: &str = "last latest best final";
/// Words by which the saves of one run may differ.
const MEASURES: &str = "step steps iter iteration epoch global val valid train eval loss acc hpc v e s";

fn is_in(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

/// A name in lower case, without a file's extension.
#[derive(Clone, Debug)]
pub(super) struct Name(String);

impl Name {
    pub fn new(name: &str, is_file: bool) -> Self {
        let name = name.to_ascii_lowercase();
        let is_extension = |(_, last): &(&str, &str)| is_file && last.starts_with(char::is_alphabetic);
        Self(
            name.trim_end_matches(".tar")
                .rsplit_once('.')
                .filter(is_extension)
                .map_or(name.as_str(), |it| it.0)
                .to_owned(),
        )
    }

    pub fn text(&self, number: &Range<usize>) -> &str {
        &self.0[number.clone()]
    }

    /// Where its whole numbers are. A decimal is a metric or a rate.
    pub fn numbers(&self) -> Vec<Range<usize>> {
        let (bytes, mut start, mut found) = (self.0.as_bytes(), 0, Vec::new());
        let is_digit = |at: Option<usize>| at.and_then(|at| bytes.get(at)).is_some_and(u8::is_ascii_digit);
        for run in bytes.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()) {
            let end = start + run.len();
            let is_decimal = bytes.get(end) == Some(&b'.') && is_digit(Some(end + 1))
                || is_digit(start.checked_sub(2)) && bytes[start - 1] == b'.';
            found.extend(
                (!is_decimal && self.0[start..end].parse::<u64>().is_ok() && is_digit(Some(start)))
                    .then_some(start..end),
            );
            start = end;
        }
        found
    }

    /// The number after a word such as `step`.
    pub fn counted(&self) -> Option<Range<usize>> {
        let name = &self.0;
        let after = |counter: &str| {
            name.match_indices(counter).find_map(|(at, _)| {
                let rest = &name[at + counter.len()..];
                let rest = rest.strip_prefix(['-', '_', '=', '.']).unwrap_or(rest);
                let (digits, tail) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
                let has_unit = tail.starts_with("-of-") || tail.starts_with(char::is_alphabetic);
                let is_step = !has_unit && (counter != "model" || digits.len() >= FEWEST_MODEL_DIGITS);
                let start = name.len() - rest.len();
                (is_step && digits.parse::<u64>().is_ok()).then_some(start..start + digits.len())
            })
        };
        COUNTERS.into_iter().find_map(after)
    }

    /// Whether nothing around this number says that it is not a count of steps or epochs.
    pub fn may_count(&self, number: &Range<usize>) -> bool {
        let (before, after) = (self.0[..number.start].trim_end_matches(['-', '_', '=', '.']), &self.0[number.end..]);
        let word = before.rsplit(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
        let unit = after.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default();
        !is_in(IDENTIFIERS, word) && !after.starts_with("-of-") && (unit.is_empty() || is_in(COUNT_UNITS, unit))
    }

    /// Which part of a save it is: `d` for a GAN's discriminator, and nothing for a save that is one file.
    pub fn part(&self) -> Vec<String> {
        words(&self.0).into_iter().filter(|word| self.is_part(word)).collect()
    }

    /// The same, if that part is a model.
    pub fn model(&self) -> Option<String> {
        let part = self.part();
        (!part.is_empty() && !part.iter().any(|word| is_in(STATES, word))).then(|| part.join("_"))
    }

    fn is_part(&self, word: &str) -> bool {
        // CycleGAN has G_A, G_B, D_A and D_B.
        let is_side = matches!(word, "a" | "b") && words(&self.0).iter().any(|other| other == "g" || other == "d");
        is_side || is_in(MODELS, word) || is_in(STATES, word)
    }

    /// The words that it shares with saves that are named in the same way. What follows a number is a remark, such as
    /// a metric, unless the name begins with it.
    pub fn series(&self, number: Option<&Range<usize>>) -> Vec<String> {
        let end = number.map(|number| number.start).filter(|&start| start > 0).unwrap_or(self.0.len());
        words(&self.0[..end]).into_iter().filter(|word| !self.is_part(word) && !is_in(FILLERS, word)).collect()
    }

    /// The words that name its run, however that names its saves.
    pub fn run(&self, number: Option<&Range<usize>>) -> Vec<String> {
        self.series(number).into_iter().filter(|word| !is_in(PICKS, word) && !is_in(MEASURES, word)).collect()
    }

    /// Whether it is a run's `last`, `best` or the like.
    pub fn is_pick(&self) -> bool {
        words(&self.0).iter().any(|word| is_in(PICKS, word))
    }
}

#[cfg(test)]
mod tests {
    use super::Name;

    #[test]
    fn steps_are_read_from_the_names_that_trainers_give() {
        let named = [
            ("checkpoint-500", Some("500")),
            ("global_step1200", Some("1200")),
            ("iter_0001000", Some("0001000")),
            ("ckpt_04.pth.tar", Some("04")),
            ("epoch=3-step=1200.ckpt", Some("1200")),
            ("epoch=7-val_loss=nan.ckpt", Some("7")),
            ("model_0004999.pth", Some("0004999")),
            ("model_1.safetensors", None),
            ("model-00001-of-00002.safetensors", None),
            ("checkpoint-best", None),
            ("llama-checkpoint-7b", None),
            ("模型.ckpt", None),
        ];
        for (text, step) in named {
            let name = Name::new(text, true);
            assert_eq!(name.counted().map(|number| name.text(&number)), step, "{text}");
        }
    }
}
