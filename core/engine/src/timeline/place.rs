//! Which saves follow one another, as far as one save's path shows it.

use std::path::{Path, PathBuf};

use ckpt_audit_store as store;

use super::names::Name;
use crate::discover::{is_byproduct, name};

/// Where a checkpoint stands among those that are named like it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Place {
    /// Its run's folder.
    pub folder: PathBuf,
    /// The words of its name, and its path within the save.
    series: (Vec<String>, Vec<String>, PathBuf),
    pub number: u64,
    /// Whether its name calls that number an epoch.
    pub counts_epochs: bool,
}

impl Place {
    /// By the innermost part of the path that has a count in it, which is the checkpoint or a folder close above.
    pub fn of(label: &Path) -> Option<Self> {
        let at = |save: &Path| {
            let own = Name::new(&name(save), save == label && store::is_file(save));
            let only = || Some(own.numbers()).filter(|all| all.len() == 1 && save == label)?.pop();
            let number = own.counted().or_else(|| only().filter(|number| own.may_count(number)))?;
            let within: PathBuf = label.strip_prefix(save).ok()?.to_owned();
            Some(Self {
                folder: save.parent()?.to_owned(),
                series: (own.series(Some(&number)), own.part(), within),
                number: own.text(&number).parse().ok()?,
                counts_epochs: own.series(Some(&number)).last().is_some_and(|word| word.starts_with("ep")),
            })
        };
        label.ancestors().take(3).take_while(|part| !is_byproduct(part)).find_map(at)
    }

    pub fn follows(&self, earlier: &Self) -> bool {
        self.is_of_series(earlier) && self.number > earlier.number
    }

    pub fn is_of_series(&self, other: &Self) -> bool {
        (&self.folder, &self.series) == (&other.folder, &other.series)
    }
}
