//! The numbers, strings and arrays of a GGUF header, in either byte order.

use std::io::{BufReader, Read};

use ckpt_audit_sdk::Value;
use ckpt_audit_store::Section;

use crate::pickle::Budget;
use crate::{Fault, OpenFile, limits};

/// A longer array, such as a vocabulary, is given as its length.
const LONGEST_ARRAY: u64 = 1024;
const BYTES_PER_VALUE: u64 = 192;

pub struct Header {
    bytes: BufReader<Section>,
    size: u64,
    pub position: u64,
    pub is_big_endian: bool,
    pub budget: Budget,
}

impl Header {
    pub fn new(file: &OpenFile) -> Self {
        let bytes = BufReader::with_capacity(64 << 10, file.section(0..file.size));
        Self { bytes, size: file.size, position: 0, is_big_endian: false, budget: Budget::default() }
    }

    fn take(&mut self, count: u64) -> Result<(), Fault> {
        self.position = self.position.saturating_add(count);
        match self.position {
            end if end > limits::GGUF_HEADER && end > self.size => {
                Err(Fault::malformed("a length in its header is more than the file holds"))
            }
            end if end > self.size => Err(Fault::truncated(end - self.size, "it ends inside its header")),
            end if end > limits::GGUF_HEADER => {
                Err(limits::exceeded("its header", limits::mebibytes(limits::GGUF_HEADER)))
            }
            _ => Ok(()),
        }
    }

    pub fn number(&mut self, width: usize) -> Result<u64, Fault> {
        let mut bytes = [0; 8];
        self.take(width as u64)?;
        self.bytes.read_exact(&mut bytes[..width])?;
        if self.is_big_endian {
            bytes[..width].reverse();
        }
        Ok(u64::from_le_bytes(bytes))
    }

    pub fn text(&mut self) -> Result<String, Fault> {
        let length = self.number(8)?;
        self.take(length)?;
        let mut bytes = vec![0; length as usize];
        self.bytes.read_exact(&mut bytes)?;
        Ok(String::from_utf8(bytes).unwrap_or_else(|bad| String::from_utf8_lossy(bad.as_bytes()).into_owned()))
    }

    pub fn setting(&mut self) -> Result<(String, Value), Fault> {
        let (key, kind) = (self.text()?, self.number(4)?);
        self.budget.charge(BYTES_PER_VALUE)?;
        Ok((key, self.value(kind, 0)?))
    }

    fn value(&mut self, kind: u64, depth: usize) -> Result<Value, Fault> {
        Ok(match kind {
            0 => self.number(1)?.into(),
            1 => i32::from(self.number(1)? as i8).into(),
            2 => self.number(2)?.into(),
            3 => i32::from(self.number(2)? as i16).into(),
            4 => self.number(4)?.into(),
            5 => (self.number(4)? as i32).into(),
            6 => f32::from_bits(self.number(4)? as u32).into(),
            7 => (self.number(1)? != 0).into(),
            8 => self.text()?.into(),
            9 if depth >= limits::NESTING => return Err(limits::exceeded("its nesting", limits::NESTING)),
            9 => match (self.number(4)?, self.number(8)?) {
                (kind, count @ ..=LONGEST_ARRAY) => {
                    self.budget.charge(count * BYTES_PER_VALUE)?;
                    Value::List((0..count).map(|_| self.value(kind, depth + 1)).collect::<Result<_, _>>()?)
                }
                (_, count) if count > limits::GGUF_HEADER => {
                    return Err(Fault::malformed("an array in its header is impossibly long"));
                }
                (kind, count) => {
                    (0..count).try_for_each(|_| self.value(kind, depth + 1).map(drop))?;
                    Value::map([("length", count.into())])
                }
            },
            10 => self.number(8)?.into(),
            11 => (self.number(8)? as i64).into(),
            12 => f64::from_bits(self.number(8)?).into(),
            _ => return Err(Fault::malformed(format!("a setting in its header has the unknown type {kind}"))),
        })
    }
}
