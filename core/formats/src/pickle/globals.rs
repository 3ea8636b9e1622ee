//! What a pickle would import and call if Python loaded it.

use std::collections::BTreeMap;

use ckpt_audit_sdk::{Observation, Observed};

use super::{Id, Object, Pickle};
use crate::credentials::redact;

const LONGEST_SHOWN: usize = 120;

/// Adds one observation for each global that the pickle names.
pub(crate) fn observe_globals(pickle: &Pickle, observations: &mut Vec<Observation>) {
    let mut globals: BTreeMap<&str, (u64, Option<Id>)> = BTreeMap::new();
    let mut attributes = BTreeMap::new();
    for object in pickle.objects.iter() {
        match object {
            Object::Global(name) => _ = globals.entry(name).or_default(),
            Object::Instance(instance) => {
                let Some(name) = pickle.global(instance.callee) else { continue };
                let (calls, first_args) = globals.entry(name).or_default();
                *calls += 1;
                first_args.get_or_insert(instance.args);
                // `getattr(x, "name")` reaches things that no import names, so it counts as one more global.
                if let ("builtins.getattr", [owner, attribute, ..]) = (name, pickle.list(instance.args)) {
                    let owner = pickle.global(*owner).unwrap_or("<object>");
                    let attribute = pickle.text(*attribute).unwrap_or("<computed>");
                    attributes.insert(format!("{}.{}", shorten(owner), shorten(attribute)), (0, None));
                }
            }
            _ => {}
        }
    }
    for (name, (calls, args)) in globals.into_iter().map(|(name, use_)| (name.to_owned(), use_)).chain(attributes) {
        let mut seen = Observation::default();
        if let Some(args) = args {
            let show = |&arg: &Id| pickle.text(arg).map_or("...".to_owned(), |text| format!("{:?}", preview(text)));
            seen.detail =
                format!("{name}({})", pickle.list(args).iter().take(3).map(show).collect::<Vec<_>>().join(", "));
        }
        (seen.kind, seen.subject, seen.amount) = (Observed::PickleGlobal, name, calls);
        observations.push(seen);
    }
}

/// Credentials go first, since one that is cut short may not be known for one.
fn preview(text: &str) -> String {
    shorten(&redact(&text[..text.floor_char_boundary(8 * LONGEST_SHOWN)])).to_owned()
}

fn shorten(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_SHOWN)]
}
