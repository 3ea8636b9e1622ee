//! Reads and checks a plugin's description.

use std::collections::HashSet;

use crate::abi::raw::*;
use crate::abi::{Descriptor, Tables, decode, guest};
use crate::{Plugin, Value};

pub const ENTRY_SYMBOL: &str = "audit_plugin_entry";
pub type Entry = unsafe extern "C" fn() -> *const AuditPlugin;

/// Reports list input that was left unread under these names, beside the plugins' own.
const RESERVED_PLUGINS: &[&str] = &["read", "recipe"];
/// A rule's table in `audit.toml` has this key beside its options.
const RESERVED_OPTIONS: &[&str] = &["severity"];

/// A plugin whose description has been checked.
#[derive(Clone, Debug)]
pub struct Handle {
    pub name: String,
    pub version: String,
    pub summary: String,
    pub abi: (u32, u32),
    pub rules: Vec<RuleInfo>,
    pub(super) check: unsafe extern "C" fn(*const AuditRun) -> i32,
    /// The same check, if the plugin is linked in. It borrows the tables, whose copies would double the memory.
    pub(super) linked_check: Option<fn(AuditRun, &Tables) -> i32>,
}

#[derive(Clone, Debug)]
pub struct RuleInfo {
    pub name: String,
    pub summary: String,
    pub explanation: String,
    pub symptom: bool,
    pub options: Vec<OptionInfo>,
}

#[derive(Clone, Debug)]
pub struct OptionInfo {
    pub name: String,
    pub summary: String,
    /// A `Float`, a `Bool`, a `Text` or a `List` of texts, which gives the option its type.
    pub default: Value,
}

impl OptionInfo {
    /// `value` as the plugin gets it, or `None` if it is of another type than the default.
    pub fn accept(&self, value: &Value) -> Option<Value> {
        let as_text = |item: &Value| (item.as_str().is_some() || item.as_f64().is_some()).then(|| item.to_string());
        match (&self.default, value) {
            (Value::Float(_) | Value::Int(_), _) => value.as_f64().filter(|number| !number.is_nan()).map(Value::Float),
            (Value::Bool(_), Value::Bool(_)) | (Value::Text(_), Value::Text(_)) => Some(value.clone()),
            (Value::List(_), Value::List(items)) => {
                items.iter().map(as_text).collect::<Option<Vec<_>>>().map(Value::from)
            }
            _ => None,
        }
    }
}

impl Handle {
    pub fn linked<P: Plugin>() -> Result<Self, String> {
        // SAFETY: the SDK built this description, and it is never freed.
        let handle = unsafe { Self::from_description(Descriptor::of::<P>().as_ptr()) }?;
        Ok(Self { linked_check: Some(guest::check_tables::<P>), ..handle })
    }

    /// # Safety
    /// `pointer` is null or a description that keeps the contract of `audit_plugin.h`, in a library that stays loaded.
    pub unsafe fn from_description(pointer: *const AuditPlugin) -> Result<Self, String> {
        if pointer.is_null() {
            return Err(format!("{ENTRY_SYMBOL} returned no description"));
        }
        // SAFETY: the caller's promise. Only the version is used before it is known to be ours.
        let raw = unsafe { decode::sized(pointer) };
        if raw.size < std::mem::offset_of!(AuditPlugin, name) {
            return Err("its description has no size; set size to sizeof(AuditPlugin)".to_owned());
        }
        if raw.abi_major != ABI_MAJOR {
            let (major, minor) = (raw.abi_major, raw.abi_minor);
            let cure = if major > ABI_MAJOR { "upgrade audit" } else { "build it again with this audit's SDK" };
            return Err(format!("it was built for ABI {major}.{minor}, and this audit loads ABI {ABI_MAJOR}; {cure}"));
        }
        // SAFETY: the caller's promise.
        let handle = unsafe {
            Self {
                name: decode::text(raw.name),
                version: decode::text(raw.version),
                summary: decode::text(raw.summary),
                abi: (raw.abi_major, raw.abi_minor),
                rules: decode::each(raw.rules, raw.rule_count).map(|raw| rule(&raw)).collect::<Result<_, _>>()?,
                check: raw.check.ok_or("its description has no check function")?,
                linked_check: None,
            }
        };
        Self::check_name(&handle.name)?;
        check_names("rule", handle.rules.iter().map(|rule| rule.name.as_str()), &[])?;
        Ok(handle)
    }

    /// Says what is wrong with `name` as a plugin's.
    pub fn check_name(name: &str) -> Result<(), String> {
        check_names("plugin", [name], RESERVED_PLUGINS)
    }

    pub fn rule(&self, name: &str) -> Option<&RuleInfo> {
        self.rules.iter().find(|rule| rule.name == name)
    }
}

/// # Safety
/// `raw` keeps the contract of `audit_plugin.h`.
unsafe fn rule(raw: &AuditRule) -> Result<RuleInfo, String> {
    // SAFETY: the caller's promise.
    let mut rule = unsafe {
        let options = decode::each(raw.options, raw.option_count).map(|raw| OptionInfo {
            name: decode::text(raw.name),
            summary: decode::text(raw.summary),
            default: decode::value(&raw.default_value),
        });
        RuleInfo {
            name: decode::text(raw.name),
            summary: decode::text(raw.summary),
            explanation: decode::text(raw.explanation),
            symptom: raw.symptom != 0,
            options: options.collect(),
        }
    };
    check_names("option", rule.options.iter().map(|option| option.name.as_str()), RESERVED_OPTIONS)?;
    for option in &mut rule.options {
        option.default = option.accept(&option.default).ok_or_else(|| {
            format!("the default of its option {} must be a number, a boolean, a text or a list of texts", option.name)
        })?;
    }
    Ok(rule)
}

fn check_names<'a>(kind: &str, names: impl IntoIterator<Item = &'a str>, reserved: &[&str]) -> Result<(), String> {
    let is_plain = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let mut seen = HashSet::new();
    names.into_iter().try_for_each(|name| match name {
        "" => Err(format!("one {kind} has no name, or its size is not set")),
        _ if !is_plain(name) => Err(format!("the {kind} name {name:?} must be letters and digits, joined by - or _")),
        _ if reserved.contains(&name) => Err(format!("the {kind} name {name:?} is reserved")),
        _ if !seen.insert(name) => Err(format!("it declares the {kind} {name:?} twice")),
        _ => Ok(()),
    })
}
