//! What transformers does to a saved key as it loads it.

use fancy_regex::Regex;

use super::table::RuleKind;

pub(crate) struct Rule {
    kind: RuleKind,
    /// Each with its place in the table, longest first.
    sources: Vec<(usize, Regex)>,
    targets: &'static [String],
    /// The prefixes of the keys that it is confined to, of which the first that fits counts.
    scopes: Vec<String>,
}

/// Where a saved key goes.
pub(crate) struct Renamed {
    /// Several, if the tensor is split.
    pub names: Vec<String>,
    pub conversion: Option<Conversion>,
}

/// For a tensor that is joined with others, split or transposed.
#[derive(Clone, Copy)]
pub(crate) struct Conversion {
    /// Which of how many kinds of tensor it is, such as the gate of a gate and an up projection.
    pub source: usize,
    pub sources: usize,
    /// Whether there is one of each kind for each expert.
    pub stacks: bool,
}

impl Rule {
    pub(super) fn new(rule: &'static (RuleKind, Vec<String>, Vec<String>), scopes: Vec<String>) -> Option<Self> {
        let (kind, sources, targets) = rule;
        let compile = |(place, source): (usize, &String)| {
            let boundary = if source.ends_with(|last: char| last.is_ascii_alphanumeric()) { r"\b" } else { "" };
            Some((place, Regex::new(&(source.replace("*.", r".*\.") + boundary)).ok()?))
        };
        let mut compiled: Vec<_> = sources.iter().enumerate().map(compile).collect::<Option<_>>()?;
        compiled.sort_by_key(|(place, _)| std::cmp::Reverse(sources[*place].len()));
        Some(Self { kind: *kind, sources: compiled, targets, scopes })
    }

    fn converts(&self) -> bool {
        matches!(self.kind, RuleKind::Convert | RuleKind::Stack)
    }

    /// Which source matches, and the key under each target.
    fn apply(&self, key: &str) -> Option<(usize, Vec<String>)> {
        let (scope, rest) = self.scopes.iter().find_map(|scope| Some((scope, key.strip_prefix(scope.as_str())?)))?;
        let matching = self.sources.iter().filter(|(_, source)| source.is_match(rest).unwrap_or(false));
        let matches = matching.filter_map(|(place, source)| Some((*place, source.captures(rest).ok()??)));
        let (place, groups) = matches.min_by_key(|(_, groups)| groups.get(0).map(|all| all.start()))?;
        let targets = if self.kind == RuleKind::Group { self.targets.get(place..=place)? } else { self.targets };
        let renamed = |target: &String| {
            let filled = (1..groups.len()).fold(target.clone(), |target, group| {
                target.replace(&format!("\\{group}"), groups.get(group).map_or("", |found| found.as_str()))
            });
            format!("{scope}{}", rest.replacen(&groups[0], &filled, 1))
        };
        Some((place, targets.iter().map(renamed).collect()))
    }
}

/// Renames keys that come in order. A group of rules starts to apply once its first has matched.
pub(crate) struct Renamer<'a> {
    rules: Vec<(&'a Rule, bool)>,
}

impl<'a> Renamer<'a> {
    pub fn new(rules: &'a [Rule]) -> Self {
        Self { rules: rules.iter().map(|rule| (rule, rule.kind != RuleKind::Group)).collect() }
    }

    /// Every renaming applies in turn, and then the first conversion that matches.
    pub fn rename(&mut self, key: &str) -> Renamed {
        let mut key = key.to_owned();
        for (rule, is_active) in self.rules.iter_mut().filter(|(rule, _)| !rule.converts()) {
            if let Some((source, mut names)) = rule.apply(&key).filter(|(source, _)| *is_active || *source == 0) {
                *is_active |= source == 0;
                key = names.swap_remove(0);
            }
        }
        let mut converters = self.rules.iter().map(|(rule, _)| rule).filter(|rule| rule.converts());
        let converted = converters.find_map(|rule| {
            let (source, names) = rule.apply(&key)?;
            let conversion = Conversion { source, sources: rule.sources.len(), stacks: rule.kind == RuleKind::Stack };
            Some(Renamed { names, conversion: Some(conversion) })
        });
        converted.unwrap_or(Renamed { names: vec![key], conversion: None })
    }
}
