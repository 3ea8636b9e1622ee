//! References from a pickle to the storages that lie outside it.

use std::collections::HashMap;

use ckpt_audit_sdk::Dtype;

use crate::pickle::{Id, Object, Pickle};

/// The blob of each storage key. `None` marks a storage whose loss has been observed already.
pub(super) type Blobs = HashMap<String, Option<usize>>;

pub(super) struct Storage<'a> {
    pub key: &'a str,
    pub dtype: Dtype,
    pub numel: u64,
    /// Where it starts in the stored one, in elements: PyTorch before 0.4 saved views of storages.
    pub offset: u64,
}

impl<'a> Storage<'a> {
    pub fn parse(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let Object::Persistent(reference) = pickle.get(id) else { return None };
        let [tag, class, key, _location, numel, rest @ ..] = pickle.list(*reference) else { return None };
        if pickle.text(*tag)? != "storage" {
            return None;
        }
        let offset = match rest.first().map(|&view| pickle.list(view)) {
            Some([_key, offset, _numel]) => pickle.size(*offset)?,
            _ => 0,
        };
        Some(Self {
            key: pickle.text(*key).filter(|key| key.len() <= crate::limits::NAME)?,
            dtype: dtype_of(pickle.global(*class)?),
            numel: pickle.size(*numel)?,
            offset,
        })
    }

    /// Every storage that the pickle refers to, by key.
    pub fn all(pickle: &'a Pickle) -> HashMap<&'a str, Self> {
        let storages = (0..pickle.objects.len()).filter_map(|id| Self::parse(pickle, id as Id));
        storages.map(|storage| (storage.key, storage)).collect()
    }

    pub fn byte_len(&self) -> u64 {
        self.numel.saturating_mul(self.dtype.size() as u64)
    }
}

fn dtype_of(class: &str) -> Dtype {
    match class.rsplit('.').next().and_then(|name| name.strip_suffix("Storage")).unwrap_or_default() {
        "Byte" | "Untyped" => Dtype::U8,
        "Char" => Dtype::I8,
        "Short" => Dtype::I16,
        "Int" => Dtype::I32,
        "ComplexFloat" => Dtype::Complex64,
        "ComplexDouble" => Dtype::Complex128,
        name => Dtype::parse(name).unwrap_or_default(),
    }
}
