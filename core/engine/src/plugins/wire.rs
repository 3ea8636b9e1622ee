//! What `audit` and a plugin's process say to each other. Each message follows its length.

use std::borrow::Cow;
use std::io::{self, Read, Write};

use ckpt_audit_sdk::Row;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{Description, Outcome};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Setting;

/// More than any chunk has.
pub const MOST_ELEMENTS: u64 = 1 << 22;

#[derive(Serialize, Deserialize)]
pub enum ToPlugin<'a> {
    Check {
        tables: Box<Cow<'a, Tables>>,
        options: Vec<Setting>,
        gpu: Option<usize>,
    },
    Values(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Some of them, encoded one after another. The plugin may read values, and then says `More` or `Stop`.
    Rows(#[serde(with = "serde_bytes")] Vec<u8>),
    NoMoreRows,
    /// What was asked for cannot be read, for this reason.
    Unavailable(String),
}

#[derive(Serialize, Deserialize)]
pub enum FromPlugin {
    Loaded(Description),
    /// The file is no plugin, or cannot be run.
    Refused(String),
    /// Its own code raised this as it loaded.
    Raised(String),
    Read {
        tensor: usize,
        first: u64,
        count: u64,
        as_floats: bool,
    },
    Rows,
    More,
    Stop,
    /// It is getting through the rows that it was sent.
    Busy,
    Done(Outcome),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Language {
    Native,
    /// Its messages are pickles of plain data, which it reads with no package and which keep NaN.
    Python,
}

impl Language {
    pub fn send(self, mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
        let bytes = match self {
            Self::Native => postcard::to_stdvec(message).map_err(io::Error::other),
            Self::Python => serde_pickle::to_vec(message, Default::default()).map_err(io::Error::other),
        }?;
        to.write_all(&(bytes.len() as u64).to_le_bytes())?;
        to.write_all(&bytes)
    }

    pub fn receive<T: DeserializeOwned>(self, mut from: impl Read) -> io::Result<T> {
        let mut length = [0; 8];
        from.read_exact(&mut length)?;
        let length = u64::from_le_bytes(length);
        let mut bytes = Vec::with_capacity(length.min(4 * MOST_ELEMENTS) as usize);
        if (from.take(length).read_to_end(&mut bytes)? as u64) < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let garbled = |error: String| io::Error::new(io::ErrorKind::InvalidData, error);
        match self {
            Self::Native => postcard::from_bytes(&bytes).map_err(|error| garbled(error.to_string())),
            Self::Python => serde_pickle::from_slice(&bytes, Default::default()).map_err(|it| garbled(it.to_string())),
        }
    }

    pub fn write_row(self, row: &Row, out: &mut Vec<u8>) {
        match self {
            Self::Native => crate::row_codec::write(row, out),
            Self::Python => serde_pickle::to_writer(out, row, Default::default()).expect("a vector takes any row"),
        }
    }
}
