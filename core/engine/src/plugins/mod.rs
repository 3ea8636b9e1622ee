//! The plugins of a run. The built-in ones are linked in. Every other has a process of its own, so that its crash or
//! its hang takes nothing else with it.

mod guest;
mod process;
mod separate;
mod sources;
mod wire;

use std::collections::BTreeMap;
use std::path::Path;

use ckpt_audit_sdk::Value;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{Description, Handle, Outcome, Session, Supplier};

pub use guest::serve_plugin;
use separate::{Separate, Unloaded};
pub use sources::PluginSources;

const ADVICE: &str = "mend it, or run without it";

/// A rule without its plugin's name, one of its options and a value.
type Setting = (String, String, Value);

pub(crate) enum Plugin {
    Linked(Handle),
    Separate(Box<Separate>),
}

impl Plugin {
    pub fn about(&self) -> &Description {
        match self {
            Self::Linked(handle) => &handle.about,
            Self::Separate(plugin) => &plugin.about,
        }
    }

    /// `None` for a built-in.
    pub fn file(&self) -> Option<&Path> {
        if let Self::Separate(plugin) = self { Some(plugin.file()) } else { None }
    }

    /// `when` is such as `on PATH`.
    pub fn blame(&self, when: &str, how: &str) -> String {
        let file = self.file().map_or(String::new(), |file| format!(" ({})", file.display()));
        format!("the plugin {}{file} failed {when}: {how}; {ADVICE}", self.about().name)
    }

    /// `gpu` is the one that the run is on. An error says how its process was lost.
    pub fn check(
        &self,
        tables: &Tables,
        supplier: &dyn Supplier,
        options: &[Setting],
        gpu: Option<usize>,
    ) -> Result<Outcome, String> {
        match self {
            Self::Linked(handle) => Ok(Session::new(tables, supplier).check(handle, options)),
            Self::Separate(plugin) => plugin.check(tables, supplier, options, gpu),
        }
    }
}

pub struct Plugins {
    /// In the order of their names, so that a report does not depend on where they came from.
    loaded: BTreeMap<String, Plugin>,
    /// What became of those whose own code failed as it loaded. The others run all the same.
    pub failures: Vec<String>,
}

impl Plugins {
    /// Of two plugins with one name the later wins: built-ins, the data folder, `AUDIT_PLUGIN_PATH`, then the flags.
    pub fn load(sources: &PluginSources) -> Result<Self, String> {
        let (mut plugins, mut failures) = (Vec::new(), Vec::new());
        for handle in builtins().into_iter().filter(|_| !sources.no_builtin) {
            plugins.push(Plugin::Linked(handle?));
        }
        for path in sources.all()? {
            let name = path.display();
            match Separate::load(&path, sources) {
                Ok(plugin) => plugins.push(Plugin::Separate(plugin.into())),
                Err(Unloaded::Refused(cause)) => return Err(format!("cannot load the plugin {name}: {cause}")),
                Err(Unloaded::Failed(how)) => {
                    failures.push(format!("the plugin {name} failed while loading: {how}; {ADVICE}"));
                }
            }
        }
        Ok(Self { loaded: plugins.into_iter().map(|plugin| (plugin.about().name.clone(), plugin)).collect(), failures })
    }

    pub(crate) fn is_builtin(name: &str) -> bool {
        builtins().iter().flatten().any(|handle| handle.about.name == name)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Plugin> {
        self.loaded.values()
    }

    /// Lets each process end, and names those that do not end well, with those that never loaded.
    pub fn close(self) -> Vec<String> {
        let close = |plugin: Plugin| match &plugin {
            Plugin::Separate(separate) => separate.close().err().map(|how| plugin.blame("after the report", &how)),
            Plugin::Linked(_) => None,
        };
        self.failures.into_iter().chain(self.loaded.into_values().filter_map(close)).collect()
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
