//! An example in Rust: a rule with two options, which streams the values of the tensors that it suspects.

use ckpt_audit_sdk::text::{fold_names, is_lora, percent};
use ckpt_audit_sdk::{Finding, Plugin, Report, Result, Role, Rule, RuleOption, Run, Tensor, export_plugin};

const ZERO_ROWS: Rule = Rule::new(
    "zero-rows",
    "Many rows of a weight matrix are zero",
    "A row of zeros is a unit whose output ignores its input. Pruning makes them on purpose. Otherwise the layer \
     was loaded in part.\n\n\
     It is a warning when more than `share` of a matrix's rows are zero. LoRA's matrices may start so, and are left \
     alone.\n\n\
     Load the layer again from the original model.",
)
.options(&[&SHARE, &IGNORE]);

const SHARE: RuleOption<f64> = RuleOption::new("share", "The largest fraction of rows that may be zero", 0.1);
const IGNORE: RuleOption<&[&str]> = RuleOption::new("ignore", "Parts of names to leave alone", &["embed", "lm_head"]);

struct DeadRows;
export_plugin!(DeadRows);

impl Plugin for DeadRows {
    const NAME: &str = "dead-rows";
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    const SUMMARY: &str = "Finds units that cannot pass a signal";
    const RULES: &[Rule] = &[ZERO_ROWS];

    fn check(run: &Run, report: &mut Report) -> Result<()> {
        let (allowed, ignored) = (run.option(&ZERO_ROWS, &SHARE), run.option(&ZERO_ROWS, &IGNORE));
        let is_judged = |tensor: &&Tensor| {
            let is_matrix = tensor.role == Role::Weight && tensor.shape.len() == 2 && tensor.stats.is_some();
            is_matrix && !is_lora(tensor.key()) && !ignored.iter().any(|part| tensor.name.contains(part))
        };
        let matrices: Vec<_> = run.subjects().filter(is_judged).collect();
        if matrices.is_empty() {
            report.inapplicable(&ZERO_ROWS, "no weight matrix");
        }

        let (mut dead, mut worst) = (Vec::new(), 0f64);
        for matrix in matrices {
            // The statistics are free, and rule out most tensors without reading them again.
            if matrix.stats.is_some_and(|stats| stats.zeros as f64 > allowed * matrix.numel() as f64) {
                let share = share_of_zero_rows(run, matrix)?;
                if share > allowed {
                    dead.push(matrix);
                    worst = worst.max(share);
                }
            }
        }
        // One finding for the cause, however many tensors it touches.
        if !dead.is_empty() {
            let names = fold_names(dead.iter().map(|matrix| &matrix.name));
            let finding = Finding::warning(&ZERO_ROWS, format!("up to {} of rows are zero in {names}", percent(worst)));
            report.add(finding.fix("unless it was pruned, load it again").tensors(dead).evidence("share", worst));
        }
        Ok(())
    }
}

fn share_of_zero_rows(run: &Run, matrix: &Tensor) -> Result<f64> {
    let (rows, width) = (matrix.shape[0], matrix.shape[1]);
    let mut is_zero = vec![true; rows as usize];
    // A chunk may begin or end inside a row.
    run.chunks(matrix, 0..matrix.numel(), |first, values| {
        for (at, value) in (first..).zip(values) {
            is_zero[(at / width) as usize] &= *value == 0.0;
        }
    })?;
    Ok(is_zero.iter().filter(|&&zero| zero).count() as f64 / rows as f64)
}

#[cfg(test)]
mod tests {
    use ckpt_audit_sdk::testing::{Case, TestTensor};

    use super::DeadRows;

    fn half_dead(name: &str) -> Case {
        Case::new().tensor(TestTensor::new(name, [4, 2], [0.0, 0.0, 0.5, -0.5]))
    }

    #[test]
    fn zero_rows_are_found_and_zero_columns_are_not() {
        let checked = half_dead("fc.weight").check::<DeadRows>();
        assert_eq!(checked.found(), ["warning zero-rows"]);
        assert_eq!(checked.findings[0].message, "up to 50% of rows are zero in fc.weight");
        let columns = Case::new().tensor(TestTensor::new("fc.weight", [4, 2], [0.0, 0.5]));
        assert_eq!(columns.check::<DeadRows>().findings, []);
    }

    #[test]
    fn options_quieten_it() {
        assert_eq!(half_dead("fc.weight").option("zero-rows", "share", 0.5).check::<DeadRows>().findings, []);
        assert_eq!(half_dead("fc.weight").option("zero-rows", "ignore", vec!["fc"]).check::<DeadRows>().findings, []);
    }

    #[test]
    fn an_embedding_alone_gives_it_nothing_to_look_at() {
        let checked = half_dead("embed_tokens.weight").check::<DeadRows>();
        assert_eq!((checked.findings.len(), checked.inapplicable.len()), (0, 1));
    }
}
