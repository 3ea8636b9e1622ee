//! A YAML config with the files that Hydra's `defaults` list composes it of.

mod interpolation;

use std::path::{Path, PathBuf};

use ckpt_audit_formats::OpenFile;
use ckpt_audit_sdk::Value;
use ckpt_audit_store as store;

use super::{Node, Reading, invalid, read_text, unreadable, yaml};
use crate::Error;

const MAX_FILES: usize = 256;

/// One file's own settings, under its package.
struct Part {
    path: PathBuf,
    root: Node,
    unread: Vec<(usize, String)>,
}

/// An item of a `defaults` list.
struct Choice {
    /// The folder, from the root of the configs.
    group: String,
    package: Option<String>,
    /// None of them, for `null`.
    names: Vec<String>,
    is_override: bool,
    is_optional: bool,
}

struct Composer<'a> {
    main: &'a Path,
    parts: Vec<Part>,
    /// What `override` has chosen. The file nearest to the main one decides.
    overrides: Vec<Choice>,
    /// The files that are being read.
    open: Vec<PathBuf>,
    files: usize,
}

pub(super) fn compose(path: &Path, text: &str) -> Result<Vec<(PathBuf, Reading)>, Error> {
    let mut composer = Composer { main: path, parts: Vec::new(), overrides: Vec::new(), open: Vec::new(), files: 0 };
    composer.add(path, text, "", "")?;
    let mut parts = composer.parts;
    let mut whole = Node::default();
    for part in parts.iter_mut().rev() {
        drop_overridden(&mut part.root, &whole);
        merge(&mut whole, part.root.clone());
    }
    let read = |Part { path, mut root, unread }| {
        interpolation::resolve(&mut root, &whole).map_err(invalid(&path))?;
        Ok((path, Reading { unread, ..Reading::of_tree(root) }))
    };
    parts.into_iter().map(read).collect()
}

impl Composer<'_> {
    fn add(&mut self, path: &Path, text: &str, group: &str, package: &str) -> Result<(), Error> {
        let mut root = yaml::parse(text).map_err(invalid(path))?;
        let is_list = |(key, node): &(String, Node)| key == "defaults" && matches!(node.value, Value::List(_));
        let defaults = root.children.iter().position(is_list).map(|at| root.children.remove(at).1).unwrap_or_default();
        let items = defaults.value.items();
        self.overrides.extend(items.iter().map(|item| Choice::of(item, group)).filter(|choice| choice.is_override));

        self.open.push(path.to_owned());
        let (mut unread, mut own_place) = (Vec::new(), None);
        for item in items {
            if item.as_str() == Some("_self_") {
                own_place = Some(self.parts.len());
                continue;
            }
            let missing = self.follow(&Choice::of(item, group), group, package)?;
            let cause = |name| format!("defaults names {name}, which is not here; pass it with --config");
            unread.extend(missing.into_iter().map(|name| (defaults.line, cause(name))));
        }
        self.open.pop();

        for key in package.rsplit('.').filter(|key| !key.is_empty()).take(super::MAX_DEPTH) {
            root = Node::section(0, vec![(key.to_owned(), root)]);
        }
        self.parts.insert(own_place.unwrap_or(self.parts.len()), Part { path: path.to_owned(), root, unread });
        Ok(())
    }

    /// Adds the chosen files, and gives the names of those that it could not.
    fn follow(&mut self, choice: &Choice, parent_group: &str, parent_package: &str) -> Result<Vec<String>, Error> {
        if choice.is_override || choice.group.split('/').next() == Some("hydra") {
            return Ok(Vec::new());
        }
        let chosen = self.overrides.iter().find(|it| it.group == choice.group && it.package == choice.package);
        let mut missing = Vec::new();
        for name in chosen.unwrap_or(choice).names.clone() {
            let name = joined(&choice.group, &name, '/');
            let Some(path) = self.find(&name) else {
                missing.extend((!choice.is_optional).then_some(name));
                continue;
            };
            self.files += 1;
            if self.open.contains(&path) || self.files > MAX_FILES {
                return Err(unreadable(&path, format!("its defaults include itself, or over {MAX_FILES} files")));
            }
            let text = read_text(&path, &OpenFile::open(&path).map_err(|error| unreadable(&path, error))?)?;
            let package = match (&choice.package, package_in_header(&text)) {
                (Some(package), _) => joined(parent_package, package, '.'),
                (None, Some(package)) => package.replace("_group_", &choice.group.replace('/', ".")),
                (None, None) => {
                    let below = choice.group.strip_prefix(parent_group).unwrap_or(&choice.group);
                    joined(parent_package, &below.replace('/', "."), '.')
                }
            };
            let package = package.rsplit("_global_").next().unwrap_or_default().replace("_here_", "");
            self.add(&path, &text, &choice.group, &package)?;
        }
        Ok(missing)
    }

    /// The main file may itself lie in a group, as an experiment's does.
    fn find(&self, name: &str) -> Option<PathBuf> {
        let file =
            if name.ends_with(".yaml") || name.ends_with(".yml") { name.to_owned() } else { format!("{name}.yaml") };
        let folder = self.main.parent()?;
        ["", "..", "../.."].iter().map(|up| folder.join(up).join(&file)).find(|path| store::is_file(path))
    }
}

