//! `audit MERGED ADAPTER --base BASE`: pairs an adapter with the model that it is said to have been merged into.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::text::is_lora;
use ckpt_audit_sdk::{Merged, Origin, Tensor};
use ckpt_audit_store as store;

use crate::discover::Input;
use crate::load::{Opened, Scanned};

/// The labels of the merged model and of its adapter, if the inputs are just those two.
pub(crate) fn pair(inputs: &[(Input, Vec<Opened>)], base: Option<&Path>) -> Option<[PathBuf; 2]> {
    let base = store::canonical(base?)?;
    let named = inputs.iter().flat_map(|(input, all)| {
        all.iter().filter(move |opened| all.len() == 1 || opened.folder == input.path || store::is_file(&input.path))
    });
    let is_adapter = |it: &&Opened| it.files.iter().flat_map(|file| &file.tensors).any(|tensor| is_lora(&tensor.name));
    let (adapters, models): (Vec<_>, Vec<_>) = named.partition(is_adapter);
    let ([adapter], [model]) = (&adapters[..], &models[..]) else { return None };
    let is_base = [&model.label, &model.folder].iter().any(|path| store::canonical(path).is_some_and(|it| it == base));
    (!is_base).then(|| [model.label.clone(), adapter.label.clone()])
}

/// A merged model that has been checked by itself.
pub(crate) struct MergedModel {
    pub label: PathBuf,
    pub scanned: Scanned,
}

impl MergedModel {
    /// Its tensors, as they follow those of the adapter's `tables`.
    pub fn after(&self, tables: &Tables) -> Merged {
        let of_base = tables.tensors.iter().filter(|it| it.origin == Origin::Base && it.position.is_none());
        let in_base: HashMap<_, _> = of_base.map(|tensor| (tensor.plain_key(), tensor.index)).collect();
        let follow = |mut tensor: Tensor| {
            tensor.parameter = in_base.get(tensor.plain_key()).copied().filter(|_| tensor.position.is_none());
            (tensor.index, tensor.file, tensor.parts) = (tables.tensors.len() + tensor.index, 0, Vec::new());
            tensor
        };
        let mut merged = Merged::default();
        merged.path = self.label.display().to_string();
        merged.tensors = self.scanned.tables(None).tensors.into_iter().map(follow).collect();
        merged
    }
}
