//! Reads the configs on the command line, and those that they name.

use std::path::{Path, PathBuf};

use ckpt_audit_formats::Checkpoint;
use ckpt_audit_sdk::{Recipe, Source};

use crate::layer::Layer;
use crate::{Assignment, Error, captured, frameworks, keys, saved, syntax};

/// How many files deep one config may point at another.
const REFERENCE_DEPTH: usize = 3;

/// What the user said on the command line.
#[derive(Clone, Debug, Default)]
pub struct Given {
    pub(crate) layer: Layer,
}

impl Given {
    /// Reads the configs. Later ones override earlier ones, and `assignments` override them all.
    pub fn read(configs: &[PathBuf], assignments: &[Assignment]) -> Result<Self, Error> {
        let mut layer = Layer::default();
        for path in configs {
            let config = read_config(path, REFERENCE_DEPTH)?;
            if config.is_empty() {
                return Err(Error::NothingUnderstood(path.clone()));
            }
            layer.cover_with(config);
        }
        assignments.iter().for_each(|assignment| layer.set(assignment.setting()));
        Ok(Self { layer })
    }

    /// The recipe for one checkpoint, whose files may hold settings of their own.
    pub fn recipe_for(&self, files: &[&Checkpoint]) -> Recipe {
        let mut saved = saved::read(files);
        captured::cover(&mut saved, files);
        let saved::Saved { mut layer, is_training, has_adapter } = saved;
        frameworks::assume_loading(&mut layer, &self.layer);
        frameworks::recognise_model(&mut layer, files);
        layer.cover_with(self.layer.clone());
        frameworks::resolve(layer, is_training || !self.layer.is_empty(), has_adapter)
    }
}

fn read_config(path: &Path, depth: usize) -> Result<Layer, Error> {
    let document = syntax::read(path)?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut found = keys::interpret(&document, &name, Source::Config);
    if let Some((line, cause)) = found.invalid {
        return Err(Error::Invalid { path: path.to_owned(), line, cause });
    }
    let mut layer = Layer::default();
    for (place, reference) in found.references.into_iter().filter(|_| depth > 0) {
        // Example configs name each other from the root of their repository.
        let above = path.ancestors().skip(2).map(|folder| folder.join(&reference));
        let beside = [path.with_file_name(&reference), PathBuf::from(&reference)].into_iter().chain(above);
        let mut candidates = beside.chain(Path::new(&reference).file_name().map(|name| path.with_file_name(name)));
        match candidates.find(|candidate| candidate.is_file()) {
            Some(referenced) => layer.cover_with(read_config(&referenced, depth - 1)?),
            None => {
                found.layer.unread.push(format!("{place} names {reference}, which is not here; pass it with --config"))
            }
        }
    }
    layer.cover_with(found.layer);
    Ok(layer)
}
