//! Holds a run's configs against what replay computes: refuses what it would get wrong, and keeps what it leaves out.

use ckpt_audit_recipe::Given;
use ckpt_audit_replay::{Assignments, Caveats, Run, WARMUP};
use ckpt_audit_sdk::text::list;
use ckpt_audit_sdk::{Recipe, Setting, Source};

use crate::subject::Subject;

/// The longest value that a message repeats.
const LONGEST_SHOWN: usize = 64;

/// Refuses a recipe in which one of the settings that `is_needed` is only known when its config runs.
pub fn check_resolved(recipe: &Recipe, is_needed: impl Fn(&str) -> bool) -> Result<(), String> {
    let needed: Vec<_> = recipe.unresolved.iter().filter(|setting| is_needed(&setting.key)).collect();
    if needed.is_empty() {
        return Ok(());
    }
    let names = list(needed.iter().map(|setting| format!("{} ({})", setting.key, setting.cite())), usize::MAX);
    let options: Vec<_> = needed.iter().map(|setting| format!("--set {}=VALUE", setting.key)).collect();
    Err(format!("replay needs what is only known when the run starts: {names}; add {}", options.join(" ")))
}

/// Why native replay refuses these keys of a config, if there are any.
pub fn refusal(unimplemented: &[Setting]) -> Option<String> {
    let advice = match unimplemented.iter().any(|entry| entry.place == "adapter_config.json") {
        true => "merge the adapter into its base and replay that",
        false => "to replay a run without that, turn it off in a copy of the settings and give that to --config",
    };
    (!unimplemented.is_empty()).then(|| format!("replay does not implement {}; {advice}", named(unimplemented)))
}

pub fn named<'a>(entries: impl IntoIterator<Item = &'a Setting>) -> String {
    list(entries.into_iter().map(|it| format!("{} ({})", spelled(it), it.place)), usize::MAX)
}

/// What the configs leave open about a run of the whole model, and the keys that native replay does not implement.
pub fn of_configs(given: &Given, subject: &Subject) -> Result<(Caveats, Vec<Setting>), String> {
    let recipe = &subject.tables.recipe;
    let inventory = given.inventory(&subject.scanned.files.iter().collect::<Vec<_>>(), recipe);
    let refused = refusal(&inventory.unimplemented);
    check_resolved(recipe, |_| true).map_err(|unresolved| refused.unwrap_or(unresolved))?;
    let names = |entries: &[Setting]| entries.iter().map(|entry| entry.spelling.clone()).collect::<Vec<_>>();
    let mut left_out = names(&inventory.left_out);
    left_out.extend(given.is_partly_read().then(|| "the settings that were not read".to_owned()));
    Ok((Caveats { assumed: Vec::new(), left_out, unknown_keys: names(&inventory.unknown) }, inventory.unimplemented))
}

pub const WARMED: &str =
    "it diverges when it starts at the peak rate; training warms up, so replay does too, though briefly";

/// The recipe with a warm-up, if the baseline diverges without the one that training has.
pub fn with_warmup(recipe: &Recipe, baseline: &Run, caveats: &Caveats) -> Option<Recipe> {
    let is_left_out = recipe.get("warmup").is_none() && caveats.left_out.iter().any(|key| key.contains("warmup"));
    (is_left_out && baseline.divergence.is_some())
        .then(|| Assignments::from_iter([("warmup", WARMUP.into())]).applied_to(recipe))
}

/// The dtypes that a run took and that nothing says training does, as `dtype=float32`.
pub fn assumed_dtypes(recipe: &Recipe, taken: &Assignments) -> Vec<String> {
    // PaddleNLP has no switch that casts UIE as it loads, so what is stored is what trains.
    let is_as_stored = recipe.is("framework", "paddlenlp");
    let is_guess = |key: &&str| match recipe.get(key) {
        Some(setting) => setting.source == Source::Default,
        None => *key == "dtype" && !is_as_stored,
    };
    ["dtype", "trainable_dtype"].into_iter().filter(is_guess).map(|key| format!("{key}={}", taken.get(key))).collect()
}

/// The key with its value, unless that could be a path or an address, which may hold a secret.
fn spelled(entry: &Setting) -> String {
    let value = entry.value.to_string();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._,+-$".contains(c);
    match (1..=LONGEST_SHOWN).contains(&value.len()) && value.chars().all(is_plain) {
        true => format!("{}={value}", entry.spelling),
        false => entry.spelling.clone(),
    }
}
