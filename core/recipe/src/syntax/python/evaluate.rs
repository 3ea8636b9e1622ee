//! The value of an expression in one branch.

use ckpt_audit_sdk::Value;
use ruff_python_ast::helpers::any_over_expr;
use ruff_python_ast::{BoolOp, CmpOp, Expr, ExprCompare, Number, Operator, UnaryOp};
use ruff_text_size::Ranged;

use super::Reader;
use super::object::{Kind, Object};
use super::scope::dotted;
use crate::syntax::branches::{Branch, Halt, Question, any_is};

pub(super) struct Evaluator<'a> {
    pub reader: &'a Reader<'a>,
    pub branch: &'a Branch,
}

impl Evaluator<'_> {
    pub fn slot(&self, slot: usize, line: usize) -> Result<Object, Halt> {
        let value = self.reader.scope.slots[slot].variable.read(self.branch, &self.reader.work)?;
        Ok(value.unwrap_or(Object::computed(line)))
    }

    pub fn value(&self, expression: &Expr) -> Result<Object, Halt> {
        let line = self.reader.line(expression);
        self.reader.work.add(16);
        let value = match expression {
            Expr::NoneLiteral(_) => Object::plain(line, Value::Null),
            Expr::BooleanLiteral(flag) => Object::plain(line, flag.value),
            Expr::StringLiteral(text) => Object::plain(line, text.value.to_str()),
            Expr::NumberLiteral(literal) => match &literal.value {
                Number::Int(integer) => Object::known(line, integer.as_i64().map(|integer| integer as f64)),
                Number::Float(float) => Object::plain(line, *float),
                Number::Complex { .. } => Object::computed(line),
            },
            Expr::List(list) => self.list(line, &list.elts)?,
            Expr::Tuple(tuple) => self.list(line, &tuple.elts)?,
            Expr::Set(set) => self.list(line, &set.elts)?,
            Expr::UnaryOp(unary) => match (unary.op, self.value(&unary.operand)?) {
                (UnaryOp::Not, operand) => Object::known(line, operand.truth().map(|is| !is)),
                (op, operand) => Object::known(line, number(&operand).filter(|_| op == UnaryOp::USub).map(|it| -it)),
            },
            Expr::BinOp(binary) => combine(self.value(&binary.left)?, binary.op, self.value(&binary.right)?).at(line),
            Expr::BoolOp(chain) => {
                let mut value = Object::computed(line);
                for operand in &chain.values {
                    value = self.value(operand)?;
                    match value.truth() {
                        Some(is) if is != (chain.op == BoolOp::Or) => {}
                        _ => break,
                    }
                }
                value
            }
            Expr::Compare(compare) => Object::known(line, self.compare(compare)?),
            Expr::If(choice) => match self.decide(&choice.test)? {
                Some(is_true) => self.value(if is_true { &choice.body } else { &choice.orelse })?,
                None => Object::computed(line),
            },
            Expr::Named(named) => self.value(&named.value)?,
            Expr::Await(awaited) => self.value(&awaited.value)?,
            Expr::Dict(dict) => {
                let mut entries = Vec::new();
                for item in &dict.items {
                    match &item.key {
                        Some(key) => entries.extend(self.key(key)?.zip(Some(self.value(&item.value)?))),
                        None => entries.extend(self.unpacked(&item.value)?),
                    }
                }
                Object::empty(line, Kind::Dict).updated(entries)
            }
            Expr::Call(call) => self.call(call)?,
            Expr::Name(name) => match self.reader.scope.find(name.id.as_str()) {
                Some(slot) => self.slot(slot, line)?.at(line),
                None => Object::computed(line),
            },
            Expr::Attribute(_) if let Some(path @ ["torch" | "paddle", ..]) = dotted(expression).as_deref() => {
                Object::plain(line, path.join("."))
            }
            Expr::Attribute(attribute) => self.entry(&self.value(&attribute.value)?, attribute.attr.as_str(), line),
            Expr::Subscript(subscript) => self.item(&self.value(&subscript.value)?, &subscript.slice)?,
            _ => Object::computed(line),
        };
        Ok(value.checked()?)
    }

    pub fn entry(&self, of: &Object, key: &str, line: usize) -> Object {
        self.reader.work.add(of.entries().len());
        of.get(key).map_or(Object::computed(line), |entry| entry.clone().at(line))
    }

    fn item(&self, of: &Object, key: &Expr) -> Result<Object, Halt> {
        let line = self.reader.line(key);
        Ok(self.key(key)?.map_or(Object::computed(line), |key| self.entry(of, &key, line)))
    }

    pub fn key(&self, expression: &Expr) -> Result<Option<String>, Halt> {
        let key = self.value(expression)?;
        let is_index = number(&key).is_some_and(|number| number.fract() == 0.0);
        Ok(match number(&key) {
            Some(number) if is_index => Some((number as i64).to_string()),
            _ => (key.kind == Kind::Plain).then(|| key.value.to_string()),
        })
    }

    fn list(&self, line: usize, items: &[Expr]) -> Result<Object, Halt> {
        let mut values = Vec::new();
        for item in items {
            match item {
                Expr::Starred(starred) => match self.value(&starred.value)?.items() {
                    Some(items) => values.extend(items),
                    None => return Ok(Object::computed(line)),
                },
                item => values.push(self.value(item)?),
            }
        }
        Ok(Object::list(line, values))
    }

    /// The entries of `**expression`. Those that are not known are one entry, whose key starts with `$`.
    pub fn unpacked(&self, expression: &Expr) -> Result<Vec<(String, Object)>, Halt> {
        let value = self.value(expression)?;
        self.reader.work.add(value.entries().len() * 64);
        let known = value.entries().iter().filter(|(key, _)| key != super::object::CLASS).cloned();
        let name = dotted(expression).and_then(|path| path.last().copied()).unwrap_or("kwargs");
        let unknown = (value.kind == Kind::Computed).then(|| (format!("${name}"), Object::computed(value.line)));
        Ok(unknown.into_iter().chain(known).collect())
    }

    fn compare(&self, compare: &ExprCompare) -> Result<Option<bool>, Halt> {
        let ([operator], [right]) = (&compare.ops[..], &compare.comparators[..]) else { return Ok(None) };
        let (left, right) = (self.value(&compare.left)?, self.value(right)?);
        let order = || number(&left)?.partial_cmp(&number(&right)?);
        let is_within = || match right.kind {
            Kind::Plain => Some(right.value.as_str()?.contains(left.value.as_str()?)),
            Kind::Dict if right.entries().iter().any(|(key, _)| key.starts_with('$')) => None,
            Kind::Dict => Some(right.get(left.value.as_str()?).is_some()),
            _ => right.items()?.iter().try_fold(false, |found, item| Some(found || equal(&left, item)?)),
        };
        Ok(match operator {
            CmpOp::Eq | CmpOp::Is => equal(&left, &right),
            CmpOp::NotEq | CmpOp::IsNot => equal(&left, &right).map(|is| !is),
            CmpOp::In => is_within(),
            CmpOp::NotIn => is_within().map(|is| !is),
            CmpOp::Lt => order().map(|order| order.is_lt()),
            CmpOp::LtE => order().map(|order| order.is_le()),
            CmpOp::Gt => order().map(|order| order.is_gt()),
            CmpOp::GtE => order().map(|order| order.is_ge()),
        })
    }

    /// Whether a condition holds. `None` only past the bound on branches.
    pub fn decide(&self, test: &Expr) -> Result<Option<bool>, Halt> {
        match test {
            Expr::BoolOp(chain) => any_is(chain.op == BoolOp::Or, &chain.values, |part| self.decide(part)),
            Expr::UnaryOp(unary) if unary.op == UnaryOp::Not => Ok(self.decide(&unary.operand)?.map(|is| !is)),
            _ if let Some(is) = self.value(test)?.truth() => Ok(Some(is)),
            Expr::Compare(ExprCompare { left, ops, comparators, .. })
                if let ([op @ (CmpOp::Eq | CmpOp::Is | CmpOp::NotEq | CmpOp::IsNot)], [right]) =
                    (&ops[..], &comparators[..]) =>
            {
                Ok(self.equals(left, right)?.map(|is| is == matches!(op, CmpOp::Eq | CmpOp::Is)))
            }
            _ => self.branch.ask(Question::whether(&self.subject(test))),
        }
    }

    pub fn equals(&self, left: &Expr, right: &Expr) -> Result<Option<bool>, Halt> {
        match (equal(&self.value(left)?, &self.value(right)?), self.key(right)?) {
            (Some(is), _) => Ok(Some(is)),
            (None, Some(value)) => self.branch.ask(Question::is(&format!("={}", self.subject(left)), &value, true)),
            _ => self.branch.ask(Question::whether(&format!("{} == {}", self.subject(left), self.subject(right)))),
        }
    }

    /// The same text asks the same question until one of its variables is written.
    fn subject(&self, expression: &Expr) -> String {
        let scope = &self.reader.scope;
        let mut subject = self.reader.text[expression.range()].to_owned();
        any_over_expr(expression, |part| {
            let slot = part.as_name_expr().and_then(|name| scope.find(name.id.as_str()));
            subject.extend(slot.map(|slot| format!("@{}", scope.slots[slot].stamp)));
            false
        });
        subject
    }
}

