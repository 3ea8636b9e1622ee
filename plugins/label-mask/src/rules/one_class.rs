use ckpt_audit_sdk::{Finding, Report, Result, Row, Rule, RuleOption, Severity};

use super::Check;
use crate::batches::{Batches, Filled, LIKELY};
use crate::columns::{class, is_pair};
use crate::kept::Kept;
use crate::setup::Setup;

pub const RULE: Rule = Rule::new(
    "one-class",
    "The paired KTO loss meets a batch of one class",
    "With loss=kto-pair, checks that every micro-batch holds both a desirable and an undesirable row.

That loss takes the mean of each class apart. The mean of an absent class is NaN, and so is the loss.

Rows in file order are followed batch by batch: such a batch is an error, or a warning when it is the short last one, \
which loaders may drop. With shuffled rows it is an error when its chance in an epoch is at least `share`, and a \
warning from `floor`. A sampler that alternates the classes is safe from a batch size of 2.

Use the unpaired loss (loss=kto), or alternate the classes in batches of at least 2.",
)
.options(&[&LIKELY, &NEGLIGIBLE]);

const NEGLIGIBLE: RuleOption<f64> = RuleOption::new("floor", "The chance in an epoch under which it passes", 1e-3);

#[derive(Default)]
pub struct OneClass {
    desirable: Batches,
    undesirable: Batches,
    has_pairs: bool,
}

impl Check for OneClass {
    fn visit(&mut self, setup: &Setup, row: &Row, _: &Kept) {
        if setup.loss() != Some("kto-pair") {
            return;
        }
        let class = class(row).filter(|_| !is_pair(row) && !row.sequences.is_empty());
        if class.is_some() || is_pair(row) {
            let size = setup.batch_size().unwrap_or(1);
            self.has_pairs |= is_pair(row);
            self.desirable.add(size, row.number, class == Some(true));
            self.undesirable.add(size, row.number, class == Some(false));
        }
    }

    fn conclude(&self, setup: &Setup, rows: u64, report: &mut Report) -> Result<()> {
        if !report.needs(&RULE, setup.recipe, &["loss"]) {
            return Ok(());
        } else if setup.loss() != Some("kto-pair") {
            report.inapplicable(&RULE, "the loss is not kto-pair");
            return Ok(());
        }
        let classes = [("desirable", &self.desirable), ("undesirable", &self.undesirable)];
        let labelled = self.desirable.of_kind + self.undesirable.of_kind;
        let (path, is_balanced) = (&setup.data.path, setup.recipe.is("order", "balanced"));
        let mut fix = format!("use the unpaired KTO loss in place of {}", setup.cite("loss"));
        let (severity, cause) = match (classes.iter().find(|(_, batches)| batches.is_all()), setup.batch_size()) {
            // A pair brings both classes with it, unless a sampler deals them out one by one.
            _ if labelled == 0 && !(self.has_pairs && is_balanced) => return Ok(()),
            // Rows with a faulty label may be the other class: `bad-fields` is the cause.
            (Some(_), _) if labelled < rows => return Ok(()),
            (Some((name, _)), _) => {
                fix += ", or add rows of the other class";
                (Severity::Error, format!("every row of {path} is {name}"))
            }
            _ if !report.needs(&RULE, setup.recipe, &["batch_size", "order"]) => return Ok(()),
            (None, None) => {
                report.skip(&RULE, "the batch size is not known; give --set batch_size=N");
                return Ok(());
            }
            (None, Some(1)) => {
                fix += ", or alternate the classes in batches of at least 2";
                (
                    Severity::Error,
                    format!("with {}, each micro-batch of {path} has one class", setup.cite("batch_size")),
                )
            }
            (None, Some(_)) if is_balanced => return Ok(()),
            (None, Some(size)) => {
                let filled = match classes.map(|(_, batches)| batches.filled(setup, size)) {
                    [Filled::Chance(one), Filled::Chance(other)] => Filled::Chance(one + other - one * other),
                    [Filled::At(one), Filled::At(other)] => Filled::At(one.min(other)),
                    [one, other] if one.probability() >= other.probability() => one,
                    [_, other] => other,
                };
                let is_negligible = |chance| chance < setup.run.option(&RULE, &NEGLIGIBLE);
                if matches!(filled, Filled::Never) || matches!(filled, Filled::Chance(chance) if is_negligible(chance))
                {
                    return Ok(());
                }
                fix += ", or alternate the classes";
                let (size, batch) = (setup.cite("batch_size"), filled.describe("micro-batch"));
                (
                    filled.severity(setup.run.option(&RULE, &LIKELY)),
                    format!("in {path} with {size}, {batch} has only one class"),
                )
            }
        };
        let message = format!("{cause}. The paired KTO loss averages each class apart, and the mean of none is NaN.");
        let finding = Finding::new(&RULE, severity, message).fix(fix).change("loss", "kto");
        report.add(classes.iter().fold(finding, |finding, (name, batches)| finding.evidence(name, batches.of_kind)));
        Ok(())
    }
}
