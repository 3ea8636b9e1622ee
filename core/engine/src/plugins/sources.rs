//! Where plugins are looked for.

use std::env::consts::DLL_SUFFIX;
use std::path::{Path, PathBuf};
use std::time::Duration;

const PATH_VARIABLE: &str = "AUDIT_PLUGIN_PATH";
/// How the names of plugins begin and end.
const NAMES: [(&str, &str); 2] = [("libaudit_plugin_", DLL_SUFFIX), ("audit_plugin_", ".py")];

#[derive(Clone, Debug, Default)]
pub struct PluginSources {
    pub files: Vec<PathBuf>,
    pub folders: Vec<PathBuf>,
    pub no_builtin: bool,
    /// How long one may go without progress.
    pub timeout: Option<Duration>,
    /// The one that runs those in Python.
    pub python: Option<PathBuf>,
}

impl PluginSources {
    /// The files to load, in order.
    pub(super) fn all(&self) -> Result<Vec<PathBuf>, String> {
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
        let mut files = Vec::new();
        for folder in &folders {
            files.extend(plugins_in(folder)?);
        }
        for folder in &self.folders {
            match plugins_in(folder)? {
                found if found.is_empty() => {
                    let names = NAMES.map(|(start, end)| format!("{start}*{end}")).join(" and no ");
                    return Err(format!("--plugin-dir {} holds no {names}", folder.display()));
                }
                found => files.extend(found),
            }
        }
        Ok([files, self.files.clone()].concat())
    }
}

fn plugins_in(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> =
        entries.map_err(|error| format!("cannot list the plugin folder {}: {error}", folder.display()))?;
    let is_plugin = |name: &str| NAMES.iter().any(|(start, end)| name.starts_with(start) && name.ends_with(end));
    paths.retain(|path| path.file_name().and_then(|name| name.to_str()).is_some_and(is_plugin));
    paths.sort();
    Ok(paths)
}
