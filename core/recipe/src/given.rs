//! Reads the configs on the command line, and those that they name.

mod possible;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_sdk::{Recipe, Source};
use ckpt_audit_store as store;

use crate::layer::Layer;
use crate::syntax::Document;
use crate::{Assignment, Error, captured, frameworks, keys, saved, syntax};
use possible::Possible;

/// How many files deep one config may point at another.
const REFERENCE_DEPTH: usize = 3;

/// What the user said on the command line. A script's branches can make that one of several things.
#[derive(Clone, Debug, Default)]
pub struct Given {
    /// The likeliest possibility, with what any of them left unread or unused.
    pub(crate) layer: Layer,
    pub(crate) others: Vec<Layer>,
    pub(crate) configs: Vec<PathBuf>,
}

impl Given {
    /// Reads the configs. Later ones override earlier ones, and `assignments` override them all.
    pub fn read(configs: &[PathBuf], assignments: &[Assignment]) -> Result<Self, Error> {
        let (mut possible, mut files) = (Possible::default(), Files::default());
        for path in configs {
            let config = files.read(path, REFERENCE_DEPTH)?;
            if config.is_empty() {
                return Err(Error::NothingUnderstood(path.clone()));
            }
            possible = possible.covered_with(&config);
        }
        let (layer, others) = possible.with(assignments);
        Ok(Self { layer, others, configs: configs.to_vec() })
    }

    /// The likeliest recipe for one checkpoint, whose files may hold settings of their own.
    pub fn recipe_for(&self, files: &[&Checkpoint]) -> Recipe {
        self.recipe_of(&self.layer, files)
    }

    /// The other recipes that it may be trained with, each once.
    pub fn other_recipes_for(&self, files: &[&Checkpoint]) -> Vec<Recipe> {
        let mut recipes = Vec::from_iter((!self.others.is_empty()).then(|| self.recipe_for(files)));
        for recipe in self.others.iter().map(|layer| self.recipe_of(layer, files)) {
            if !recipes.contains(&recipe) {
                recipes.push(recipe);
            }
        }
        recipes.into_iter().skip(1).collect()
    }

    /// The recipes in which arguments such as `$ARGS` set whatever the script does not. The others take them as none.
    pub fn open_recipes_for(&self, files: &[&Checkpoint]) -> Vec<Recipe> {
        let opened = [&self.layer].into_iter().chain(&self.others).filter_map(frameworks::with_open_arguments);
        opened.map(|layer| self.recipe_of(&layer, files)).collect()
    }

    fn recipe_of(&self, given: &Layer, files: &[&Checkpoint]) -> Recipe {
        let mut saved = saved::read(files);
        captured::cover(&mut saved, files);
        let saved::Saved { mut layer, is_training, has_adapter } = saved;
        frameworks::assume_loading(&mut layer, given);
        frameworks::recognise_model(&mut layer, files);
        layer.cover_with(given.clone());
        frameworks::resolve(layer, is_training || !given.is_empty() || !self.others.is_empty(), has_adapter)
    }
}

/// The configs that have been read, at each depth. Every branch of a script may name the same one.
#[derive(Default)]
struct Files(HashMap<(PathBuf, usize), Possible>);

impl Files {
    fn read(&mut self, path: &Path, depth: usize) -> Result<Possible, Error> {
        if let Some(known) = self.0.get(&(path.to_owned(), depth)) {
            return Ok(known.clone());
        }
        let mut whole = Possible::default();
        for (part, reading) in syntax::read(path)? {
            let name = part.file_name().unwrap_or_default().to_string_lossy();
            let documents = reading.documents.iter().map(|document| self.interpret(document, &part, depth));
            whole = whole.covered_with(&Possible::any_of(documents.collect::<Result<_, _>>()?));
            whole.note_unread(reading.unread.iter().map(|(line, what)| format!("{name}:{line}: {what}")));
        }
        self.0.insert((path.to_owned(), depth), whole.clone());
        Ok(whole)
    }

    fn interpret(&mut self, document: &Document, path: &Path, depth: usize) -> Result<Possible, Error> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let mut found = keys::interpret(document, &name, Source::Config);
        if let Some((line, cause)) = found.invalid {
            return Err(Error::Invalid { path: path.to_owned(), line, cause });
        }
        let mut named = Possible::default();
        for (place, reference) in found.references.into_iter().filter(|_| depth > 0) {
            match find(&reference, path) {
                Some(referenced) => named = named.covered_with(&self.read(&referenced, depth - 1)?),
                None => found
                    .layer
                    .unread
                    .push(format!("{place} names {reference}, which is not here; pass it with --config")),
            }
        }
        Ok(named.covered_with(&Possible::only(found.layer)))
    }
}

/// The file that the config at `path` names.
fn find(reference: &str, path: &Path) -> Option<PathBuf> {
    // Example configs name each other from the root of their repository.
    let above = path.ancestors().skip(2).map(|folder| folder.join(reference));
    let beside = [path.with_file_name(reference), PathBuf::from(reference)].into_iter().chain(above);
    let mut candidates = beside.chain(Path::new(reference).file_name().map(|name| path.with_file_name(name)));
    candidates.find(|candidate| store::is_found(reference, candidate) && store::is_file(candidate))
}
