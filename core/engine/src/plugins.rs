//! The plugins of a run: those linked in, and those loaded from shared libraries.

use std::collections::BTreeMap;
use std::env::consts::DLL_SUFFIX;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::OpenFile;
use ckpt_audit_sdk::Value;
use ckpt_audit_sdk::abi::host::{ENTRY_SYMBOL, Entry, Handle, Outcome, Session};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::crash;

const FILE_PREFIX: &str = "libaudit_plugin_";
const PATH_VARIABLE: &str = "AUDIT_PLUGIN_PATH";

#[derive(Clone, Debug, Default)]
pub struct PluginSources {
    pub files: Vec<PathBuf>,
    pub folders: Vec<PathBuf>,
    pub no_builtin: bool,
}

impl PluginSources {
    /// The libraries to load, in order.
    pub(crate) fn libraries(&self) -> Result<Vec<PathBuf>, String> {
        let mut folders: Vec<_> = dirs::data_dir()
            .map(|data| data.join("audit/plugins"))
            .into_iter()
            .filter(|folder| folder.is_dir())
            .collect();
        // An empty or relative entry would load code from whichever folder the user happens to be in.
        for folder in std::env::split_paths(&std::env::var_os(PATH_VARIABLE).unwrap_or_default())
            .filter(|folder| folder != Path::new(""))
        {
            if folder.is_relative() {
                return Err(format!("{PATH_VARIABLE} holds the relative path {}; make it absolute", folder.display()));
            }
            folders.push(folder);
        }
        let mut libraries = Vec::new();
        for folder in &folders {
            libraries.extend(libraries_in(folder)?);
        }
        for folder in &self.folders {
            match libraries_in(folder)? {
                found if found.is_empty() => {
                    return Err(format!("--plugin-dir {} holds no {FILE_PREFIX}*{DLL_SUFFIX}", folder.display()));
                }
                found => libraries.extend(found),
            }
        }
        Ok([libraries, self.files.clone()].concat())
    }
}

#[derive(Clone, Debug)]
pub struct Plugin {
    pub handle: Handle,
    /// `None` for a built-in.
    pub library: Option<PathBuf>,
}

impl Plugin {
    /// `options` holds a rule without the plugin's name, one of its options and a value.
    pub(crate) fn check(&self, session: &Session, options: &[(String, String, Value)]) -> Outcome {
        let check = || session.check(&self.handle, options);
        match &self.library {
            Some(library) => crash::checking(&self.handle.name, library, check),
            None => check(),
        }
    }
}

/// In the order of their names, so that a report does not depend on where they came from.
#[derive(Debug)]
pub struct Plugins(BTreeMap<String, Plugin>);

impl Plugins {
    /// Of two plugins with one name the later wins: built-ins, the data folder, `AUDIT_PLUGIN_PATH`, then the flags.
    pub fn load(sources: &PluginSources) -> Result<Self, String> {
        let mut plugins = Vec::new();
        for handle in builtins().into_iter().filter(|_| !sources.no_builtin) {
            plugins.push(Plugin { handle: handle?, library: None });
        }
        for path in sources.libraries()? {
            let handle = crash::loading(&path, || open(&path));
            let handle = handle.map_err(|cause| format!("cannot load the plugin {}: {cause}", path.display()))?;
            plugins.push(Plugin { handle, library: Some(path) });
        }
        Ok(Self(plugins.into_iter().map(|plugin| (plugin.handle.name.clone(), plugin)).collect()))
    }

    pub(crate) fn is_builtin(name: &str) -> bool {
        builtins().iter().flatten().any(|handle| handle.name == name)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Plugin> {
        self.0.values()
    }
}

fn builtins() -> Vec<Result<Handle, String>> {
    vec![
        Handle::linked::<ckpt_audit_dtype_mismatch::DtypeMismatch>(),
        Handle::linked::<ckpt_audit_integrity::Integrity>(),
        Handle::linked::<ckpt_audit_label_mask::LabelMask>(),
        Handle::linked::<ckpt_audit_lora_scale::LoraScale>(),
        Handle::linked::<ckpt_audit_nan_scan::NanScan>(),
        Handle::linked::<ckpt_audit_optimizer_state::OptimizerState>(),
    ]
}

fn libraries_in(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> =
        entries.map_err(|error| format!("cannot list the plugin folder {}: {error}", folder.display()))?;
    let is_plugin = |name: &str| name.starts_with(FILE_PREFIX) && name.ends_with(DLL_SUFFIX);
    paths.retain(|path| path.file_name().and_then(|name| name.to_str()).is_some_and(is_plugin));
    paths.sort();
    Ok(paths)
}

#[allow(unsafe_code)]
fn open(path: &Path) -> Result<Handle, String> {
    // A bare file name would make the loader search the system's folders.
    let path = path.canonicalize().map_err(|error| error.to_string())?;
    // The loader would wait for ever on a named pipe.
    OpenFile::open(&path).map_err(|error| error.to_string())?;
    let explain =
        |error: libloading::Error| std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
    // RTLD_NOW names a function that no library has here, and not by a crash when a rule first calls it.
    // SAFETY: the user chose to run this library. It is leaked, so its entry point and description stay valid.
    unsafe {
        let library =
            Box::leak(Box::new(Library::open(Some(path.as_os_str()), RTLD_NOW | RTLD_LOCAL).map_err(explain)?));
        let entry = library.get::<Entry>(ENTRY_SYMBOL).map_err(|_| format!("it does not export {ENTRY_SYMBOL}"))?;
        Handle::from_description(entry())
    }
}