fn number(object: &Object) -> Option<f64> {
    if let Value::Float(number) = object.value { Some(number) } else { None }
}

fn equal(left: &Object, right: &Object) -> Option<bool> {
    match (left.kind, right.kind) {
        (Kind::Computed | Kind::Derived, _) | (_, Kind::Computed | Kind::Derived) => None,
        (Kind::Plain, Kind::Plain) => Some(left.value == right.value),
        (Kind::Plain, _) | (_, Kind::Plain) => Some(false),
        _ => None,
    }
}

pub(super) fn combine(left: Object, operator: Operator, right: Object) -> Object {
    let line = right.line;
    match (operator, left.kind, right.kind) {
        (Operator::BitOr, Kind::Dict, Kind::Dict) => left.updated(right.entries().to_vec()),
        (Operator::Add, Kind::List, Kind::List) => {
            Object::list(line, left.items().into_iter().chain(right.items()).flatten())
        }
        (Operator::Add, ..) if let Some((left, right)) = left.value.as_str().zip(right.value.as_str()) => {
            Object::plain(line, [left, right].concat())
        }
        _ => Object::known(line, number(&left).zip(number(&right)).and_then(|(a, b)| arithmetic(a, operator, b))),
    }
}

fn arithmetic(left: f64, operator: Operator, right: f64) -> Option<f64> {
    Some(match operator {
        Operator::Add => left + right,
        Operator::Sub => left - right,
        Operator::Mult => left * right,
        Operator::Div => left / right,
        Operator::FloorDiv => (left / right).floor(),
        Operator::Pow => left.powf(right),
        _ => return None,
    })
}
