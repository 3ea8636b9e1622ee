//! A Python config, read for its assignments of literals, dicts, keyword calls and simple arithmetic.

use ckpt_audit_sdk::Value;
use ruff_python_ast::{Expr, Number, Operator, Stmt, UnaryOp};
use ruff_text_size::Ranged;

use super::{COMPUTED, Lines, MAX_DEPTH, Mistake, Node};

pub(super) fn parse(text: &str) -> Result<Node, Mistake> {
    let lines = Lines::new(text);
    check_nesting(text, &lines)?;
    let parsed = ruff_python_parser::parse_module(text).map_err(|error| {
        (lines.of(error.location.start().into()), format!("this is not valid Python: {}", error.error))
    })?;
    let mut reader = Reader { lines, scope: Node::default(), copied: 0 };
    reader.block(&parsed.syntax().body, true)?;
    Ok(reader.scope)
}

/// Syntax trees are walked and dropped by recursion, so refuse one that could exhaust the stack.
fn check_nesting(text: &str, lines: &Lines) -> Result<(), Mistake> {
    let (mut brackets, mut since_comma) = (0usize, 0);
    for (at, byte) in text.bytes().enumerate() {
        match byte {
            b'(' | b'[' | b'{' => (brackets, since_comma) = (brackets + 1, since_comma + 1),
            b')' | b']' | b'}' => brackets = brackets.saturating_sub(1),
            b',' => since_comma = 0,
            b'\n' if brackets == 0 => since_comma = 0,
            _ => since_comma += usize::from(b"+-*/~.|&".contains(&byte)),
        }
        if brackets > 2 * MAX_DEPTH || since_comma > 2000 {
            return Err((lines.of(at), "this expression nests too deeply to be read".to_owned()));
        }
    }
    Ok(())
}

struct Reader {
    lines: Lines,
    scope: Node,
    copied: usize,
}

