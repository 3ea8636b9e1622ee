//! What `$NAME` and `${...}` give.

use brush_parser::word::{Parameter, ParameterExpr, ParameterTestType, SpecialParameter, SubstringMatchKind};

use super::conditions::glob;
use super::expand::{Expander, computed};
use super::source::Written;
use super::text::{ALL_ARGUMENTS, Items, Text};
use crate::syntax::branches::{Halt, Question};

impl Expander<'_> {
    /// `None` where the script has not set it, so that it comes from the environment.
    pub fn variable(&self, name: &str) -> Result<Option<Items>, Halt> {
        if let Some((_, items)) = self.assigned.iter().chain(&self.own).rfind(|(known, _)| known == name) {
            return Ok(Some(items.clone()));
        }
        self.shell.variables.get(name).map_or(Ok(None), |variable| variable.read(self.branch, &self.shell.work))
    }

    /// One text, or an array's items.
    pub fn parameter(&mut self, expression: &ParameterExpr, line: usize, spelling: &str) -> Result<Vec<Text>, Halt> {
        use ParameterExpr::*;
        let known = match expression {
            Parameter { parameter, indirect: false }
            | IndicateErrorIfNullOrUnset { parameter, indirect: false, .. } => {
                return self.value(parameter, line, spelling);
            }
            UseDefaultValues { parameter, indirect: false, test_type, default_value }
            | AssignDefaultValues { parameter, indirect: false, test_type, default_value } => {
                let value = self.with_default(parameter, test_type, default_value.as_deref(), line, spelling)?;
                if let (AssignDefaultValues { .. }, self::Parameter::Named(name)) = (expression, parameter) {
                    self.assigned.push((name.clone(), Items::of(value.clone())));
                }
                return Ok(value);
            }
            UseAlternativeValue { parameter, indirect: false, test_type, alternative_value } => {
                let value = self.value(parameter, line, spelling)?;
                let is_missing = match (test_type, self.look_up(parameter, line)?) {
                    (ParameterTestType::Unset, Some(set)) => Some(set.is_empty()),
                    _ => self.equals(&Text::join(&value), &Text::default())?,
                };
                match (is_missing, alternative_value.as_deref().unwrap_or_default()) {
                    (Some(true), _) => return Ok(Vec::new()),
                    // `${A[@]+"${A[@]}"}` is how an array is passed under `set -u`.
                    (Some(false), text) if text.contains("[@]") => return self.fields(&Written::on(line, text)),
                    (Some(false), text) => return Ok(vec![self.string(&Written::on(line, text))?]),
                    (None, _) => None,
                }
            }
            MemberKeys { variable_name, .. } if let Some(items) = self.variable(variable_name)? => {
                return Ok(items.0.iter().map(|(key, _)| Text::new(line, key)).collect());
            }
            ParameterLength { parameter: parameter @ self::Parameter::NamedWithAllIndices { .. }, .. } => {
                let items = self.look_up(parameter, line)?.filter(|items| !items.iter().any(Text::is_list));
                items.map(|items| items.len().to_string())
            }
            LowercasePattern { parameter, pattern, indirect: false } if pattern.iter().all(String::is_empty) => {
                self.known(parameter, line)?.map(|text| text.to_lowercase())
            }
            UppercasePattern { parameter, pattern, indirect: false } if pattern.iter().all(String::is_empty) => {
                self.known(parameter, line)?.map(|text| text.to_uppercase())
            }
            RemoveSmallestPrefixPattern { parameter, pattern: Some(pattern), indirect: false }
            | RemoveLargestPrefixPattern { parameter, pattern: Some(pattern), indirect: false }
            | RemoveSmallestSuffixPattern { parameter, pattern: Some(pattern), indirect: false }
            | RemoveLargestSuffixPattern { parameter, pattern: Some(pattern), indirect: false } => {
                let pattern = self.string(&Written::on(line, pattern))?.known();
                self.known(parameter, line)?.zip(pattern).and_then(|(text, pattern)| trim(&text, &pattern, expression))
            }
            ReplaceSubstring { parameter, indirect: false, pattern, replacement, match_kind }
                if !pattern.contains(['*', '?', '[', '$', '\\']) =>
            {
                let new = self.string(&Written::on(line, replacement.as_deref().unwrap_or_default()))?.known();
                self.known(parameter, line)?.zip(new).and_then(|(text, new)| match match_kind {
                    SubstringMatchKind::Anywhere => Some(text.replace(pattern, &new)),
                    SubstringMatchKind::FirstOccurrence => Some(text.replacen(pattern, &new, 1)),
                    _ => None,
                })
            }
            _ => None,
        };
        Ok(vec![known.map_or_else(|| computed(line, spelling), |text| Text::new(line, &text))])
    }

    fn known(&mut self, parameter: &Parameter, line: usize) -> Result<Option<String>, Halt> {
        // Matching a pattern at every place takes the square of the length.
        const LONGEST: usize = 256;
        let value = Text::join(&self.value(parameter, line, "$?")?);
        Ok(value.settled(self.branch).known().filter(|text| text.len() <= LONGEST))
    }

    fn value(&mut self, parameter: &Parameter, line: usize, spelling: &str) -> Result<Vec<Text>, Halt> {
        Ok(match (self.look_up(parameter, line)?, parameter) {
            (Some(texts), _) => texts,
            // A variable that the script fills with flags in other branches is not the environment's.
            (None, Parameter::Named(name) | Parameter::NamedWithAllIndices { name, .. })
                if self.shell.flag_lists.contains(name) =>
            {
                Vec::new()
            }
            (None, Parameter::Special(SpecialParameter::LastExitStatus)) => vec![computed(line, spelling)],
            (None, _) => vec![Text::unknown(line, spelling, &self.subject(parameter), None)],
        })
    }

    fn subject(&self, parameter: &Parameter) -> String {
        match parameter {
            Parameter::Named(name) => format!("${name}"),
            Parameter::Positional(number) => format!("${}", self.shell.shifts + *number as usize),
            Parameter::Special(special) => format!("${special}-{}", self.shell.shifts),
            other => other.to_string(),
        }
    }

    fn with_default(
        &mut self,
        parameter: &Parameter,
        test: &ParameterTestType,
        default: Option<&str>,
        line: usize,
        spelling: &str,
    ) -> Result<Vec<Text>, Halt> {
        let subject = match self.look_up(parameter, line)? {
            None => Some(self.subject(parameter)),
            Some(value) => match Text::join(&value) {
                ref text if let Some(unknown) = text.as_unknown().filter(|it| it.default.is_none()) => {
                    Some(unknown.subject.clone())
                }
                text if value.is_empty() || text.0.is_empty() && matches!(test, ParameterTestType::UnsetOrNull) => None,
                _ => return Ok(value),
            },
        };
        let default = self.string(&Written::on(line, default.unwrap_or_default()))?;
        Ok(vec![match subject {
            None => default,
            Some(subject) if default.0.is_empty() => Text::unknown(line, spelling, &subject, Some(default)),
            Some(subject) => Text::unknown(line, spelling, &format!("{subject}:-{}", default.subject()), Some(default)),
        }])
    }

    /// `None` if it comes from outside the script.
    fn look_up(&mut self, parameter: &Parameter, line: usize) -> Result<Option<Vec<Text>>, Halt> {
        let item = |items: &Items, key: &str| items.get(key).cloned().into_iter().collect();
        Ok(match parameter {
            Parameter::Named(name) => self.variable(name)?.map(|items| item(&items, "0")),
            Parameter::NamedWithAllIndices { name, concatenate: false } => self.variable(name)?.map(|it| it.texts()),
            Parameter::NamedWithAllIndices { name, .. } => self.variable(name)?.map(|it| vec![Text::join(&it.texts())]),
            Parameter::NamedWithIndex { name, index } => match self.variable(name)? {
                Some(items) => self.key(&items, &Written::on(line, index))?.map(|key| item(&items, &key)),
                None => None,
            },
            Parameter::Special(SpecialParameter::AllPositionalParameters { .. }) => {
                self.variable(ALL_ARGUMENTS)?.map(|items| items.texts())
            }
            Parameter::Special(SpecialParameter::PositionalParameterCount) => {
                let arguments = self.variable(ALL_ARGUMENTS)?.map(|items| items.texts());
                arguments
                    .filter(|all| !all.iter().any(Text::is_list))
                    .map(|all| vec![Text::new(line, &all.len().to_string())])
            }
            Parameter::Positional(number @ 1..) => {
                let (arguments, number) = (self.variable(ALL_ARGUMENTS)?, *number as usize);
                let is_counted = |items: &Items| !items.0.iter().take(number).any(|(_, text)| text.is_list());
                arguments.filter(is_counted).map(|items| item(&items, &(number - 1).to_string()))
            }
            _ => None,
        })
    }

    /// The key that an index picks. One that is unknown, as in a Slurm array, may pick any.
    fn key(&mut self, items: &Items, index: &Written) -> Result<Option<String>, Halt> {
        let text = self.string(index)?;
        if let Some(key) = text.known().filter(|key| items.get(key).is_some()) {
            return Ok(Some(key));
        }
        if items.0.iter().any(|(_, item)| item.is_list() || item.spelled().starts_with("$(")) {
            return Ok(None);
        }
        if let Some(number) = self.arithmetic(index)? {
            return Ok(Some(if number < 0 { number + items.0.len() as i64 } else { number }.to_string()));
        }
        let Some(((last, _), others)) = items.0.split_last() else { return Ok(None) };
        for (key, _) in others {
            match self.branch.ask(Question::is(&text.subject(), key, true))? {
                Some(true) => return Ok(Some(key.clone())),
                Some(false) => {}
                None => return Ok(None),
            }
        }
        Ok(Some(last.clone()))
    }
}

fn trim(text: &str, pattern: &str, how: &ParameterExpr) -> Option<String> {
    use ParameterExpr::*;
    let mut cuts: Vec<_> = (0..=text.len()).filter_map(|at| text.split_at_checked(at)).collect();
    if matches!(how, RemoveLargestPrefixPattern { .. } | RemoveSmallestSuffixPattern { .. }) {
        cuts.reverse();
    }
    if matches!(how, RemoveLargestSuffixPattern { .. } | RemoveSmallestSuffixPattern { .. }) {
        cuts.iter_mut().for_each(|(before, after)| std::mem::swap(before, after));
    }
    let pattern = glob(pattern)?;
    Some(cuts.into_iter().find(|(removed, _)| pattern.is_match(removed)).map_or(text, |(_, kept)| kept).to_owned())
}