impl Choice {
    fn of(item: &Value, parent_group: &str) -> Self {
        let (key, names) = match item.entries() {
            [(key, Value::List(names)), ..] => (key.clone(), names.iter().map(Value::to_string).collect()),
            [(key, name), ..] => (key.clone(), vec![name.to_string()]),
            [] => {
                let item = item.to_string();
                let (path, package) = item.split_at(item.find('@').unwrap_or(item.len()));
                let (folder, name) = path.split_at(path.rfind('/').map_or(0, |at| at + 1));
                (format!("{folder}{package}"), vec![name.to_owned()])
            }
        };
        let (keywords, key) = key.rsplit_once(' ').unwrap_or(("", &key));
        let (group, package) = key.split_once('@').map_or((key, None), |(group, it)| (group, Some(it.to_owned())));
        Self {
            group: joined(if group.starts_with('/') { "" } else { parent_group }, group, '/'),
            package,
            names: names.into_iter().filter(|name| !["null", "~", ""].contains(&name.as_str())).collect(),
            is_override: keywords.contains("override"),
            is_optional: keywords.contains("optional"),
        }
    }
}

fn joined(outer: &str, inner: &str, separator: char) -> String {
    format!("{outer}{separator}{}", inner.trim_matches(separator)).trim_matches(separator).to_owned()
}

fn package_in_header(text: &str) -> Option<&str> {
    let header = text.lines().map(str::trim).take_while(|line| line.is_empty() || line.starts_with('#'));
    header.filter_map(|line| line.trim_start_matches(['#', ' ']).strip_prefix("@package ")).map(str::trim).next()
}

fn child<'a>(node: &'a Node, key: &str) -> Option<&'a Node> {
    node.children.iter().rfind(|(known, _)| known == key).map(|(_, child)| child)
}

fn drop_overridden(lower: &mut Node, upper: &Node) {
    lower.children.retain_mut(|(key, below)| match child(upper, key) {
        Some(above) if !above.children.is_empty() && !below.children.is_empty() => {
            drop_overridden(below, above);
            !below.children.is_empty()
        }
        // `???` asks for a value, and hides none.
        Some(above) => above.value.as_str() == Some("???") || above.value.is_null() && above.children.is_empty(),
        None => true,
    });
}

fn merge(whole: &mut Node, part: Node) {
    if whole.children.is_empty() {
        return *whole = part;
    }
    for (key, node) in part.children {
        match whole.children.iter_mut().rfind(|(known, _)| *known == key) {
            Some((_, known)) => merge(known, node),
            None => whole.children.push((key, node)),
        }
    }
}