impl Reader {
    /// What a block assigns is unknown unless it `is_sure` to run.
    fn block(&mut self, statements: &[Stmt], is_sure: bool) -> Result<(), Mistake> {
        for statement in statements {
            match statement {
                Stmt::Assign(assign) => assign.targets.iter().try_for_each(|target| {
                    self.assign(target, Some(&assign.value).filter(|_| is_sure).map(|v| &**v))
                })?,
                Stmt::AnnAssign(assign) if assign.value.is_some() => {
                    self.assign(&assign.target, assign.value.as_deref().filter(|_| is_sure))?
                }
                Stmt::AugAssign(assign) => self.assign(&assign.target, None)?,
                Stmt::ClassDef(class) => self.block(&class.body, is_sure)?,
                Stmt::FunctionDef(function) if matches!(function.name.as_str(), "main" | "get_config" | "__init__") => {
                    self.block(&function.body, is_sure)?;
                }
                Stmt::If(branch) => {
                    let others = branch.elif_else_clauses.iter().map(|clause| (clause.test.as_ref(), &clause.body));
                    let mut is_sure = is_sure;
                    for (test, body) in [(Some(&*branch.test), &branch.body)].into_iter().chain(others) {
                        match test.map_or(Ok(Some(true)), |test| self.truth(test))? {
                            Some(false) => {}
                            Some(true) => {
                                self.block(body, is_sure)?;
                                break;
                            }
                            None => {
                                is_sure = false;
                                self.block(body, false)?;
                            }
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn truth(&mut self, test: &Expr) -> Result<Option<bool>, Mistake> {
        let is_main =
            matches!(test, Expr::Compare(compare) if path_of(&compare.left).is_some_and(|path| path == ["__name__"]));
        Ok(if is_main { Some(true) } else { self.evaluate(test)?.value.as_bool() })
    }

    fn assign(&mut self, target: &Expr, value: Option<&Expr>) -> Result<(), Mistake> {
        let line = self.lines.of(target.start().into());
        let value = value.map_or(Ok(Node::leaf(line, COMPUTED)), |value| self.evaluate(value))?;
        let Some(path) = path_of(target).filter(|path| path.len() < MAX_DEPTH) else { return Ok(()) };
        let mut node = &mut self.scope;
        for key in path {
            let at = node.children.iter().rposition(|(known, _)| *known == key).unwrap_or(node.children.len());
            if at == node.children.len() {
                node.children.push((key, Node::default()));
            }
            node = &mut node.children[at].1;
        }
        *node = Node { line, ..value };
        Ok(())
    }

    fn evaluate(&mut self, expression: &Expr) -> Result<Node, Mistake> {
        let line = self.lines.of(expression.start().into());
        let number = |value: Option<f64>| value.map_or(Node::leaf(line, COMPUTED), |value| Node::leaf(line, value));
        Ok(match expression {
            Expr::NoneLiteral(_) => Node::leaf(line, Value::Null),
            Expr::BooleanLiteral(flag) => Node::leaf(line, flag.value),
            Expr::StringLiteral(text) => Node::leaf(line, text.value.to_str()),
            Expr::NumberLiteral(literal) => number(match &literal.value {
                Number::Int(integer) => integer.as_i64().map(|integer| integer as f64),
                Number::Float(float) => Some(*float),
                Number::Complex { .. } => None,
            }),
            Expr::List(list) => {
                Node::list(line, list.elts.iter().map(|item| self.evaluate(item)).collect::<Result<Vec<_>, _>>()?)
            }
            Expr::Tuple(tuple) => {
                Node::list(line, tuple.elts.iter().map(|item| self.evaluate(item)).collect::<Result<Vec<_>, _>>()?)
            }
            Expr::UnaryOp(unary) => match (unary.op, self.evaluate(&unary.operand)?.value) {
                (UnaryOp::Not, Value::Bool(flag)) => Node::leaf(line, !flag),
                (op, operand) => number(operand.as_f64().filter(|_| op == UnaryOp::USub).map(|operand| -operand)),
            },
            Expr::BinOp(binary) => {
                let operands =
                    self.evaluate(&binary.left)?.value.as_f64().zip(self.evaluate(&binary.right)?.value.as_f64());
                number(operands.and_then(|(left, right)| arithmetic(left, binary.op, right)))
            }
            Expr::If(choice) => match self.truth(&choice.test)? {
                Some(is_true) => self.evaluate(if is_true { &choice.body } else { &choice.orelse })?,
                None => number(None),
            },
            Expr::Dict(dict) => {
                let keys = dict.items.iter().map(|item| item.key.as_ref().map(|key| key_of(key).unwrap_or_default()));
                self.section(line, keys.zip(dict.items.iter().map(|item| &item.value)))?
            }
            // `dict(...)`, `EasyDict({...})` and `TrainingArguments(...)` all hold their arguments.
            Expr::Call(call)
                if !call.arguments.keywords.is_empty() || matches!(call.arguments.args[..], [Expr::Dict(_)]) =>
            {
                let positional = call.arguments.args.iter().map(|arg| (None, arg));
                let keywords = call
                    .arguments
                    .keywords
                    .iter()
                    .map(|keyword| (keyword.arg.as_ref().map(ToString::to_string), &keyword.value));
                let mut section = self.section(line, positional.chain(keywords))?;
                let class = path_of(&call.func).unwrap_or_default().join(".");
                if class
                    .rsplit('.')
                    .next()
                    .is_some_and(|name| name.starts_with(char::is_uppercase) && !name.ends_with("Dict"))
                {
                    section.children.insert(0, ("__class__".to_owned(), Node::leaf(line, class)));
                }
                section
            }
            _ => match path_of(expression) {
                Some(path) if path[0] == "torch" => Node::leaf(line, path.join(".")),
                Some(path) => {
                    let child =
                        |node: &'_ Node, key: &String| node.children.iter().rposition(|(known, _)| known == key);
                    let found =
                        path.iter().try_fold(&self.scope, |node, key| Some(&node.children[child(node, key)?].1));
                    Node { line, ..found.map_or(Ok(number(None)), |node| node.copy(line, &mut self.copied))? }
                }
                None => number(None),
            },
        })
    }

    /// An entry with no key is a dict to unpack.
    fn section<'a>(
        &mut self,
        line: usize,
        entries: impl Iterator<Item = (Option<String>, &'a Expr)>,
    ) -> Result<Node, Mistake> {
        let mut children = Vec::new();
        for (key, value) in entries {
            match (key, self.evaluate(value)?) {
                (Some(key), value) => children.push((key, value)),
                (None, unpacked) => children.extend(unpacked.children),
            }
        }
        Ok(Node::section(line, children))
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

fn key_of(expression: &Expr) -> Option<String> {
    expression.as_string_literal_expr().map(|text| text.value.to_str().to_owned())
}

/// `a.b["c"]` as its three keys. `self` is left out.
fn path_of(expression: &Expr) -> Option<Vec<String>> {
    let (mut path, key) = match expression {
        Expr::Name(name) => return Some(vec![name.id.to_string()]),
        Expr::Attribute(attribute) => (path_of(&attribute.value)?, attribute.attr.to_string()),
        Expr::Subscript(subscript) => (path_of(&subscript.value)?, key_of(&subscript.slice)?),
        _ => return None,
    };
    path.retain(|key| key != "self");
    path.push(key);
    Some(path)
}
