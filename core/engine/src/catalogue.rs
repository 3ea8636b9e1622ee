//! The loaded plugins and their rules, by name.

use ckpt_audit_sdk::abi::host::{OptionInfo, RuleInfo};
use serde::Serialize;

use crate::plugins::Plugin;
use crate::{Json, Plugins};

#[derive(Debug, Serialize)]
pub struct Catalogue {
    pub plugins: Vec<PluginEntry>,
}

#[derive(Debug, Serialize)]
pub struct PluginEntry {
    pub name: String,
    pub version: String,
    pub summary: String,
    pub abi: String,
    /// `None` for a built-in.
    pub library: Option<String>,
    pub rules: Vec<RuleEntry>,
}

#[derive(Debug, Serialize)]
pub struct RuleEntry {
    /// As `plugin/rule`.
    pub rule: String,
    pub summary: String,
    pub explanation: String,
    pub options: Vec<OptionEntry>,
}

#[derive(Debug, Serialize)]
pub struct OptionEntry {
    pub name: String,
    pub summary: String,
    pub default: Json,
    #[serde(skip)]
    pub(crate) info: OptionInfo,
}

impl RuleEntry {
    /// The plugin's name, and the rule's name within it.
    pub fn parts(&self) -> (&str, &str) {
        self.rule.split_once('/').unwrap_or_default()
    }

    fn spellings(&self) -> [&str; 3] {
        [&self.rule, self.parts().0, self.parts().1]
    }
}

impl Catalogue {
    pub fn of(plugins: &Plugins) -> Self {
        Self { plugins: plugins.iter().map(plugin_entry).collect() }
    }

    pub fn rules(&self) -> impl Iterator<Item = &RuleEntry> {
        self.plugins.iter().flat_map(|plugin| &plugin.rules)
    }

    /// The rules that `name` is the full name of, the plugin of, or the last part of. There is at least one.
    pub fn named(&self, name: &str) -> Result<Vec<&RuleEntry>, String> {
        let rules: Vec<_> = self.rules().filter(|entry| entry.spellings().contains(&name)).collect();
        if !rules.is_empty() {
            return Ok(rules);
        }
        let spellings = self.rules().flat_map(|entry| entry.spellings().map(|spelling| (spelling, entry)));
        let nearest = spellings.max_by_key(|(spelling, _)| (strsim::sorensen_dice(spelling, name) * 1e6) as u64);
        let Some((spelling, entry)) = nearest else {
            return Err(format!("there is no rule {name:?}, as no plugin is loaded"));
        };
        let meant = if spelling == entry.parts().0 { spelling } else { &entry.rule };
        Err(format!("there is no rule {name:?}; did you mean {meant}? `audit plugins` lists those that are loaded"))
    }
}

fn plugin_entry(plugin: &Plugin) -> PluginEntry {
    let about = plugin.about();
    let option_entry = |option: &OptionInfo| OptionEntry {
        name: option.name.clone(),
        summary: option.summary.clone(),
        default: Json(option.default.clone()),
        info: option.clone(),
    };
    let rule_entry = |rule: &RuleInfo| RuleEntry {
        rule: format!("{}/{}", about.name, rule.name),
        summary: rule.summary.clone(),
        explanation: rule.explanation.clone(),
        options: rule.options.iter().map(option_entry).collect(),
    };
    PluginEntry {
        name: about.name.clone(),
        version: about.version.clone(),
        summary: about.summary.clone(),
        abi: format!("{}.{}", about.abi.0, about.abi.1),
        library: plugin.file().map(|path| path.display().to_string()),
        rules: about.rules.iter().map(rule_entry).collect(),
    }
}
