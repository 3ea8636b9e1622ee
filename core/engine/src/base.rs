//! Finds an adapter's base model. Nothing is downloaded for a name in its config.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ckpt_audit_formats::{Checkpoint, json};
use ckpt_audit_models::component_of;
use ckpt_audit_sdk::Role;
use ckpt_audit_store as store;

use crate::discover::discover;
use crate::load::{Opened, open};
use crate::{Request, hub};

/// Where `adapter_config.json` says that the base is: a path, or a model in the Hugging Face cache.
pub(crate) fn named_by(adapter: &Opened) -> Option<PathBuf> {
    let config = &adapter.files.iter().find(|file| file.name() == "adapter_config.json")?.metadata;
    let name = config.get("base_model_name_or_path").as_str().filter(|name| !name.is_empty())?;
    let revision = config.get("revision").as_str().unwrap_or("main");
    let places = [Some(PathBuf::from(name)), Some(adapter.folder.join(name)), hub::model(name, revision)];
    let is_itself = |place: &Path| store::canonical(place) == store::canonical(&adapter.folder);
    places.into_iter().flatten().find(|place| store::is_found(name, &place.join("config.json")) && !is_itself(place))
}

/// The base's `config.json`, for commands that read no base: its architecture names an adapter's optimizer state.
pub(crate) fn config_for(adapter: &Opened, request: &Request) -> Option<Checkpoint> {
    let config = request.base.clone().or_else(|| named_by(adapter))?.join("config.json");
    store::is_file(&config).then(|| json::open(&config))
}

/// The model at `path` or, if that is a diffusers pipeline, those of its models that the adapter names.
pub(crate) fn open_base(path: &Path, adapter: &Opened) -> Result<Opened, String> {
    if !store::is_file(&path.join("model_index.json")) {
        return open_model(path);
    }
    let keys = adapter.files.iter().flat_map(|file| &file.tensors).filter_map(|tensor| tensor.name.rsplit('/').next());
    let mut names: BTreeSet<_> = keys.filter_map(component_of).collect();
    // kohya calls any denoiser a UNet, and a file for one model alone does not say which.
    if names.is_empty() || names.contains("unet") {
        names.extend(["unet", "transformer"]);
    }
    let mut pipeline = Opened { label: path.to_owned(), folder: path.to_owned(), ..Opened::default() };
    for folder in names.iter().map(|name| path.join(name)).filter(|folder| store::is_folder(folder)) {
        pipeline.files.extend(open_model(&folder)?.files);
    }
    if pipeline.files.is_empty() {
        return Err(format!("{}: the pipeline has no model that this adapter is for; check --base", path.display()));
    }
    Ok(pipeline)
}

/// The model at `path`, without any training state saved beside it.
fn open_model(path: &Path) -> Result<Opened, String> {
    let mut input = discover(&[path.to_owned()]).remove(0);
    // The Hugging Face cache, like a training run, keeps a model in a subfolder; the first one is the outermost.
    input.units.truncate(1);
    let first = open(&mut input).into_iter().next();
    let mut base = first.ok_or_else(|| format!("the base model {}", input.errors.join("; ")))?;
    let has_state = |file: &Checkpoint| file.tensors.iter().any(|tensor| tensor.position.is_some());
    let has_weights = |file: &Checkpoint| file.tensors.iter().any(|tensor| tensor.role == Some(Role::Weight));
    let has_plain_model = base.files.iter().any(|file| has_weights(file) && !has_state(file));
    base.files.retain(|file| {
        file.name() != "trainer_state.json" && (!has_state(file) || has_weights(file) && !has_plain_model)
    });
    Ok(base)
}
