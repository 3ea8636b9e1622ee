use std::collections::HashSet;

use ckpt_audit_sdk::text::{count, list};
use ckpt_audit_sdk::{Finding, Origin, Report, Result, Role, Rule, Run, Tensor};

pub const RULE: Rule = Rule::new(
    "shape-mismatch",
    "Optimizer moments that fit no parameter",
    "Adam's moments and SGD's momentum have their parameter's shape. load_state_dict only counts the parameters, \
     so state from another model, or from before the embedding was resized, loads and then fails at the first \
     step.\n\n\
     A moment whose shape no weight has is a warning. Factored, projected and flattened state is not judged, and \
     state that is not created yet is healthy.\n\n\
     Use the optimizer state that was saved with these weights, or start with fresh state.",
);

pub fn check(run: &Run, report: &mut Report) -> Result<()> {
    let is_elementwise = |t: &&Tensor| t.position.is_some() && (t.role == Role::FirstMoment || t.key() == "square_avg");
    let moments: Vec<_> = run.subjects().filter(is_elementwise).collect();
    let is_flattened = moments.iter().all(|moment| moment.shape.len() <= 1);
    let is_projected = run.subjects().any(|tensor| tensor.position.is_some() && tensor.name.contains("projector"));
    if is_flattened || is_projected {
        report.inapplicable(&RULE, "no optimizer state that has its parameter's shape");
        return Ok(());
    }
    if !run.subjects().any(|tensor| tensor.role == Role::Weight)
        || !Origin::ALL.iter().all(|&origin| run.is_whole(origin))
    {
        report.skip(&RULE, "the weights are not at hand");
        return Ok(());
    }
    let shapes: HashSet<_> =
        run.tensors().iter().filter(|tensor| tensor.position.is_none()).map(|tensor| &tensor.shape).collect();
    let strangers: Vec<_> = moments.into_iter().filter(|moment| !shapes.contains(&moment.shape)).collect();
    if !strangers.is_empty() {
        let names = list(strangers.iter().map(|moment| run.describe(moment)), 3);
        let message =
            format!("no weight has the shape of the state of {}: {names}", count(strangers.len(), "parameter"));
        let fix = "use the optimizer state that was saved with these weights, or start with fresh state";
        report.add(Finding::warning(&RULE, message).fix(fix).tensors(strangers));
    }
    Ok(())
}
