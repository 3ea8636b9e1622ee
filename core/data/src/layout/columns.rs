//! Columns that the recipe calls by other names than the usual ones.

use ckpt_audit_sdk::Recipe;

use crate::record::Record;

/// Those that a row must have once the recipe names them.
const RENAMED: [&str; 5] = ["prompt", "completion", "chosen", "rejected", "label"];

pub struct Columns {
    /// The usual name, and the file's.
    renames: Vec<(&'static str, String)>,
    /// The column that is read when a row fits no other layout.
    pub text: String,
    /// Whether a row with no `prompt` may have it as `input`, which is OpenRLHF's default.
    reads_input: bool,
}

impl Columns {
    pub fn new(recipe: &Recipe) -> Self {
        let named = |usual: &str| recipe.value(&format!("{usual}_column")).as_str().filter(|name| *name != usual);
        let mut renames: Vec<_> = RENAMED.into_iter().filter_map(|it| Some((it, named(it)?.to_owned()))).collect();
        let mut text = named("text").unwrap_or("text").to_owned();
        let is_openrlhf = recipe.is("framework", "openrlhf");
        // With no column for an answer, OpenRLHF's input is the whole text or conversation.
        if let [("prompt", whole)] = &renames[..]
            && ["completion_column", "chosen_column"].iter().all(|key| recipe.get(key).is_none())
            && is_openrlhf
        {
            text = whole.clone();
            renames.clear();
        }
        Self { renames, text, reads_input: is_openrlhf && recipe.get("prompt_column").is_none() }
    }

    /// Gives the columns their usual names. False, with nothing changed, when the row lacks one.
    pub fn rename(&self, record: &mut Record) -> bool {
        let has = |wanted: &str| record.fields.iter().any(|(name, _)| name == wanted);
        if !self.renames.iter().all(|(_, name)| has(name)) {
            return false;
        }
        // Look-ups take the last column of a name, so a copy hides any that had the usual name already.
        let input = (self.reads_input && has("input") && !has("prompt")).then_some(("prompt", "input"));
        let renames = self.renames.iter().map(|(usual, name)| (*usual, name.as_str())).chain(input);
        let copies: Vec<_> = renames.map(|(usual, name)| (usual.to_owned(), record.field(name).clone())).collect();
        record.fields.extend(copies);
        true
    }
}
