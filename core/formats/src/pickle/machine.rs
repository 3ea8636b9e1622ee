//! The pickle stack machine, protocols 0 to 5.

use std::num::NonZero;

use super::{Budget, Id, Input, Instance, Object, Objects, Pickle};
use crate::{Fault, limits};

/// Charged for every opcode: its object, its slots on the stack and in the memo, and vectors' spare room.
const BYTES_PER_OPCODE: u64 = 48;
/// The integers of one byte, `False`, `True` and `()`: most of what describes a tensor, and made only once.
const SHARED: usize = 259;
const LONGEST_LINE: usize = 1 << 20;
/// Longer runs of bytes are arrays, and stay on disk.
pub(super) const LONGEST_HELD: u64 = 4096;

/// Parses the next pickle of `input`. After a fault it holds what came before, which Python would have run.
pub(crate) fn parse(input: &mut Input, budget: &mut Budget) -> (Pickle, Result<(), Fault>) {
    let mut machine = Machine {
        input,
        budget,
        held: 0,
        objects: Objects::default(),
        shared: [None; SHARED],
        stack: vec![],
        marks: vec![],
        memo: vec![],
        memoized: 0,
    };
    machine.objects.add(Object::None);
    let outcome = machine.run();
    let root = *outcome.as_ref().unwrap_or(&0);
    (Pickle { objects: machine.objects, root }, outcome.map(drop))
}

struct Machine<'a, 'blob> {
    input: &'a mut Input<'blob>,
    budget: &'a mut Budget,
    /// How much of the stream was read, and not left on disk.
    held: u64,
    objects: Objects,
    shared: [Option<Id>; SHARED],
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: Vec<Option<NonZero<Id>>>,
    memoized: u64,
}

impl Machine<'_, '_> {
    fn run(&mut self) -> Result<Id, Fault> {
        loop {
            self.budget.charge(BYTES_PER_OPCODE)?;
            match self.fixed::<1>()? {
                [b'.'] => return self.pop(),
                [opcode] => match self.literal(opcode)? {
                    Some(object) => self.push_literal(opcode, object),
                    None => self.operate(opcode)?,
                },
            }
        }
    }

