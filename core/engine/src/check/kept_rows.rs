//! Keeps the data's rows, so that saves and recipes which read them alike tokenize them once.
//!
//! The plugins still see every row for every save, since they judge it against that save's own tensors.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::ControlFlow;
use std::path::Path;
use std::rc::Rc;

use ckpt_audit_formats::OpenFile;
use ckpt_audit_sdk::Row;
use ckpt_audit_store as store;

use crate::subject::Subject;
use crate::{Progress, row_codec};

/// Rows that take more, all readings together, are read afresh each time.
const MAX_BYTES: usize = 256 << 20;
/// Settings that the rows cannot depend on.
const OF_THE_UPDATE: &[&str] = &[
    "dtype",
    "trainable_dtype",
    "master_dtype",
    "master_weights",
    "autocast",
    "loss_scale",
    "quantize",
    "attention",
    "optimizer",
    "fused",
    "lr",
    "eps",
    "betas",
    "weight_decay",
    "momentum",
    "max_grad_norm",
    "beta",
    "batch_size",
    "grad_accum",
    "lora_r",
    "lora_alpha",
    "lora_targets",
    "lora_rslora",
    "modules_to_save",
];
/// Parts of the names of the files that say how text becomes tokens.
const TOKENIZER_FILES: &[&str] = &["token", "vocab", "merges", "template", "bpe", ".model", "config.json"];
const LARGEST_TOKENIZER_FILE: u64 = 256 << 20;

/// Each reading's rows under the fingerprint of what they depend on. `None` for those that were too large.
#[derive(Default)]
pub(super) struct KeptRows(RefCell<Vec<(u64, Option<Encoded>)>>);

type Encoded = Rc<Vec<u8>>;

impl KeptRows {
    /// Streams the subject's rows. They are kept only if `more` readings may follow.
    pub fn visit(
        &self,
        subject: &Subject,
        more: bool,
        progress: &dyn Progress,
        visit: &mut dyn FnMut(&Row) -> ControlFlow<()>,
    ) -> Result<(), String> {
        let is_alone = !more && self.0.borrow().is_empty();
        let Some(key) = (!is_alone).then(|| fingerprint(subject)).flatten() else {
            return subject.rows(progress, visit);
        };
        let known = self.0.borrow().iter().find(|(known, _)| *known == key).map(|(_, rows)| rows.clone());
        match known {
            Some(Some(rows)) => {
                return row_codec::read(&rows, visit).map(drop).ok_or("the kept rows could not be read".to_owned());
            }
            None if more => {}
            _ => return subject.rows(progress, visit),
        }
        let room = MAX_BYTES - self.0.borrow().iter().flat_map(|(_, rows)| rows).map(|rows| rows.len()).sum::<usize>();
        let (mut kept, mut is_whole) = (Some(Vec::new()), true);
        subject.rows(progress, &mut |row| {
            kept.iter_mut().for_each(|kept| row_codec::write(row, kept));
            kept.take_if(|kept| kept.len() > room);
            let next = visit(row);
            is_whole &= next.is_continue();
            next
        })?;
        if is_whole {
            self.0.borrow_mut().push((key, kept.map(Rc::new)));
        }
        Ok(())
    }
}

/// Of the data's path, the recipe and the tokenizer's files. `None` if there is no data, or a file cannot be read.
fn fingerprint(subject: &Subject) -> Option<u64> {
    let mut hasher = DefaultHasher::new();
    format!("{:?}", subject.tables.data.as_ref()?).hash(&mut hasher);
    let recipe = &subject.tables.recipe;
    for setting in recipe.settings.iter().chain(&recipe.unresolved).filter(|it| !OF_THE_UPDATE.contains(&&*it.key)) {
        (&setting.key, setting.value.to_string(), setting.source.name()).hash(&mut hasher);
    }
    // A file hides those of its name in later folders, where some are read all the same.
    let mut seen = Vec::new();
    for folder in &subject.folders {
        let files = hash_of_files(folder, false)? ^ hash_of_files(&folder.join("additional_chat_templates"), true)?;
        if !seen.contains(&files) {
            seen.push(files);
        }
    }
    seen.hash(&mut hasher);
    Some(hasher.finish())
}

fn hash_of_files(folder: &Path, takes_all: bool) -> Option<u64> {
    let entries = match store::list(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        listed => listed.ok()?,
    };
    let mut sum = 0u64;
    for (path, kind) in entries {
        let name = crate::discover::name(&path);
        let is_read = TOKENIZER_FILES.iter().any(|part| name.contains(part)) && name != "adapter_config.json";
        if (takes_all || is_read) && kind == store::Kind::File {
            let file = OpenFile::open(&path).ok()?;
            let mut hasher = DefaultHasher::new();
            (name, file.size).hash(&mut hasher);
            if file.size <= LARGEST_TOKENIZER_FILE {
                file.bytes(0, file.size as _).ok()?.hash(&mut hasher);
            }
            sum = sum.wrapping_add(hasher.finish());
        }
    }
    Some(sum)
}
