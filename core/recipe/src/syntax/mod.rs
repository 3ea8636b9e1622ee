//! Config files of every syntax as one tree that remembers lines.

mod branches;
mod hydra;
mod json;
mod purpose;
mod python;
mod shell;
mod toml;
mod yaml;

use std::path::{Path, PathBuf};

use ckpt_audit_formats::{OpenFile, text};
use ckpt_audit_sdk::Value;

use crate::Error;

const LARGEST_FILE: u64 = 16 << 20;
const MAX_DEPTH: usize = 64;
/// Aliases and variables copy their values, so a small file can spell a huge tree.
const MAX_COPIED: usize = 1 << 22;
/// Stands for a value that only running the file would give.
pub(crate) const COMPUTED: &str = "$?";
/// Scripts are parsed and followed by recursion, which their readers keep within this.
const STACK: usize = 256 << 20;

/// A section when it has children, and otherwise a value.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Node {
    /// From 1; 0 when the source has no lines.
    pub line: usize,
    pub value: Value,
    pub children: Vec<(String, Node)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Document {
    pub root: Node,
    /// A script's training command and its positional arguments, each after its line.
    pub programs: Vec<(usize, String)>,
}

/// What one file says.
#[derive(Debug, Default)]
pub(crate) struct Reading {
    /// One for each way that it can train, the likeliest first.
    pub documents: Vec<Document>,
    /// What was passed over, each after its line.
    pub unread: Vec<(usize, String)>,
}

impl Reading {
    fn of(document: Document) -> Self {
        Self { documents: vec![document], unread: Vec::new() }
    }

    fn of_tree(root: Node) -> Self {
        Self::of(Document { root, programs: Vec::new() })
    }
}

/// A line, and what is wrong there.
type Mistake = (usize, String);

fn too_large(line: usize) -> Mistake {
    (line, "its aliases or variables expand past the limit of 4 MiB or 64 levels".to_owned())
}

impl Node {
    fn leaf(line: usize, value: impl Into<Value>) -> Self {
        Self { line, value: value.into(), children: Vec::new() }
    }

    fn list(line: usize, items: impl IntoIterator<Item = Self>) -> Self {
        Self::leaf(line, Value::List(items.into_iter().map(Self::into_value).collect()))
    }

    /// The top-level entry for arguments that only running the file would give.
    fn unresolved_list(line: usize, spelling: &str) -> (String, Self) {
        // A dot would make it a section.
        let key = spelling.split('.').next().unwrap_or_default();
        (key.to_owned(), Self::leaf(line, spelling))
    }

    fn into_value(self) -> Value {
        match self.children.is_empty() {
            true => self.value,
            false => Value::Map(self.children.into_iter().map(|(key, child)| (key, child.into_value())).collect()),
        }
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
        let (mut own, mut depth) = (0, 0);
        self.value.walk(&mut |path, value| {
            own += path.len() + value.as_str().map_or(0, str::len) + 16;
            depth = depth.max(path.matches('/').count());
        });
        let below = self.children.iter().map(|(key, child)| (key.len(), child.extent()));
        below.fold((own, depth), |(size, depth), (key, child)| (size + key + child.0, depth.max(child.1 + 1)))
    }

    /// A copy, paid for out of `copied`.
    fn copy(&self, line: usize, copied: &mut usize) -> Result<Self, Mistake> {
        let (size, depth) = self.extent();
        *copied += size;
        if *copied > MAX_COPIED || depth > MAX_DEPTH {
            return Err(too_large(line));
        }
        Ok(self.clone())
    }
}

/// Finds the line of a byte offset.
#[derive(Default)]
struct Lines(Vec<usize>);

impl Lines {
    fn new(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(at, _)| at).collect())
    }

    fn of(&self, offset: usize) -> usize {
        self.0.partition_point(|&end| end < offset) + 1
    }
}

/// The file, and those that it is composed of. Each overrides the ones before it.
pub(crate) fn read(path: &Path) -> Result<Vec<(PathBuf, Reading)>, Error> {
    let file = OpenFile::open(path).map_err(|error| unreadable(path, error))?;
    // `training_args.bin` is a config too.
    if matches!(file.bytes(0, 2).as_deref(), Ok(b"PK" | [0x80, 2..=5])) {
        let pickled = ckpt_audit_formats::open(path);
        return match pickled.observations.iter().find(|seen| seen.kind.is_failure()) {
            Some(failure) => Err(unreadable(path, &failure.detail)),
            None => Ok(vec![(path.to_owned(), Reading::of_tree(Node::from_value(&pickled.metadata)))]),
        };
    }
    let text = read_text(path, &file)?;
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let parsed = match extension.as_str() {
        "json" | "jsonc" | "json5" => json::parse(&text).map(Reading::of_tree),
        "yaml" | "yml" => return hydra::compose(path, &text),
        "toml" => toml::parse(&text).map(Reading::of_tree),
        "py" => with_stack(python::parse, &text),
        "sh" | "bash" | "zsh" | "slurm" | "sbatch" => with_stack(shell::parse, &text),
        _ if text.trim_start().starts_with('{') => json::parse(&text).map(Reading::of_tree),
        _ if text.starts_with("#!") || text.contains(" --") => with_stack(shell::parse, &text),
        _ => match toml::parse(&text) {
            Err(_) => return hydra::compose(path, &text),
            root => root.map(Reading::of_tree),
        },
    };
    Ok(vec![(path.to_owned(), parsed.map_err(invalid(path))?)])
}

fn read_text(path: &Path, file: &OpenFile) -> Result<String, Error> {
    if file.size > LARGEST_FILE {
        return Err(unreadable(path, "it is over 16 MiB, too large for a config; pass data with --data"));
    }
    text::read(file).map_err(|fault| unreadable(path, fault))
}

fn with_stack(parse: fn(&str) -> Result<Reading, Mistake>, text: &str) -> Result<Reading, Mistake> {
    std::thread::scope(|scope| {
        let reader = std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, || parse(text));
        let reader = reader.map_err(|error| (1, format!("could not start to read it: {error}")))?;
        reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn unreadable(path: &Path, cause: impl ToString) -> Error {
    Error::Unreadable { path: path.to_owned(), cause: cause.to_string() }
}

fn invalid(path: &Path) -> impl Fn(Mistake) -> Error {
    |(line, cause)| Error::Invalid { path: path.to_owned(), line, cause }
}
