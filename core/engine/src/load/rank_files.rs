//! Files with DTensors look like any checkpoint, and only their contents show that each is one rank's share.

use std::collections::HashSet;
use std::path::Path;

use ckpt_audit_formats::{Checkpoint, RankPattern, side};
use ckpt_audit_store as store;

use super::Opened;
use crate::timeline::has_weights;

/// Makes one checkpoint of each save's files. `input` is the path that they were found under.
pub(super) fn join(units: &mut Vec<Opened>, input: &Path) {
    let mut seen = HashSet::new();
    let patterns = units.iter().flat_map(|unit| &unit.files).filter_map(|file| Some(RankPattern::of(file)?.0));
    let patterns: Vec<_> = patterns.filter(|pattern| seen.insert(pattern.clone())).collect();
    let mut hosts = Vec::new();
    for pattern in patterns {
        let is_member = |file: &Checkpoint| {
            pattern.rank_of(&file.path).is_some()
                && (file.is_damaged() || RankPattern::of(file).is_some_and(|(own, _)| own == pattern))
        };
        let holders: Vec<_> = (0..units.len()).filter(|&at| units[at].files.iter().any(is_member)).collect();
        let ranked = |file: &Checkpoint| Some((pattern.rank_of(&file.path)?, file.clone()));
        let members = holders.iter().flat_map(|&at| &units[at].files).filter(|file| is_member(file)).filter_map(ranked);
        let is_all_there_is = store::is_folder(input) && pattern.path(&"*").starts_with(input);
        let Ok(joined) = pattern.join(members.collect(), is_all_there_is) else { continue };
        holders.iter().for_each(|&at| units[at].files.retain(|file| !is_member(file)));

        // An optimizer's files go with the model's that have the same numbers in their path.
        let numbers =
            joined.path.with_extension("").to_string_lossy().replace(|c: char| !c.is_ascii_digit() && c != '/', "");
        let kin = (joined.path.parent().map(Path::to_owned), numbers);
        let mate = hosts.iter().find(|(known, is_model, _)| *known == kin && *is_model != has_weights(&joined));
        let host = mate.map_or(holders[0], |(.., host)| *host);
        if mate.is_some() && has_weights(&joined) {
            units[host].label = units[holders[0]].label.clone();
        }
        hosts.push((kin, has_weights(&joined), host));
        units[host].files.insert(0, joined);
        for at in holders.into_iter().filter(|&at| at != host) {
            let mut others = std::mem::take(&mut units[at].files);
            others.retain(|file| {
                !(side::is_side_file(&file.name()) && units[host].files.iter().any(|it| it.name() == file.name()))
            });
            units[host].files.append(&mut others);
        }
    }
    if !hosts.is_empty() {
        units.retain(|unit| !unit.files.is_empty());
    }
}
