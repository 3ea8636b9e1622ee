//! Reads a plugin's description from its C structs.

use super::{Description, OptionInfo, RuleInfo};
use crate::Plugin;
use crate::abi::raw::*;
use crate::abi::{Descriptor, Tables, decode, guest};

pub const ENTRY_SYMBOL: &str = "audit_plugin_entry";
pub type Entry = unsafe extern "C" fn() -> *const AuditPlugin;

/// A plugin whose description has been checked.
#[derive(Clone, Debug)]
pub struct Handle {
    pub about: Description,
    pub(super) check: unsafe extern "C" fn(*const AuditRun) -> i32,
    /// The same check, if the plugin is linked in. It borrows the tables, whose copies would double the memory.
    pub(super) linked_check: Option<fn(AuditRun, &Tables) -> i32>,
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
        let about = unsafe {
            Description {
                name: decode::text(raw.name),
                version: decode::text(raw.version),
                summary: decode::text(raw.summary),
                abi: (raw.abi_major, raw.abi_minor),
                rules: decode::each(raw.rules, raw.rule_count).map(|raw| rule(&raw)).collect(),
            }
        };
        let check = raw.check.ok_or("its description has no check function")?;
        Ok(Self { about: about.checked()?, check, linked_check: None })
    }
}

/// # Safety
/// `raw` keeps the contract of `audit_plugin.h`.
unsafe fn rule(raw: &AuditRule) -> RuleInfo {
    // SAFETY: the caller's promise.
    unsafe {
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
    }
}
