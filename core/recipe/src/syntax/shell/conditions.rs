//! Decides `[ ... ]`, `[[ ... ]]`, the patterns of `case` and arithmetic.

use brush_parser::ast::{
    ArithmeticExpr, ArithmeticTarget, BinaryOperator, ExtendedTestExpr, UnaryAssignmentOperator, UnaryOperator,
};
use regex::Regex;

use super::expand::{Expander, computed};
use super::source::{Source, Written, is_shallow};
use super::text::{Items, Piece, Text};
use crate::syntax::branches::{Branch, Halt, Question, any_is};

/// `None` where it is not known.
type Decided = Result<Option<bool>, Halt>;

const LONGEST_SUM: usize = 1024;

pub(super) fn glob(pattern: &str) -> Option<Regex> {
    let regex = is_shallow(pattern).then(|| brush_parser::pattern::pattern_to_regex_str(pattern, true).ok())??;
    Regex::new(&format!("(?s)^(?:{regex})$")).ok()
}

fn not(decided: Decided) -> Decided {
    Ok(decided?.map(|is| !is))
}

impl Expander<'_> {
    /// The arguments of `test`.
    pub fn test(&mut self, words: &[Text]) -> Decided {
        let is = |word: &Text, operator: &str| word.known().is_some_and(|word| word == operator);
        for (joiner, decisive) in [("-o", true), ("-a", false)] {
            if words.len() > 3 && words[1..].iter().any(|word| is(word, joiner)) && !words.iter().any(|it| is(it, "("))
            {
                let parts: Vec<_> = words.split(|word| is(word, joiner)).collect();
                return any_is(decisive, parts, |part| self.test(part));
            }
        }
        match words {
            [] => Ok(Some(false)),
            [only] => self.unary("-n", only),
            [first, rest @ ..] if is(first, "!") => not(self.test(rest)),
            [operator, operand] => self.unary(&operator.spelled(), operand),
            [left, operator, right] => self.binary(left, &operator.spelled(), right),
            _ => Ok(None),
        }
    }

    pub fn extended_test(&mut self, test: &ExtendedTestExpr, source: &Source) -> Decided {
        match test {
            ExtendedTestExpr::And(left, right) => any_is(false, [left, right], |it| self.extended_test(it, source)),
            ExtendedTestExpr::Or(left, right) => any_is(true, [left, right], |it| self.extended_test(it, source)),
            ExtendedTestExpr::Not(inner) => not(self.extended_test(inner, source)),
            ExtendedTestExpr::Parenthesized(inner) => self.extended_test(inner, source),
            ExtendedTestExpr::UnaryTest(operator, operand) => {
                let operand = self.string(&source.word(operand))?;
                self.unary(&operator.to_string(), &operand)
            }
            ExtendedTestExpr::BinaryTest(operator, left, right) => {
                let (left, right) = (self.string(&source.word(left))?, self.string(&source.word(right))?);
                match operator.to_string().as_str() {
                    "==" => self.fits(&left, &right),
                    "!=" => not(self.fits(&left, &right)),
                    operator => self.binary(&left, operator, &right),
                }
            }
        }
    }

    fn unary(&mut self, operator: &str, operand: &Text) -> Decided {
        match operator {
            "-z" => self.equals(operand, &Text::default()),
            "-n" => not(self.equals(operand, &Text::default())),
            _ => self.branch.ask(Question::whether(&format!("{operator} {}", operand.subject()))),
        }
    }

    fn binary(&mut self, left: &Text, operator: &str, right: &Text) -> Decided {
        let compare = |left: &Text, right: &Text| {
            let (left, right) = (left.known()?, right.known()?);
            let order = || Some(left.trim().parse::<i64>().ok()?.cmp(&right.trim().parse().ok()?));
            Some(match operator {
                "-lt" => order()?.is_lt(),
                "-le" => order()?.is_le(),
                "-gt" => order()?.is_gt(),
                "-ge" => order()?.is_ge(),
                "=~" => Regex::new(&right).ok()?.is_match(&left),
                _ => return None,
            })
        };
        match operator {
            "=" | "==" | "-eq" => self.equals(left, right),
            "!=" | "-ne" => not(self.equals(left, right)),
            _ => self.decide(left, operator, right, compare),
        }
    }

    /// Asks what `compare` cannot tell, and follows first the answer that the defaults give.
    fn decide(
        &self,
        left: &Text,
        operator: &str,
        right: &Text,
        compare: impl Fn(&Text, &Text) -> Option<bool>,
    ) -> Decided {
        let shown = self.branch.value_of(&left.subject()).map(|value| Text::new(0, value));
        if let Some(outcome) = compare(shown.as_ref().unwrap_or(left), right) {
            return Ok(Some(outcome));
        }
        let likely = compare(&left.settled(&Branch::default()), &right.settled(&Branch::default()));
        let condition = format!("{} {operator} {}", left.subject(), right.subject());
        self.branch.ask(Question::is(&condition, "true", likely.unwrap_or(true)))
    }

    pub fn equals(&self, left: &Text, right: &Text) -> Decided {
        let (unknown, value) = match (left.known(), right.known()) {
            (Some(left), Some(right)) => return Ok(Some(left == right)),
            (None, Some(value)) => (left, value),
            (Some(value), None) => (right, value),
            (None, None) => return self.decide(left, "=", right, |a, b| Some(a.known()? == b.known()?)),
        };
        // What is known of it must agree, as in `[ "x$A" = xyes ]`.
        let is_known = |(_, piece): &&(usize, Piece)| matches!(piece, Piece::Char(_));
        let start = Text(unknown.0.iter().take_while(is_known).cloned().collect());
        let Some(value) = value.strip_prefix(&start.spelled()) else { return Ok(Some(false)) };
        let rest = Text(unknown.0[start.0.len()..].to_vec());
        let default = rest.settled(&Branch::default()).known();
        let is_never_empty = rest.0.iter().any(|it| is_known(&it)) || default.as_ref().is_some_and(|it| !it.is_empty());
        if value.is_empty() && is_never_empty {
            return Ok(Some(false));
        }
        self.branch.ask(Question::is(&rest.subject(), value, default.is_none_or(|default| default == value)))
    }

    pub fn fits(&self, text: &Text, pattern: &Text) -> Decided {
        match pattern.known() {
            Some(any) if any == "*" => Ok(Some(true)),
            Some(known) if known.contains(['*', '?', '[', '(']) => {
                self.decide(text, "fits", pattern, |text, _| Some(glob(&known)?.is_match(&text.known()?)))
            }
            _ => self.equals(text, pattern),
        }
    }

    pub fn arithmetic(&mut self, sum: &Written) -> Result<Option<i64>, Halt> {
        let text = self.string(sum)?;
        let text = if self.settles { text.settled(self.branch) } else { text };
        let text = text.known().filter(|text| text.len() <= LONGEST_SUM && is_shallow(text));
        match text.and_then(|text| brush_parser::arithmetic::parse(&text).ok()) {
            Some(sum_read) => self.calculate(&sum_read, sum.line(0)),
            None => Ok(None),
        }
    }

    fn calculate(&mut self, sum: &ArithmeticExpr, line: usize) -> Result<Option<i64>, Halt> {
        use ArithmeticExpr::*;
        let (target, value) = match sum {
            Literal(number) => return Ok(Some(*number)),
            Reference(target) => return self.number(target),
            UnaryOp(UnaryOperator::UnaryMinus, operand) => {
                return Ok(self.calculate(operand, line)?.and_then(i64::checked_neg));
            }
            UnaryOp(UnaryOperator::LogicalNot, operand) => {
                return Ok(self.calculate(operand, line)?.map(|it| i64::from(it == 0)));
            }
            UnaryOp(..) => return Ok(None),
            BinaryOp(operator, left, right) => {
                return Ok(apply(self.calculate(left, line)?, operator, self.calculate(right, line)?));
            }
            Conditional(test, yes, no) => {
                let test = self.calculate(test, line)?;
                return test.map_or(Ok(None), |test| self.calculate(if test != 0 { yes } else { no }, line));
            }
            Assignment(target, value) => (target, self.calculate(value, line)?),
            BinaryAssignment(operator, target, value) => {
                (target, apply(self.number(target)?, operator, self.calculate(value, line)?))
            }
            UnaryAssignment(operator, target) => {
                use UnaryAssignmentOperator::*;
                let step = if matches!(operator, PrefixIncrement | PostfixIncrement) { 1 } else { -1 };
                (target, self.number(target)?.and_then(|number| number.checked_add(step)))
            }
        };
        if let ArithmeticTarget::Variable(name) = target {
            let text = value.map_or_else(|| computed(line, &format!("${name}")), |it| Text::new(line, &it.to_string()));
            self.assigned.push((name.clone(), Items::of([text])));
        }
        Ok(value.filter(|_| !matches!(sum, UnaryAssignment(..))))
    }

    fn number(&self, target: &ArithmeticTarget) -> Result<Option<i64>, Halt> {
        let ArithmeticTarget::Variable(name) = target else { return Ok(None) };
        let text = self.variable(name)?.and_then(|items| items.get("0").cloned());
        let text = text.map(|text| if self.settles { text.settled(self.branch) } else { text });
        Ok(text.and_then(|text| text.known()?.trim().parse().ok()))
    }
}

fn apply(left: Option<i64>, operator: &BinaryOperator, right: Option<i64>) -> Option<i64> {
    use BinaryOperator::*;
    let (left, right) = (left?, right?);
    match operator {
        Add => left.checked_add(right),
        Subtract => left.checked_sub(right),
        Multiply => left.checked_mul(right),
        Divide => left.checked_div(right),
        Modulo => left.checked_rem(right),
        Power => left.checked_pow(right.try_into().ok()?),
        LessThan => Some((left < right).into()),
        LessThanOrEqualTo => Some((left <= right).into()),
        GreaterThan => Some((left > right).into()),
        GreaterThanOrEqualTo => Some((left >= right).into()),
        Equals => Some((left == right).into()),
        NotEquals => Some((left != right).into()),
        LogicalAnd => Some((left != 0 && right != 0).into()),
        LogicalOr => Some((left != 0 || right != 0).into()),
        _ => None,
    }
}
