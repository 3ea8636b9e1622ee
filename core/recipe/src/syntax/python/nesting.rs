//! Syntax trees are walked and dropped by recursion, so one that could exhaust the stack is refused unparsed.

use ruff_python_ast::token::TokenKind;
use ruff_python_parser::{Mode, lexer};

use crate::syntax::{MAX_DEPTH, Mistake};

/// Each operator, call and attribute of an expression can be a level of its tree.
const MAX_OPERATORS: usize = 2000;

pub(super) fn check(text: &str) -> Result<(), Mistake> {
    let mut lexer = lexer::lex(text, Mode::Module);
    // For each open bracket, the operators since the last comma and the lambdas, whose commas end nothing.
    let (mut levels, mut total) = (vec![(0usize, 0usize)], 0);
    let (mut line, mut indents) = (1, 0usize);
    loop {
        let token = lexer.next_token();
        let depth = levels.len();
        let Some((operators, lambdas)) = levels.last_mut() else { return Ok(()) };
        match token {
            TokenKind::EndOfFile => return Ok(()),
            TokenKind::Newline => (levels, total, line) = (vec![(0, 0)], 0, line + 1),
            TokenKind::NonLogicalNewline => line += 1,
            TokenKind::Indent => indents += 1,
            TokenKind::Dedent => indents = indents.saturating_sub(1),
            TokenKind::Comma | TokenKind::Semi if *lambdas == 0 => total -= std::mem::take(operators),
            TokenKind::Rpar | TokenKind::Rsqb | TokenKind::Rbrace if depth > 1 => {
                total -= levels.pop().map_or(0, |(operators, _)| operators)
            }
            TokenKind::Name | TokenKind::Int | TokenKind::Float | TokenKind::String | TokenKind::Comment => {}
            TokenKind::Comma => {}
            _ => {
                (*operators, total) = (*operators + 1, total + 1);
                *lambdas += usize::from(token == TokenKind::Lambda);
                if matches!(token, TokenKind::Lpar | TokenKind::Lsqb | TokenKind::Lbrace) {
                    levels.push((0, 0));
                }
            }
        }
        if total > MAX_OPERATORS || levels.len() + indents > 2 * MAX_DEPTH {
            return Err((line, "an expression from here on nests too deeply to be read; simplify it".to_owned()));
        }
    }
}
