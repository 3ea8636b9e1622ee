//! Turns the calls that would rebuild a tensor into rows of the tensor table.

use ckpt_audit_sdk::{Dtype, Role, Value};

use super::storage::Storage;
use super::tree::Builder;
use super::{legacy, numpy, unpickle};
use crate::pickle::{Id, Input};
use crate::{Fault, StoredTensor, View, checkpoint};

/// A storage, once found.
#[derive(Clone, Copy)]
pub(super) struct Located {
    blob: Option<usize>,
    dtype: Dtype,
    numel: u64,
    offset: u64,
}

impl Builder<'_> {
    /// The tensor that an object stands for, if it stands for one.
    pub(super) fn tensor(&mut self, id: Id) -> Result<Option<Value>, Fault> {
        let pickle = self.pickle;
        if let Some(array) = numpy::array(pickle, id) {
            return self.numpy_array(array).map(Some);
        }
        if let Some(Located { blob, dtype, numel, offset }) = self.storage(id)? {
            let view = blob.map(|blob| View { blob, offset, strides: vec![1], big_endian: self.stores.big_endian });
            return self.add(dtype, vec![numel], view).map(Some);
        }
        match pickle.call(id) {
            // A subclass, or a tensor with attributes: the real call is among the arguments.
            Some((
                "torch._tensor._rebuild_from_type_v2" | "torch._tensor._rebuild_from_type",
                [function, _, args, state],
            )) => match pickle.global(*function).unwrap_or_default() {
                "torch._utils._rebuild_wrapper_subclass" => self.wrapper(*args, *state).map(Some),
                function => self.with_attributes(*state, |this| this.rebuild(function, pickle.list(*args))),
            },
            Some((function, args)) => self.rebuild(function, args),
            None => Ok(None),
        }
    }

    fn rebuild(&mut self, function: &str, args: &[Id]) -> Result<Option<Value>, Fault> {
        let Some(kind) = function.strip_prefix("torch._utils._rebuild_") else { return Ok(None) };
        let pickle = self.pickle;
        let named_dtype = |id: &Id| pickle.global(*id).and_then(Dtype::parse).unwrap_or_default();
        let value = match (kind, args) {
            ("tensor" | "tensor_v2", [storage, offset, shape, strides, ..]) => {
                self.view(*storage, [*offset, *shape, *strides], None)?
            }
            ("tensor_v3", [storage, offset, shape, strides, _, _, dtype, ..]) => {
                self.view(*storage, [*offset, *shape, *strides], Some(named_dtype(dtype)))?
            }
            ("qtensor", [storage, offset, shape, strides, scales, ..]) => {
                let codes =
                    self.with_role(Role::PackedBits, |this| this.view(*storage, [*offset, *shape, *strides], None))?;
                self.quantizer(*scales)?;
                codes
            }
            ("parameter_v2" | "parameter_with_state", [data, _, _, state]) => {
                return self.with_attributes(*state, |this| this.rebuild("torch._utils._rebuild_parameter", &[*data]));
            }
            ("parameter", [data, ..]) => self.with_role(self.role.unwrap_or(Role::Weight), |this| this.value(*data))?,
            ("device_tensor_from_numpy" | "device_tensor_from_cpu_tensor" | "xla_tensor", [data, ..]) => {
                self.value(*data)?
            }
            ("sparse_tensor", [_layout, parts]) => self.sparse(pickle.list(*parts))?,
            ("meta_tensor_no_storage", [dtype, shape, ..]) => {
                let shape = pickle.sizes(*shape).ok_or_else(|| self.invalid("has an invalid shape"))?;
                self.add(named_dtype(dtype), shape, None)?
            }
            ("tensor" | "tensor_v2" | "tensor_v3" | "qtensor", _) => {
                return Err(self.invalid("lacks some of its fields"));
            }
            _ => return Ok(None),
        };
        Ok(Some(value))
    }

    fn sparse(&mut self, parts: &[Id]) -> Result<Value, Fault> {
        let is_compressed = parts.get(2).is_some_and(|&third| self.pickle.sizes(third).is_none());
        let names: &[&str] =
            if is_compressed { &["compressed_indices", "indices", "values"] } else { &["indices", "values"] };
        let entries = names.iter().zip(parts).map(|(name, &part)| Ok(((*name).to_owned(), self.child(name, part)?)));
        entries.collect::<Result<_, Fault>>().map(Value::Map)
    }

    fn view(&mut self, storage: Id, [offset, shape, strides]: [Id; 3], dtype: Option<Dtype>) -> Result<Value, Fault> {
        let storage = self.storage(storage)?.ok_or_else(|| self.invalid("has no storage"))?;
        let layout = (self.pickle.size(offset), self.pickle.sizes(shape), self.pickle.sizes(strides));
        let (Some(offset), Some(mut shape), Some(mut strides)) = layout else {
            return Err(self.invalid("has an invalid offset, shape or stride"));
        };
        let dtype = dtype.unwrap_or(storage.dtype);
        // These count codes that share a byte, so they are listed as the bytes that they are stored in.
        if matches!(dtype, Dtype::QUInt4x2 | Dtype::QUInt2x4) {
            (shape, strides) = (vec![storage.numel.saturating_sub(offset)], vec![1]);
        }
        let offset = offset.saturating_add(storage.offset);
        let view = storage.blob.map(|blob| View { blob, offset, strides, big_endian: self.stores.big_endian });
        self.add(dtype, shape, view)
    }

    fn storage(&mut self, id: Id) -> Result<Option<Located>, Fault> {
        if let Some(("torch.storage._load_from_bytes", [bytes])) = self.pickle.call(id) {
            if !self.embedded.contains_key(&id) {
                let located = self.embedded_storage(*bytes)?;
                self.embedded.insert(id, located);
            }
            return Ok(self.embedded.get(&id).copied());
        }
        let Some(Storage { key, dtype, numel, offset }) = Storage::parse(self.pickle, id) else { return Ok(None) };
        let blob = self.stores.blobs.get(key).copied().unwrap_or_else(|| {
            self.problem(self.invalid(&format!("is stored in {key:?}, which the file lacks")));
            None
        });
        Ok(Some(Located { blob, dtype, numel, offset }))
    }

    /// `pickle.dump` stores each storage as a whole file of the legacy format.
    fn embedded_storage(&mut self, bytes: Id) -> Result<Located, Fault> {
        let invalid = self.invalid("has an invalid embedded storage");
        let Some(blob) = self.pickle.blob(bytes) else { return Err(invalid) };
        self.budget.charge(blob.held())?;
        let mut input = Input::new(self.stores.file, &blob, 0);
        let _magic = unpickle(&mut input, self.budget, self.checkpoint)?;
        let body = legacy::read_body(&mut input, self.budget, self.checkpoint)?;
        // The same bytes can be given to many calls, and those on disk cost no memory.
        self.budget.charge(input.position())?;
        let storage = Storage::parse(&body.pickle, body.pickle.root).filter(|_| body.end <= blob.len);
        let (Some(Storage { dtype, numel, offset, .. }), [placed]) = (storage, &body.storages[..]) else {
            return Err(invalid);
        };
        self.checkpoint.blobs.push(blob.slice(placed.start, placed.len));
        Ok(Located { blob: Some(self.checkpoint.blobs.len() - 1), dtype, numel, offset })
    }

    fn numpy_array(&mut self, array: numpy::Array) -> Result<Value, Fault> {
        let blob = self.pickle.blob(array.data).ok_or_else(|| self.invalid("is an array with no data"))?;
        self.budget.charge(blob.held())?;
        let view = View::dense(self.checkpoint.blobs.len(), &array.shape, array.fortran_order);
        self.checkpoint.blobs.push(blob);
        self.add(array.dtype, array.shape, Some(View { big_endian: array.big_endian, ..view }))
    }

    pub(super) fn add(&mut self, dtype: Dtype, shape: Vec<u64>, mut view: Option<View>) -> Result<Value, Fault> {
        self.budget.charge((size_of::<StoredTensor>() + self.path.len() + 16 * shape.len()) as u64 * 4)?;
        if checkpoint::numel(&shape).is_none() || view.as_ref().is_some_and(|view| view.strides.len() != shape.len()) {
            return Err(self.invalid(&format!("has the impossible shape {shape:?}")));
        }
        if dtype == Dtype::Unknown {
            self.problem(Fault::Refused(format!("{} has a dtype that audit does not know", self.name())));
            view = None;
        }
        if let Some(stored) = view.as_ref().filter(|_| !shape.contains(&0)) {
            let held = self.checkpoint.blobs[stored.blob].len;
            let needed =
                stored.span(&shape).and_then(|span| span.checked_add(stored.offset)?.checked_mul(dtype.size() as u64));
            if needed.is_none_or(|needed| needed > held) {
                self.problem(
                    self.invalid(&format!("is {dtype} {shape:?}, which reaches past the {held} bytes of its storage")),
                );
                view = None;
            }
        }
        let tensor = StoredTensor {
            name: self.name().to_owned(),
            dtype,
            shape,
            role: self.role,
            view,
            ..StoredTensor::default()
        };
        self.checkpoint.tensors.push(tensor);
        Ok(Value::Tensor(self.checkpoint.tensors.len() - 1))
    }

    fn name(&self) -> &str {
        if self.path.is_empty() { "tensor" } else { &self.path }
    }

    fn invalid(&self, what: &str) -> Fault {
        Fault::malformed(format!("{} {what}", self.name()))
    }
}
