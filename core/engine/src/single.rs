//! For commands that work on one checkpoint.

use std::path::Path;

use ckpt_audit_sdk::text::list;

use crate::Skipped;
use crate::captured::is_at_fault;
use crate::discover::discover;
use crate::load::{Opened, open_readable};

/// The one checkpoint at `path`, and what was left unread there. A run's folder that holds a model of its own means
/// that model, and one of several ranks' captured steps means the rank at fault.
pub(crate) fn the_checkpoint(path: &Path) -> Result<(Opened, Vec<Skipped>), String> {
    let mut input = discover(&[path.to_owned()]).remove(0);
    let mut all = open_readable(&mut input);
    if !input.errors.is_empty() {
        return Err(input.errors.join("; "));
    }
    if all.first().is_some_and(is_at_fault) && all.iter().all(|it| it.folder.parent() == all[0].folder.parent()) {
        all.truncate(1);
    }
    let labels = |all: &[Opened]| list(all.iter().map(|opened| opened.label.display()), 4);
    let ambiguous = format!("{}: it holds several checkpoints; name one of {}", path.display(), labels(&all));
    let is_alone = all.len() == 1;
    let (mut own, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| is_alone || it.folder == path);
    if !others.is_empty() {
        input.passed_over.push(format!("{}: this command takes one checkpoint from a folder", labels(&others)));
    }
    let only = own.pop().filter(|_| own.is_empty()).ok_or(ambiguous)?;
    Ok((only, input.passed_over.into_iter().map(Skipped::unread).collect()))
}
