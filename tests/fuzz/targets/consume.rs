//! Does with opened files what the engine does, and checks what the readers promise.

use ckpt_audit_formats::{Checkpoint, ElementReader, Fault};
use ckpt_audit_recipe::Given;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::{File, Tensor, Value};

pub fn consume(files: &[Checkpoint]) {
    let mut tables = Tables::default();
    for (index, file) in files.iter().enumerate() {
        file.metadata.walk(&mut |_, node| assert!(!matches!(node, Value::Tensor(at) if *at >= file.tensors.len())));
        file.rank_files.iter().chain([file]).for_each(views_lie_in_their_blobs);
        let mut described = File::default();
        (described.index, described.path, described.metadata) = (index, file.name(), file.metadata.clone());
        tables.files.push(described);
        for stored in &file.tensors {
            let mut tensor = Tensor::default();
            (tensor.index, tensor.file, tensor.role) = (tables.tensors.len(), index, stored.role.unwrap());
            (tensor.name, tensor.shape, tensor.position) = (stored.name.clone(), stored.shape.clone(), stored.position);
            tables.tensors.push(tensor);
        }
        for stored in file.tensors.iter().step_by(file.tensors.len() / 6 + 1) {
            let Ok(mut reader) = ElementReader::new(file, stored) else { continue };
            let count = stored.numel().min(200);
            for first in [0, (stored.numel() - count) / 2, stored.numel() - count] {
                let outcome = reader.read(first, &mut vec![0; count as usize * stored.dtype.size()]);
                assert!(matches!(outcome, Ok(()) | Err(Fault::Malformed(_))), "{outcome:?}");
            }
        }
    }
    ckpt_audit_models::describe(&mut tables);
    ckpt_audit_models::link(files, &mut tables);
    tables.recipe = Given::default().recipe_for(&files.iter().collect::<Vec<_>>());
    ckpt_audit_models::plan(&mut tables);
}

fn views_lie_in_their_blobs(file: &Checkpoint) {
    for tensor in file.tensors.iter().filter(|tensor| tensor.numel() > 0) {
        if let Some(view) = &tensor.view {
            let end = (view.offset + view.span(&tensor.shape).unwrap()) * tensor.dtype.size() as u64;
            assert!(end <= file.blobs[view.blob].len, "{tensor:?}");
        }
    }
}
