use ckpt_audit_sdk::text::{fold_names, number};
use ckpt_audit_sdk::{Finding, Report, Result, Rule, Run, Value};

use crate::trainables::Trainables;

pub const RULE: Rule = Rule::new(
    "zeroed-norm",
    "A float16 norm in a captured step overflowed, and returned only zeros",
    "float16 cannot hold the square of anything over 256. A norm that squares in float16 then divides by infinity and \
     returns 0. Nothing is NaN, and the layers after it see nothing of the input.\n\n\
     It is a warning when a norm took a float16 value over 256 and every value that it returned is 0. A step records \
     only each tensor's range, so an overflow in some of the tokens is not seen.\n\n\
     Compute the norm in float32, as transformers' own do, or load the model in bfloat16.",
);

const SQUARE_OVERFLOWS: f64 = 256.0;

pub fn check(run: &Run, _: &Trainables, report: &mut Report) -> Result<()> {
    let Some(step) = run.captured_step() else {
        report.inapplicable(&RULE, "not a captured step");
        return Ok(());
    };
    let zeroed: Vec<_> = step.metadata.get("calls").items().iter().filter_map(zeroed).collect();
    let Some(largest) = zeroed.iter().map(|(_, peak)| *peak).reduce(f64::max) else { return Ok(()) };
    let message = format!(
        "{} took float16 values up to {} and returned only zeros: the square of anything over 256 is infinite there",
        fold_names(zeroed.iter().map(|(module, _)| module)),
        number(largest),
    );
    let fix = "cast the norm's input to float32 before squaring it, or load the model in bfloat16; then capture again";
    report.add(
        Finding::warning(&RULE, message).fix(fix).file(step).evidence("site", zeroed[0].0).evidence("max_abs", largest),
    );
    Ok(())
}

/// The module and its input's peak, if this is a call of a norm that overflowed to zeros.
fn zeroed(call: &Value) -> Option<(&str, f64)> {
    let peak = |tensor: &Value| Some(tensor.get("min").as_f64()?.abs().max(tensor.get("max").as_f64()?.abs()));
    let (module, input, output) =
        (call.get("module").as_str()?, call.get("inputs").items().first()?, call.get("outputs").items().first()?);
    let names = [call.get("class").as_str()?, module.rsplit('.').next()?];
    let is_half_norm = call.get("phase").as_str()? == "forward"
        && names.iter().any(|name| name.to_lowercase().contains("norm"))
        && input.get("dtype").as_str()? == "float16";
    let is_zero = peak(output)? == 0.0 && output.get("nan").as_u64()? == 0;
    Some((module, peak(input)?)).filter(|(_, peak)| is_half_norm && is_zero && *peak > SQUARE_OVERFLOWS)
}
