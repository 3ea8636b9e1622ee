//! A policy that came with what is being audited. It may tighten the gate, and nothing else.

use std::path::Path;

use ckpt_audit_sdk::text::{count, list};

use super::{DEFAULT_FILE, Policy};
use crate::{Catalogue, Request};

/// Whether the working directory's policy is among the things audited.
pub(super) fn is_in_audited_folder(request: &Request) -> bool {
    let Ok(here) = Path::new(".").canonicalize() else { return true };
    let policy = Path::new(DEFAULT_FILE).canonicalize().ok();
    let mut audited = request.paths.iter().chain(&request.base).filter_map(|path| path.canonicalize().ok());
    audited.any(|path| here.starts_with(&path) || policy.as_ref() == Some(&path))
}

impl Policy {
    pub(super) fn keep_only_what_tightens(&mut self, catalogue: &Catalogue) -> Result<(), String> {
        let (ignored, allowances) = (std::mem::take(&mut self.ignored), std::mem::take(&mut self.allowances));
        let mut lowered: Vec<_> =
            self.severities.extract_if(.., |(_, from), to| *to < *from).map(|((rule, _), _)| rule).collect();
        lowered.dedup();
        // A plugin that is required now has the rules that were to be off.
        for requirement in std::mem::take(&mut self.requirements) {
            self.require(&requirement.name, catalogue)?;
        }
        let options = || self.options.keys().map(|(rule, option)| format!("{option} of {rule}"));
        let refused = [
            (!ignored.is_empty()).then(|| format!("turning off {}", list(&ignored, 3))),
            (!lowered.is_empty()).then(|| format!("a lower severity for {}", list(&lowered, 3))),
            (!allowances.is_empty()).then(|| count(allowances.len(), "allowed finding")),
            (!self.options.is_empty()).then(|| format!("{}, where the default finds more", list(options(), 3))),
        ];
        let refused: Vec<_> = refused.into_iter().flatten().collect();
        self.only_tightens = true;
        self.not_obeyed = (!refused.is_empty()).then(|| {
            format!(
                "{DEFAULT_FILE} is inside the audited folder, so it may only tighten the gate. Not obeyed: {}. If it is \
                 yours, add --policy {DEFAULT_FILE}",
                refused.join("; ")
            )
        });
        Ok(())
    }
}
