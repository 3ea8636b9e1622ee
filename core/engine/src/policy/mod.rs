//! What a team asks of a check: which rules run and must run, how bad their findings are, and which are known.

mod allowance;
mod file;
mod found;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use ckpt_audit_sdk::{Severity, Value};

use crate::{Audited, Catalogue, Finding, Request, Skipped};
use allowance::Allowance;
pub(crate) use allowance::Excuse;

pub(crate) const DEFAULT_FILE: &str = "audit.toml";

/// The command line's part of the policy.
#[derive(Clone, Debug, Default)]
pub struct Gate {
    pub file: PolicyFile,
    /// Rules or plugins that must be able to run, beside those that the file names.
    pub require: Vec<String>,
    /// Overrides the file's.
    pub fail_on: Option<Severity>,
}

#[derive(Clone, Debug, Default)]
pub enum PolicyFile {
    /// `audit.toml` in the working directory, if it is there. Inside an audited folder it may only tighten the gate, so
    /// that a download cannot excuse itself.
    #[default]
    Usual,
    Named(PathBuf),
    None,
}

/// Rules are held by their full names.
#[derive(Debug, Default)]
pub(crate) struct Policy {
    pub path: Option<PathBuf>,
    pub fail_on: Option<Severity>,
    pub ignored: BTreeSet<String>,
    requirements: Vec<Requirement>,
    /// What a rule's findings of one severity become.
    severities: BTreeMap<(String, Severity), Severity>,
    options: BTreeMap<(String, String), Value>,
    allowances: Vec<Allowance>,
    /// Whether it lies in an audited folder, so that its options count only where they find more than the defaults.
    pub only_tightens: bool,
    /// What it asked for in vain, because of that.
    pub not_obeyed: Option<String>,
}

#[derive(Debug)]
struct Requirement {
    name: String,
    rules: Vec<String>,
}

impl Policy {
    pub fn load(request: &Request, catalogue: &Catalogue) -> Result<Self, String> {
        let gate = &request.gate;
        let path = match &gate.file {
            PolicyFile::Usual => Some(PathBuf::from(DEFAULT_FILE)).filter(|path| path.symlink_metadata().is_ok()),
            PolicyFile::Named(path) => Some(path.clone()),
            PolicyFile::None => None,
        };
        let mut policy = path.map_or_else(|| Ok(Self::default()), |path| file::read(&path, catalogue))?;
        if matches!(gate.file, PolicyFile::Usual) && policy.path.is_some() && found::is_in_audited_folder(request) {
            policy.keep_only_what_tightens(catalogue)?;
        }
        policy.fail_on = gate.fail_on.or(policy.fail_on);
        for name in &gate.require {
            policy.require(name, catalogue).map_err(|cause| format!("--require: {cause}"))?;
        }
        Ok(policy)
    }

    fn require(&mut self, name: &str, catalogue: &Catalogue) -> Result<(), String> {
        let named = catalogue.named(name)?.into_iter().map(|entry| entry.rule.clone());
        let rules: Vec<_> = named.filter(|rule| !self.ignored.contains(rule)).collect();
        if rules.is_empty() {
            return Err(format!("{name} is required, and the policy turns it off; drop one of the two"));
        }
        self.requirements.push(Requirement { name: name.to_owned(), rules });
        Ok(())
    }

    /// The options that are set for a plugin: rule, option and value.
    pub fn options_for(&self, plugin: &str) -> Vec<(String, String, Value)> {
        let own = |((rule, option), value): (&(String, String), &Value)| {
            Some((rule.strip_prefix(plugin)?.strip_prefix('/')?.to_owned(), option.clone(), value.clone()))
        };
        self.options.iter().filter_map(own).collect()
    }

    pub fn severity_of(&self, finding: &Finding) -> Severity {
        *self.severities.get(&(finding.rule.clone(), finding.severity)).unwrap_or(&finding.severity)
    }

    /// Why each required check did not run. One that merely had nothing to look at in some of the checkpoints, as in
    /// a run's final export with no optimizer state, has still run.
    pub fn unmet(&self, checkpoints: &[Audited]) -> Vec<String> {
        let unmet = |Requirement { name, rules }: &Requirement| {
            let is_required = |skipped: &&Skipped| rules.iter().any(|rule| skipped.covers(rule));
            let skipped = checkpoints.iter().find_map(|it| Some((it, it.skipped.iter().find(is_required)?)));
            let has_run = |it: &Audited| rules.iter().any(|rule| it.why_unchecked(rule).is_none());
            let (audited, Skipped { rule, reason }) = match skipped {
                Some(skipped) => skipped,
                None if checkpoints.iter().any(has_run) => return None,
                None => (checkpoints.first()?, checkpoints.first()?.why_unchecked(&rules[0])?),
            };
            let what = if rules.len() > 1 && rules.contains(rule) { rule } else { "it" };
            Some(format!("{name} is required, and {what} could not run on {}: {reason}", audited.path))
        };
        self.requirements.iter().filter_map(unmet).collect()
    }
}
