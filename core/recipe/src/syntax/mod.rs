//! Config files of every syntax as one tree that remembers lines.

mod json;
mod python;
mod shell;
mod toml;
mod yaml;

use std::path::Path;

use ckpt_audit_formats::{OpenFile, text};
use ckpt_audit_sdk::Value;

use crate::Error;

const LARGEST_FILE: u64 = 16 << 20;
const MAX_DEPTH: usize = 64;
/// Aliases and variables copy their values, so a small file can spell a huge tree.
const MAX_COPIED: usize = 1 << 22;
/// Stands for a value that only running the file would give.
const COMPUTED: &str = "$?";

/// A section when it has children, and otherwise a value.
#[derive(Clone, Debug, Default)]
pub(crate) struct Node {
    /// From 1; 0 when the source has no lines.
    pub line: usize,
    pub value: Value,
    pub children: Vec<(String, Node)>,
}

#[derive(Debug, Default)]
pub(crate) struct Document {
    pub root: Node,
    /// A script's commands and their positional arguments, each after its line.
    pub programs: Vec<(usize, String)>,
}

/// A line, and what is wrong there.
type Mistake = (usize, String);

impl Node {
    fn leaf(line: usize, value: impl Into<Value>) -> Self {
        Self { line, value: value.into(), children: Vec::new() }
    }

    fn list(line: usize, items: impl IntoIterator<Item = Self>) -> Self {
        Self::leaf(line, Value::List(items.into_iter().map(|item| item.value).collect()))
    }

    fn section(line: usize, children: Vec<(String, Self)>) -> Self {
        Self { line, value: Value::Null, children }
    }

    pub fn from_value(value: &Value) -> Self {
        match value {
            Value::Map(entries) => {
                Self::section(0, entries.iter().map(|(key, value)| (key.clone(), Self::from_value(value))).collect())
            }
            value => Self::leaf(0, value.clone()),
        }
    }

    /// Its size, roughly in bytes, and its depth.
    fn extent(&self) -> (usize, usize) {
        let own = self.value.to_string().len() + 16;
        let mut depth = 0;
        self.value.walk(&mut |path, _| depth = depth.max(path.matches('/').count()));
        let below = self.children.iter().map(|(key, child)| (key.len(), child.extent()));
        below.fold((own, depth), |(size, depth), (key, child)| (size + key + child.0, depth.max(child.1 + 1)))
    }

    /// A copy, paid for out of `copied`.
    fn copy(&self, line: usize, copied: &mut usize) -> Result<Self, Mistake> {
        let (size, depth) = self.extent();
        *copied += size;
        if *copied > MAX_COPIED || depth > MAX_DEPTH {
            return Err((line, "its aliases or variables expand past the limit of 4 MiB or 64 levels".to_owned()));
        }
        Ok(self.clone())
    }
}

/// Finds the line of a byte offset.
struct Lines(Vec<usize>);

impl Lines {
    fn new(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(at, _)| at).collect())
    }

    fn of(&self, offset: usize) -> usize {
        self.0.partition_point(|&end| end < offset) + 1
    }
}

pub(crate) fn read(path: &Path) -> Result<Document, Error> {
    let unreadable = |cause: String| Error::Unreadable { path: path.to_owned(), cause };
    let file = OpenFile::open(path).map_err(|error| unreadable(error.to_string()))?;
    // `training_args.bin` is a config too.
    if matches!(file.bytes(0, 2).as_deref(), Ok(b"PK" | [0x80, 2..=5])) {
        let pickled = ckpt_audit_formats::open(path);
        return match pickled.observations.iter().find(|seen| seen.kind.is_failure()) {
            Some(failure) => Err(unreadable(failure.detail.clone())),
            None => Ok(Document { root: Node::from_value(&pickled.metadata), programs: Vec::new() }),
        };
    }
    if file.size > LARGEST_FILE {
        return Err(unreadable("it is over 16 MiB, too large for a config; pass data with --data".to_owned()));
    }
    let text = text::read(&file).map_err(|fault| unreadable(fault.to_string()))?;
    let tree = |root| Document { root, programs: Vec::new() };
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let parsed = match extension.as_str() {
        "json" | "jsonc" | "json5" => json::parse(&text).map(tree),
        "yaml" | "yml" => yaml::parse(&text).map(tree),
        "toml" => toml::parse(&text).map(tree),
        "py" => python::parse(&text).map(tree),
        "sh" | "bash" | "zsh" | "slurm" | "sbatch" => shell::parse(&text),
        _ if text.trim_start().starts_with('{') => json::parse(&text).map(tree),
        _ if text.starts_with("#!") || text.contains(" --") => shell::parse(&text),
        _ => toml::parse(&text).or_else(|_| yaml::parse(&text)).map(tree),
    };
    parsed.map_err(|(line, cause)| Error::Invalid { path: path.to_owned(), line, cause })
}
