//! `audit plugins` and `audit explain`.

use ckpt_audit_engine::{Plugin, Plugins};
use comfy_table::Attribute;
use serde::Serialize;

use super::{cell, finish, prose, table};

#[derive(Serialize)]
pub struct Listing {
    plugins: Vec<PluginEntry>,
}

#[derive(Serialize)]
struct PluginEntry {
    name: String,
    version: String,
    summary: String,
    abi: String,
    /// `None` for a built-in.
    library: Option<String>,
    rules: Vec<RuleEntry>,
}

#[derive(Serialize)]
pub struct Rules {
    rules: Vec<RuleEntry>,
}

#[derive(Serialize)]
struct RuleEntry {
    rule: String,
    summary: String,
    explanation: String,
}

fn rules_of(Plugin { handle, .. }: &Plugin) -> Vec<RuleEntry> {
    let entry = |rule: &ckpt_audit_sdk::abi::host::RuleInfo| RuleEntry {
        rule: format!("{}/{}", handle.name, rule.name),
        summary: rule.summary.clone(),
        explanation: rule.explanation.clone(),
    };
    handle.rules.iter().map(entry).collect()
}

pub fn list(plugins: &Plugins) -> Listing {
    let entry = |plugin: &Plugin| PluginEntry {
        name: plugin.handle.name.clone(),
        version: plugin.handle.version.clone(),
        summary: plugin.handle.summary.clone(),
        abi: format!("{}.{}", plugin.handle.abi.0, plugin.handle.abi.1),
        library: plugin.library.as_ref().map(|path| path.display().to_string()),
        rules: rules_of(plugin),
    };
    Listing { plugins: plugins.iter().map(entry).collect() }
}

/// The rules that `name` is the full name of, the plugin of, or the last part of.
pub fn find(plugins: &Plugins, name: &str) -> Result<Rules, String> {
    let is_named = |entry: &RuleEntry| entry.rule == name || entry.rule.split('/').any(|part| part == name);
    let (rules, others): (Vec<_>, Vec<_>) = plugins.iter().flat_map(rules_of).partition(is_named);
    let likeness = |entry: &&RuleEntry| {
        let spellings = entry.rule.split('/').chain([entry.rule.as_str()]);
        spellings.map(|spelling| (strsim::sorensen_dice(spelling, name) * 1e6) as u64).max()
    };
    match others.iter().max_by_key(likeness) {
        _ if !rules.is_empty() => Ok(Rules { rules }),
        Some(nearest) => {
            Err(format!("there is no rule {name:?}; did you mean {}? `audit plugins` lists them all", nearest.rule))
        }
        None => Err(format!("there is no rule {name:?}, as no plugin is loaded")),
    }
}

impl Listing {
    pub fn table(&self) -> String {
        let mut table = table();
        for plugin in &self.plugins {
            if !table.is_empty() {
                table.add_row(["", ""]);
            }
            let about = format!("{} ({})", plugin.summary, plugin.library.as_deref().unwrap_or("built in"));
            table.add_row(
                [format!("{} {}", plugin.name, plugin.version), about]
                    .map(|text| cell(text).add_attribute(Attribute::Bold)),
            );
            table.add_rows(
                plugin
                    .rules
                    .iter()
                    .map(|rule| [cell(format!("  {}", &rule.rule[plugin.name.len() + 1..])), cell(&rule.summary)]),
            );
        }
        finish(table, 1)
    }
}

impl Rules {
    pub fn explain(&self) -> String {
        let page = |rule: &RuleEntry| {
            prose([format!("{}: {}", rule.rule, rule.summary).as_str(), ""].into_iter().chain(rule.explanation.lines()))
        };
        self.rules.iter().map(page).collect::<Vec<_>>().join("\n")
    }
}