    /// The object that an opcode spells out, if it is of that kind.
    fn literal(&mut self, opcode: u8) -> Result<Option<Object>, Fault> {
        Ok(Some(match opcode {
            b'N' => Object::None,
            0x88 => Object::Bool(true),
            0x89 => Object::Bool(false),
            b'K' => Object::Int(self.unsigned::<1>()? as i64),
            b'M' => Object::Int(self.unsigned::<2>()? as i64),
            b'J' => Object::Int(i32::from_le_bytes(self.fixed()?).into()),
            0x8a => long(&self.counted::<1>()?),
            0x8b => long(&self.counted::<4>()?),
            b'G' => Object::Float(f64::from_be_bytes(self.fixed()?)),
            b'I' | b'L' | b'F' => match self.line()?.trim_end_matches('L') {
                "00" => Object::Bool(false),
                "01" => Object::Bool(true),
                digits => match (digits.parse(), digits.parse()) {
                    (Ok(integer), _) if opcode != b'F' => Object::Int(integer),
                    (_, Ok(number)) => Object::Float(number),
                    _ => return Err(self.invalid("a number is not one")),
                },
            },
            0x8c => text(self.counted::<1>()?),
            b'X' => self.string()?,
            0x8d => text(self.counted::<8>()?),
            b'V' => Object::Text(unescape(&self.line()?).into()),
            b'S' => Object::Text(unescape(self.line()?.trim_matches(['\'', '"'])).into()),
            b'C' | b'U' => Object::Bytes(self.counted::<1>()?.into()),
            b'B' | b'T' => self.bytes::<4>()?,
            0x8e | 0x96 => self.bytes::<8>()?,
            b')' | b']' | 0x8f => Object::List(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b't' | b'l' | 0x91 => Object::List(self.pop_to_mark()?),
            0x85..=0x87 => Object::List(self.pop_last(usize::from(opcode - 0x84))?),
            b'd' => Object::Dict(self.pop_pairs_to_mark()?),
            b'c' => global(&self.line()?, &self.line()?)?,
            0x93 => {
                let names = self.pop_last(2)?;
                let [Object::Text(module), Object::Text(name)] = [0, 1].map(|at| &self.objects[names[at]]) else {
                    return Err(self.invalid("an import's name is not a string"));
                };
                self.budget.charge((module.len() + name.len()) as u64 * 4)?;
                global(module, name)?
            }
            0x82 => global("copyreg", &format!("extension_{}", self.unsigned::<1>()?))?,
            0x83 => global("copyreg", &format!("extension_{}", self.unsigned::<2>()?))?,
            0x84 => global("copyreg", &format!("extension_{}", self.unsigned::<4>()?))?,
            b'Q' => Object::Persistent(self.pop()?),
            _ => return Ok(None),
        }))
    }

    fn operate(&mut self, opcode: u8) -> Result<(), Fault> {
        match opcode {
            // PROTO, FRAME and READONLY_BUFFER change nothing that is read here.
            0x80 => _ = self.fixed::<1>()?,
            0x95 => _ = self.fixed::<8>()?,
            0x98 => {}
            b'(' => self.marks.push(self.stack.len()),
            b'0' if self.marks.last() == Some(&self.stack.len()) => _ = self.marks.pop(),
            b'0' => _ = self.pop()?,
            b'1' => _ = self.pop_to_mark()?,
            b'2' => self.stack.push(self.top()?),
            b'p' | b'q' | b'r' | 0x94 => self.remember(opcode)?,
            b'g' | b'h' | b'j' => {
                let slot = self.memo_slot(opcode)?;
                let known = self.memo.get(slot as usize).copied().flatten().map(NonZero::get);
                self.stack.push(known.ok_or_else(|| self.invalid("it refers to an object that it never stored"))?);
            }
            b'a' | b'e' | 0x90 => {
                let new = if opcode == b'a' { self.pop_last(1)? } else { self.pop_to_mark()? };
                match self.top_object()? {
                    Object::List(items) => items.extend(new),
                    Object::Instance(instance) => instance.items.extend(new),
                    _ => return Err(self.invalid("it appends to what is no list")),
                }
            }
            b's' | b'u' => {
                let new = if opcode == b's' { pairs(&self.pop_last(2)?) } else { self.pop_pairs_to_mark()? };
                match self.top_object()? {
                    Object::Dict(entries) => entries.extend(new),
                    Object::Instance(instance) => instance.entries.extend(new),
                    _ => return Err(self.invalid("it sets a key in what is no dict")),
                }
            }
            b'b' => {
                let state = self.pop()?;
                match self.top_object()? {
                    Object::Instance(instance) => instance.state = Some(state),
                    _ => return Err(self.invalid("it sets the state of what is no instance")),
                }
            }
            b'R' | 0x81 | 0x92 => {
                let keywords = if opcode == 0x92 { Some(self.pop()?) } else { None };
                let (args, callee) = (self.pop()?, self.pop()?);
                self.push_instance(Instance { callee, args, keywords, ..Instance::default() })?;
            }
            b'i' | b'o' => {
                let mut args = self.pop_to_mark()?;
                let callee = match opcode {
                    b'i' => self
                        .line()
                        .and_then(|module| global(&module, &self.line()?))
                        .map(|name| self.objects.add(name))?,
                    _ if args.is_empty() => return Err(self.invalid("an object has no class")),
                    _ => args.remove(0),
                };
                let args = self.objects.add(Object::List(args));
                self.push_instance(Instance { callee, args, ..Instance::default() })?;
            }
            b'P' => {
                let name = Object::Text(self.line()?.into());
                let name = self.objects.add(name);
                self.push(Object::Persistent(name));
            }
            0x97 => return Err(self.invalid("it refers to a buffer outside the file")),
            _ => return Err(self.invalid(&format!("{opcode:#04x} is no opcode"))),
        }
        Ok(())
    }

    fn memo_slot(&mut self, opcode: u8) -> Result<u64, Fault> {
        match opcode {
            b'q' | b'h' => self.unsigned::<1>(),
            b'r' | b'j' => self.unsigned::<4>(),
            b'p' | b'g' => self.line()?.parse().map_err(|_| self.invalid("a memo index is not a number")),
            _ => Ok(self.memoized),
        }
    }

    fn remember(&mut self, opcode: u8) -> Result<(), Fault> {
        let slot = self.memo_slot(opcode)?;
        self.budget.charge(slot.saturating_sub(self.memo.len() as u64).saturating_mul(BYTES_PER_OPCODE))?;
        if slot as usize >= self.memo.len() {
            self.memo.resize(slot as usize + 1, None);
        }
        let top = NonZero::new(self.top()?);
        self.memoized += u64::from(std::mem::replace(&mut self.memo[slot as usize], top).is_none());
        Ok(())
    }

    fn push_literal(&mut self, opcode: u8, object: Object) {
        let slot = match (opcode, &object) {
            (b'K', Object::Int(byte)) => *byte as usize,
            (_, Object::Bool(flag)) => 256 + usize::from(*flag),
            (b')', _) => 258,
            _ => return self.push(object),
        };
        self.stack.push(*self.shared[slot].get_or_insert_with(|| self.objects.add(object)));
    }

    fn push(&mut self, object: Object) {
        let id = self.objects.add(object);
        self.stack.push(id);
    }

    fn push_instance(&mut self, instance: Instance) -> Result<(), Fault> {
        self.budget.charge(size_of::<Instance>() as u64)?;
        self.push(Object::Instance(Box::new(instance)));
        Ok(())
    }

    /// Where the last `count` items start, which must be above the last mark.
    fn start_of_last(&self, count: usize) -> Result<usize, Fault> {
        let start = self.stack.len().checked_sub(count).filter(|start| start >= self.marks.last().unwrap_or(&0));
        start.ok_or_else(|| self.invalid("its stack runs empty"))
    }

    fn top(&self) -> Result<Id, Fault> {
        Ok(self.stack[self.start_of_last(1)?])
    }

    fn top_object(&mut self) -> Result<&mut Object, Fault> {
        self.top().map(|top| &mut self.objects[top])
    }

    fn pop(&mut self) -> Result<Id, Fault> {
        self.top().inspect(|_| _ = self.stack.pop())
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>, Fault> {
        self.start_of_last(count).map(|start| self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>, Fault> {
        let start = self.marks.pop().ok_or_else(|| self.invalid("a mark is missing"))?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_pairs_to_mark(&mut self) -> Result<Vec<(Id, Id)>, Fault> {
        let items = self.pop_to_mark()?;
        if items.len() % 2 == 1 { Err(self.invalid("a key has no value")) } else { Ok(pairs(&items)) }
    }

    fn advance(&mut self, count: u64) -> Result<(), Fault> {
        self.input.require(count)?;
        self.held = self.held.saturating_add(count);
        if self.held > limits::PICKLE_STREAM {
            return Err(limits::exceeded("its pickle stream", limits::mebibytes(limits::PICKLE_STREAM)));
        }
        Ok(())
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.input.read(&mut bytes)?;
        Ok(bytes)
    }

    fn unsigned<const N: usize>(&mut self) -> Result<u64, Fault> {
        Ok(self.fixed::<N>()?.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// Bytes that follow their own length, which takes `N` bytes.
    fn counted<const N: usize>(&mut self) -> Result<Vec<u8>, Fault> {
        self.unsigned::<N>().and_then(|count| self.take(count))
    }

    fn bytes<const N: usize>(&mut self) -> Result<Object, Fault> {
        match self.unsigned::<N>()? {
            count if count > LONGEST_HELD && self.input.can_skip() => {
                Ok(Object::OnDisk(self.input.skip_bytes(count)?.into()))
            }
            count => Ok(Object::Bytes(self.take(count)?.into())),
        }
    }

    /// Protocol 2 has no bytes, and writes a string for `_codecs.encode` to turn into them.
    fn string(&mut self) -> Result<Object, Fault> {
        let count = self.unsigned::<4>()?;
        let before = self.stack.last().map(|&top| &self.objects[top]);
        let spells_bytes = matches!(before, Some(Object::Global(name)) if **name == *"_codecs.encode");
        if spells_bytes && count > LONGEST_HELD && self.input.can_skip() {
            return Ok(self.input.skip_latin1(count)?.map_or(Object::None, |blob| Object::OnDisk(blob.into())));
        }
        self.take(count).map(text)
    }

    fn take(&mut self, count: u64) -> Result<Vec<u8>, Fault> {
        self.advance(count)?;
        self.budget.charge(count)?;
        let mut bytes = vec![0; count as usize];
        self.input.read(&mut bytes)?;
        Ok(bytes)
    }

    fn line(&mut self) -> Result<String, Fault> {
        let mut line = Vec::new();
        while line.len() < LONGEST_LINE {
            match self.fixed()? {
                [b'\n'] => {
                    self.budget.charge(line.len() as u64)?;
                    return Ok(String::from_utf8_lossy(&line).into_owned());
                }
                [byte] => line.push(byte),
            }
        }
        Err(self.invalid("a line does not end"))
    }

    fn invalid(&self, cause: &str) -> Fault {
        Fault::malformed(format!("its pickle is invalid at byte {}: {cause}", self.input.position()))
    }
}

fn pairs(items: &[Id]) -> Vec<(Id, Id)> {
    items.as_chunks().0.iter().map(|&[key, value]| (key, value)).collect()
}

fn text(bytes: Vec<u8>) -> Object {
    Object::Text(String::from_utf8(bytes).unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into()).into())
}

/// Protocol 2 spells modules as Python 2 did.
fn global(module: &str, name: &str) -> Result<Object, Fault> {
    if module.len() + name.len() > limits::NAME {
        return Err(limits::exceeded("the name of an import in its pickle", format!("{} bytes", limits::NAME)));
    }
    let module = match module {
        "__builtin__" => "builtins",
        "copy_reg" => "copyreg",
        module => module,
    };
    Ok(Object::Global(format!("{module}.{name}").into()))
}

/// A little-endian two's-complement integer of any length; one past 64 bits becomes a float.
fn long(bytes: &[u8]) -> Object {
    let Some((&top, rest)) = bytes.split_last() else { return Object::Int(0) };
    match bytes.len() {
        ..=8 => Object::Int(rest.iter().rfold(i64::from(top as i8), |value, &byte| value << 8 | i64::from(byte))),
        _ => Object::Float(rest.iter().rfold(f64::from(top as i8), |value, &byte| value * 256.0 + f64::from(byte))),
    }
}

/// Undoes `\xNN`, `\uNNNN` and `\UNNNNNNNN`, which could otherwise hide an import's name.
fn unescape(line: &str) -> String {
    let mut parts = line.split('\\');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let digits = match part.as_bytes().first() {
            Some(b'x') => 2,
            Some(b'u') => 4,
            Some(b'U') => 8,
            _ => 0,
        };
        match part.get(1..=digits).and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?)) {
            Some(escaped) => text.extend([escaped].into_iter().chain(part[digits + 1..].chars())),
            None => text.extend(["\\", part]),
        }
    }
    text
}
