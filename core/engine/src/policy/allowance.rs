//! Findings that a team knows of and accepts.

use ckpt_audit_sdk::Tensor;
use ckpt_audit_sdk::abi::Tables;
use wildmatch::WildMatch;

use super::Policy;
use crate::Finding;

/// An empty list of patterns matches everything.
#[derive(Debug)]
pub(super) struct Allowance {
    pub rules: Vec<String>,
    pub tensors: Vec<WildMatch>,
    pub files: Vec<WildMatch>,
    pub reason: String,
}

pub(crate) enum Excuse<'a> {
    None,
    /// A finding is one cause, so a new NaN must not hide behind a known one. These tensors are not excused.
    Partial(Vec<&'a Tensor>),
    Whole(String),
}

impl Allowance {
    fn covers_file(&self, path: &str) -> bool {
        let tails = path.match_indices('/').map(|(at, _)| &path[at + 1..]);
        matches_any(&self.files, tails.chain([path]))
    }

    fn covers(&self, tensor: &Tensor, tables: &Tables) -> bool {
        let parameter = tensor.parameter.map(|index| tables.tensors[index].key());
        matches_any(&self.tensors, [tensor.name.as_str(), tensor.key()].into_iter().chain(parameter))
            && self.covers_file(&tables.files[tensor.file].path)
    }
}

fn matches_any<'a>(patterns: &[WildMatch], mut spellings: impl Iterator<Item = &'a str>) -> bool {
    patterns.is_empty() || spellings.any(|spelling| patterns.iter().any(|pattern| pattern.matches(spelling)))
}

impl Policy {
    /// `tensors` are the finding's, as places in the tensor table.
    pub fn excuse<'a>(&self, finding: &Finding, tensors: &[usize], tables: &'a Tables) -> Excuse<'a> {
        let allowances: Vec<_> = self.allowances.iter().filter(|it| it.rules.contains(&finding.rule)).collect();
        if tensors.is_empty() {
            let allowance = allowances.iter().find(|it| it.tensors.is_empty() && it.covers_file(&finding.file));
            return allowance.map_or(Excuse::None, |it| Excuse::Whole(it.reason.clone()));
        }
        let (mut reasons, mut left) = (Vec::new(), Vec::new());
        for tensor in tensors.iter().map(|&index| &tables.tensors[index]) {
            match allowances.iter().find(|it| it.covers(tensor, tables)) {
                Some(it) if reasons.contains(&it.reason.as_str()) => {}
                Some(it) => reasons.push(&it.reason),
                None => left.push(tensor),
            }
        }
        match (reasons.is_empty(), left.is_empty()) {
            (true, _) => Excuse::None,
            (_, true) => Excuse::Whole(reasons.join("; ")),
            _ => Excuse::Partial(left),
        }
    }
}
