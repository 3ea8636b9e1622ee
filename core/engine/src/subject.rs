//! A checkpoint that is ready for the plugins.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::rc::Rc;

use ckpt_audit_data::Dataset;
use ckpt_audit_formats::Checkpoint;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::{Origin, Row};

use crate::load::{Opened, Scanned};
use crate::merged::MergedModel;
use crate::timeline::Contents;
use crate::{Audited, Json, Parameters, Progress, RecipeEntry};

/// One checkpoint, scanned, with its base and its recipe.
pub(crate) struct Subject {
    pub label: PathBuf,
    pub scanned: Scanned,
    pub base: Option<Rc<Base>>,
    pub merged: Option<Rc<MergedModel>>,
    /// Where its tokenizer is looked for, beginning with its own folder.
    pub folders: Vec<PathBuf>,
    pub data: Option<Dataset>,
    pub tables: Tables,
}

impl Subject {
    /// What its headers alone show.
    pub fn unscanned(Opened { label, folder, files, strays }: Opened) -> Self {
        let scanned = Scanned::unscanned([files, strays].concat());
        Self {
            label,
            tables: scanned.tables(None),
            scanned,
            base: None,
            merged: None,
            folders: vec![folder],
            data: None,
        }
    }

    /// Its files and then its base's, in the order of the file table, and then a merged model's.
    pub fn files(&self) -> impl Iterator<Item = &Checkpoint> {
        let others = self.base.iter().map(|base| &base.scanned).chain(self.merged.iter().map(|it| &it.scanned));
        self.scanned.files.iter().chain(others.flat_map(|scanned| &scanned.files))
    }

    /// Streams the training data, if there is any.
    pub fn rows(&self, progress: &dyn Progress, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String> {
        let Some(data) = &self.data else { return Ok(()) };
        progress.start(&format!("reading {}", data.info().path), data.size());
        data.rows(&|bytes| progress.advance(bytes), visit).map_err(|error| error.to_string())
    }

    /// What was read, and nothing yet of what was checked.
    pub fn summary(&self) -> Audited {
        let own_files = || self.tables.files.iter().filter(|file| file.origin == Origin::Subject);
        let recipe = self.tables.recipe.settings.iter().map(|setting| RecipeEntry {
            key: setting.key.clone(),
            value: Json(setting.value.clone()),
            source: setting.source.name(),
            place: setting.place.clone(),
        });
        let (total, trainable) = ckpt_audit_models::count_parameters(&self.tables);
        let history = &self.tables.history;
        Audited {
            path: self.label.display().to_string(),
            files: own_files().map(|file| file.path.clone()).collect(),
            tensors: self.scanned.files.iter().map(|file| file.tensors.len()).sum(),
            bytes: own_files().map(|file| file.size).sum(),
            base: self.base.as_ref().map(|base| base.path.display().to_string()),
            recipe: recipe.collect(),
            parameters: Parameters { total, trainable },
            log: Some(history.log.clone()).filter(|log| !log.is_empty()),
            logged_step: history.step,
            contents: Contents::of(&self.tables, &self.folders[0]),
            ..Audited::default()
        }
    }
}

pub(crate) struct Base {
    pub path: PathBuf,
    pub folder: PathBuf,
    pub scanned: Scanned,
}
