//! The settings that were observed in a captured step.

use ckpt_audit_formats::{Checkpoint, captured};
use ckpt_audit_sdk::{Source, Value};

use crate::layer::setting;
use crate::saved::Saved;
use crate::vocabulary::{Kind, kind_of};

/// Lays what was observed over what the step's other files suggest.
pub(crate) fn cover(saved: &mut Saved, files: &[&Checkpoint]) {
    let Some(manifest) = captured::manifest(files.iter().copied()) else { return };
    // Reports name the step once, and not a file for each setting.
    let own = saved.layer.settings.values_mut().filter(|known| known.place == captured::OPTIMIZER);
    own.for_each(|known| (known.place, known.spelling) = (PLACE.to_owned(), String::new()));
    for (key, observed) in manifest.metadata.get("recipe").entries() {
        let value = match (kind_of(key), observed) {
            (None, _) => continue,
            (_, Value::Null) => Some(Value::Null),
            // A name such as `sparseadam` holds that of an optimizer which it is not.
            (Some(Kind::Optimizer), Value::Text(_)) => Some(observed.clone()),
            (Some(kind), _) => kind.normalise(observed),
        };
        value.into_iter().for_each(|value| saved.layer.set(setting(key, value, Source::Checkpoint, PLACE, "")));
    }
}

const PLACE: &str = "as captured";
