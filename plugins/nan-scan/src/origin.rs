//! The operation that made a step's first bad value, in words.

use ckpt_audit_sdk::text::{grouped, list, number};
use ckpt_audit_sdk::{Dtype, Finding, Rule, Severity, Value};

use crate::module_calls::Measured;
use crate::remedy::{Remedy, remedy};

const MOST_ROWS: usize = 12;

/// The `origin` of a captured step's manifest.
#[derive(Clone, Copy)]
pub struct Operation<'a>(&'a Value);

impl<'a> Operation<'a> {
    pub fn of(origin: &'a Value) -> Option<Self> {
        origin.get("op").as_str().map(|_| Self(origin))
    }

    /// Whether it made a value, and did not raise on finite ones.
    pub(crate) fn is_of_value(&self) -> bool {
        self.0.has("result")
    }

    pub(crate) fn word(self, key: &str) -> Option<&'a str> {
        self.0.get(key).as_str().filter(|word| !word.is_empty())
    }

    pub(crate) fn has(self, key: &str) -> bool {
        self.0.has(key)
    }

    pub(crate) fn op(self) -> &'a str {
        self.word("op").unwrap_or_default()
    }

    pub(crate) fn result(self) -> Measured<'a> {
        Measured(self.0.get("result"))
    }

    pub(crate) fn operands(self) -> impl Iterator<Item = Measured<'a>> {
        self.0.get("operands").items().iter().map(Measured)
    }

    /// The kind and the name of a tensor that was bad before the step began.
    pub(crate) fn bad_from_the_start(self) -> Option<(&'a str, &'a str)> {
        let given = self.0.get("given");
        given.get("kind").as_str().zip(given.get("name").as_str())
    }

    pub(crate) fn weight(self) -> Option<&'a str> {
        self.bad_from_the_start().filter(|(kind, _)| *kind != "input").map(|(_, name)| name)
    }

    fn phase(self) -> &'a str {
        self.word("phase").unwrap_or("forward")
    }

    /// The module, `input` or `loss`.
    pub fn site(self) -> &'a str {
        match self.word("module").or(self.word("class")) {
            _ if self.bad_from_the_start().is_some_and(|(kind, _)| kind == "input") => "input",
            Some(module) if self.phase() != "loss" => module,
            None if self.has("has_no_grad") => "input",
            _ => "loss",
        }
    }

    pub(crate) fn overflows_float16(self) -> bool {
        self.result().dtype() == Dtype::F16 && remedy(self).is_overflow
    }

    /// What to do about it.
    pub fn advice(self) -> String {
        remedy(self).fix
    }

    /// What happened, from the operation's name on.
    pub fn cause(self) -> String {
        let Remedy { why, .. } = remedy(self);
        let damage = self.result().damage();
        let happened = match (self.bad_from_the_start(), self.word("node")) {
            (Some((kind, "")), _) => format!("{} was given a {kind} that held {damage} already", self.named()),
            (Some((kind, name)), _) => format!("the {kind} `{name}` held {damage} before {} read it", self.named()),
            _ if self.has("is_foreign") => format!("the tensor of {} came to hold {damage}", self.named()),
            (None, Some(node)) => format!("{}, and its {node} returned {damage}", self.given()),
            (None, None) => format!("{} and returned {damage}", self.given()),
        };
        [Some(happened), why, self.rows()].into_iter().flatten().collect::<Vec<_>>().join(". ")
    }

    /// ``log at model.py:7 (`y = x.log()`), in head (Head), took float32 from 0 to 3.1``.
    pub(crate) fn given(self) -> String {
        let mut operands: Vec<_> = self.operands().map(describe).collect();
        operands.dedup();
        if operands.is_empty() {
            return format!("{} ran", self.named());
        }
        format!("{} took {}", self.named(), operands.join(" and "))
    }

    fn named(self) -> String {
        let code = self.word("code").map(|code| format!(" (`{code}`)")).unwrap_or_default();
        let at = self.word("source").map(|source| format!(" at {source}{code}")).unwrap_or_default();
        let module = match (self.word("module"), self.word("class")) {
            (Some(module), Some(class)) if module != class => Some(format!("in {module} ({class})")),
            (_, class) => class.map(|class| format!("in {class}")),
        };
        let aside = [
            module,
            (self.has("has_no_grad") && self.word("spoils").is_some_and(|it| it == "loss" || it == "gradients"))
                .then(|| "under no_grad".to_owned()),
            self.word("called_from").map(|line| format!("called from {line}")),
        ];
        let aside: Vec<_> = aside.into_iter().flatten().collect();
        let aside = if aside.is_empty() { String::new() } else { format!(", {},", aside.join(", ")) };
        format!("{}{at}{aside}", self.op())
    }

    fn rows(self) -> Option<String> {
        let (rows, all) = (self.0.get("rows").items(), self.0.get("row_count").as_u64()?);
        let in_dataset = match self.0.get("dataset_rows").items() {
            [] => String::new(),
            indices => format!(": {}", list(indices.iter().map(|index| format!("dataset[{index}]")), MOST_ROWS)),
        };
        Some(match rows {
            [_] if all == 1 && in_dataset.is_empty() => return None,
            [_] if all == 1 => format!("The step has one row{in_dataset}"),
            _ if rows.len() as u64 >= all => format!("No row of the step's {} is free of it{in_dataset}", grouped(all)),
            [row] => format!("Row {row} of the step's {}, counted from 1, causes it{in_dataset}", grouped(all)),
            _ => format!(
                "Rows {} of the step's {}, counted from 1, cause it{in_dataset}",
                list(rows, MOST_ROWS),
                grouped(all)
            ),
        })
    }

    pub(crate) fn finding(self, rule: &Rule, severity: Severity) -> Finding {
        let (cause, result) = (self.cause(), self.result());
        let lead = match self.phase() {
            "loss" => "in the loss",
            "backward" if self.has("node") => "in the backward pass",
            _ => "in the forward pass",
        };
        let finding = Finding::new(rule, severity, format!("{lead}, {cause}"))
            .fix(self.advice())
            .evidence("phase", self.phase())
            .evidence("site", self.site())
            .evidence("cause", cause)
            .evidence("op", self.word("node").unwrap_or(self.op()))
            .evidence("source", self.word("source"))
            .evidence("rows", self.0.get("rows").items().to_vec())
            .evidence("dtype", result.dtype().name())
            .evidence("nan", result.nan())
            .evidence("inf", result.inf());
        let known =
            ["class", "called_from", "operands", "dataset_rows", "micro_batch"].into_iter().filter(|key| self.has(key));
        known.fold(finding, |finding, key| finding.evidence(key, self.0.get(key).clone()))
    }
}

/// `float32 [4, 8] from 0 to 3.1`.
fn describe(operand: Measured) -> String {
    let shape = operand.0.get("shape");
    let kind = match shape.items() {
        _ if shape.is_null() => "the number".to_owned(),
        [] => operand.dtype().to_string(),
        sizes => format!("{} [{}]", operand.dtype(), list(sizes, usize::MAX)),
    };
    let masked = if operand.inf() > 0 { format!(" with {} infinite", grouped(operand.inf())) } else { String::new() };
    match operand.range() {
        _ if operand.size() == 0.0 => format!("an empty {kind}"),
        Some((least, most)) if least == most && operand.size() == 1.0 => format!("{kind} {}", number(least)),
        Some((least, most)) if least == most => format!("{kind} of {}{masked}", number(least)),
        Some((least, most)) => format!("{kind} from {} to {}{masked}", number(least), number(most)),
        None => format!("{kind} with no finite value"),
    }
}
