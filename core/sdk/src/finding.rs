use crate::{File, Observation, Recipe, Rule, Tensor, Value};

coded_enum! {
    /// How bad a finding is.
    Severity {
        /// Worth knowing. A healthy checkpoint may have notes.
        Note = 0 "note",
        /// Likely to harm training, or resting on a guess.
        Warning = 1 "warning",
        /// Damaged already, or certain to fail.
        Error = 2 "error",
    }
}

/// One cause, however many tensors it touches.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
#[must_use = "add it to the report"]
pub struct Finding {
    /// The rule's name after the `/`.
    pub rule: String,
    /// How bad it is.
    pub severity: Severity,
    /// What is wrong, and why it matters.
    pub message: String,
    /// What to do.
    pub fix: String,
    /// The file concerned, as a place in the file table. Without one, the first tensor's file is shown.
    pub file: Option<usize>,
    /// The tensors concerned, as places in the tensor table.
    pub tensors: Vec<usize>,
    /// The ids of the observations that it reports.
    pub observations: Vec<usize>,
    /// The figures behind it.
    pub evidence: Vec<(String, Value)>,
    /// Settings that would cure it, together.
    pub change: Vec<(String, Value)>,
}

impl Finding {
    /// A finding of any severity.
    pub fn new(rule: &Rule, severity: Severity, message: impl Into<String>) -> Self {
        Self {
            rule: rule.name.to_owned(),
            severity,
            message: message.into(),
            fix: String::new(),
            file: None,
            tensors: Vec::new(),
            observations: Vec::new(),
            evidence: Vec::new(),
            change: Vec::new(),
        }
    }

    /// An error.
    pub fn error(rule: &Rule, message: impl Into<String>) -> Self {
        Self::new(rule, Severity::Error, message)
    }

    /// A warning.
    pub fn warning(rule: &Rule, message: impl Into<String>) -> Self {
        Self::new(rule, Severity::Warning, message)
    }

    /// A note.
    pub fn note(rule: &Rule, message: impl Into<String>) -> Self {
        Self::new(rule, Severity::Note, message)
    }

    /// Says what to do.
    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = fix.into();
        self
    }

    /// Names the file.
    pub fn file(mut self, file: &File) -> Self {
        self.file = Some(file.index);
        self
    }

    /// Names the tensors.
    pub fn tensors<'a>(mut self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        self.tensors.extend(tensors.into_iter().map(|tensor| tensor.index));
        self
    }

    /// Takes a reader's observation as reported, and names its tensors.
    pub fn reports(mut self, observation: &Observation) -> Self {
        self.observations.push(observation.id);
        self.tensors.extend(&observation.tensors);
        self
    }

    /// Adds a figure.
    pub fn evidence(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.evidence.push((key.to_owned(), value.into()));
        self
    }

    /// Adds a setting to the cure. The host spells it out for the user's own trainer.
    pub fn change(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.change.push((key.to_owned(), value.into()));
        self
    }
}

/// What a plugin has to say about one checkpoint.
#[derive(Debug, Default)]
pub struct Report {
    pub(crate) findings: Vec<Finding>,
    /// Rule and reason; an empty rule stands for the whole plugin.
    pub(crate) skipped: Vec<(String, String)>,
    pub(crate) inapplicable: Vec<(String, String)>,
}

impl Report {
    /// Adds a finding.
    pub fn add(&mut self, finding: Finding) {
        self.findings.push(finding);
    }

    /// Says that a rule applies but could not be checked, as for a missing `--base`. The report shows it.
    pub fn skip(&mut self, rule: &Rule, reason: impl Into<String>) {
        self.skipped.push((rule.name.to_owned(), reason.into()));
    }

    /// Whether a rule can be checked. If one of the `keys` that it needs is [unresolved](Recipe::unresolved), the rule
    /// is [skipped](Self::skip).
    pub fn needs(&mut self, rule: &Rule, recipe: &Recipe, keys: &[&str]) -> bool {
        let Some(setting) = recipe.unresolved.iter().find(|setting| keys.contains(&setting.key.as_str())) else {
            return true;
        };
        let (key, place) = (&setting.key, setting.cite());
        self.skip(rule, format!("{key} is only known when the run starts ({place}); give it with --set {key}=VALUE"));
        false
    }

    /// Says that none of the plugin's rules could be checked.
    pub fn skip_all(&mut self, reason: impl Into<String>) {
        self.skipped.push((String::new(), reason.into()));
    }

    /// Says that a rule had nothing to look at, as for `no optimizer state`. It is shown only to a user who asks for
    /// the rule with `--require`, which then fails.
    pub fn inapplicable(&mut self, rule: &Rule, reason: impl Into<String>) {
        self.inapplicable.push((rule.name.to_owned(), reason.into()));
    }

    /// Says that the whole plugin had nothing to look at.
    pub fn inapplicable_all(&mut self, reason: impl Into<String>) {
        self.inapplicable.push((String::new(), reason.into()));
    }
}
