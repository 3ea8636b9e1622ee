//! A Python file's variables, and the frames that name them.

use std::collections::HashMap;

use ruff_python_ast::Expr;

use super::object::Object;
use crate::syntax::branches::{Branch, Variable};

pub(super) struct Slot {
    pub name: String,
    pub variable: Variable<Object>,
    /// When it was last written.
    pub stamp: usize,
    /// Whether it is one of the file's settings. A parameter, for one, counts only where it is passed on.
    pub is_shown: bool,
}

#[derive(Default)]
pub(super) struct Frame {
    pub names: HashMap<String, usize>,
    /// The parameters that name a caller's variable, so that a change in place reaches it.
    pub borrowed: Vec<String>,
    /// The names that `global` has given to the module.
    pub globals: Vec<String>,
    /// The slots that it made.
    pub own: Vec<usize>,
}

pub(super) struct Scope {
    pub slots: Vec<Slot>,
    /// The module's, and then one for each call that is being followed.
    pub frames: Vec<Frame>,
    pub stamp: usize,
}

impl Default for Scope {
    fn default() -> Self {
        Self { slots: Vec::new(), frames: vec![Frame::default()], stamp: 0 }
    }
}

impl Scope {
    pub fn frame(&mut self) -> &mut Frame {
        let last = self.frames.len() - 1;
        &mut self.frames[last]
    }

    /// The running function's, the module's, or else an enclosing function's.
    pub fn find(&self, name: &str) -> Option<usize> {
        let frames = self.frames.last().into_iter().chain(self.frames.first()).chain(self.frames.iter().rev());
        frames.filter_map(|frame| frame.names.get(name)).next().copied()
    }

    pub fn new_slot(&mut self, name: &str, is_shown: bool) -> usize {
        self.slots.push(Slot { name: name.to_owned(), variable: Variable::default(), stamp: 0, is_shown });
        self.slots.len() - 1
    }

    /// The slot that an assignment to `name` writes.
    pub fn bind(&mut self, name: &str) -> usize {
        let depth = if self.frame().globals.iter().any(|it| it == name) { 0 } else { self.frames.len() - 1 };
        let borrowed = self.frames[depth].borrowed.iter().position(|it| it == name);
        let known = self.frames[depth].names.get(name).copied();
        if let (Some(slot), None) = (known, borrowed) {
            return slot;
        }
        let slot = self.new_slot(name, true);
        if let (Some(callers), Some(at)) = (known, borrowed) {
            self.slots[slot].variable = self.slots[callers].variable.clone();
            self.frames[depth].borrowed.remove(at);
        }
        self.frames[depth].names.insert(name.to_owned(), slot);
        self.frames[depth].own.push(slot);
        slot
    }

    pub fn write(&mut self, slot: usize, branch: &Branch, value: Object) {
        self.stamp += 1;
        self.slots[slot].stamp = self.stamp;
        self.slots[slot].variable.write(branch, value);
    }
}

/// `a.b.c` as its three names.
pub(super) fn dotted(expression: &Expr) -> Option<Vec<&str>> {
    match expression {
        Expr::Name(name) => Some(vec![name.id.as_str()]),
        Expr::Attribute(attribute) => Some([dotted(&attribute.value)?, vec![attribute.attr.as_str()]].concat()),
        _ => None,
    }
}

/// The function's or the method's own name.
pub(super) fn last_name(expression: &Expr) -> &str {
    match expression {
        Expr::Name(name) => name.id.as_str(),
        Expr::Attribute(attribute) => attribute.attr.as_str(),
        _ => "",
    }
}
