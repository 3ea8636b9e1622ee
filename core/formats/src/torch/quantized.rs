//! Tensors that are made of other tensors: quantized ones with their scales, and subclasses that wrap their values.

use ckpt_audit_sdk::{Dtype, Role, Value};

use super::tree::Builder;
use crate::pickle::{Id, Object};
use crate::{Blob, Fault, View};

impl Builder<'_> {
    /// Lists the scales of one of PyTorch's own quantized tensors, from `(scheme, scale, zero point, ...)`.
    pub(super) fn quantizer(&mut self, quantizer: Id) -> Result<(), Fault> {
        let pickle = self.pickle;
        let [_scheme, scale, zero_point, ..] = *pickle.list(quantizer) else { return Ok(()) };
        self.with_role(Role::QuantizationScale, |this| {
            // A scale for the whole tensor is a Python float.
            if let Object::Float(scale) = pickle.get(scale) {
                let view = View::row_major(this.checkpoint.blobs.len(), &[]);
                this.checkpoint.blobs.push(Blob::memory(scale.to_le_bytes().into()));
                this.under("scale", |this| this.add(Dtype::F64, Vec::new(), Some(view)))?;
            } else {
                this.child("scale", scale)?;
            }
            this.child("zero_point", zero_point).map(drop)
        })
    }

    /// A tensor with Python attributes, which `rebuild` makes. bitsandbytes keeps its scales there.
    pub(super) fn with_attributes(
        &mut self,
        state: Id,
        rebuild: impl FnOnce(&mut Self) -> Result<Option<Value>, Fault>,
    ) -> Result<Option<Value>, Fault> {
        let pickle = self.pickle;
        let attributes = self.named(state)?;
        let is_scale = |&&(name, id): &&(&str, Id)| {
            matches!(name, "quant_state" | "SCB") && !matches!(pickle.get(id), Object::None)
        };
        let Some(&(name, scales)) = attributes.iter().find(is_scale) else { return rebuild(self) };
        let codes = self.with_role(Role::PackedBits, rebuild)?;
        self.with_role(Role::QuantizationScale, |this| this.child(name, scales))?;
        Ok(codes)
    }

    /// A subclass with no storage of its own, such as a DTensor or one of torchao's.
    pub(super) fn wrapper(&mut self, args: Id, state: Id) -> Result<Value, Fault> {
        let attributes = self.named(state)?;
        if let Some(&(_, local)) = attributes.iter().find(|(name, _)| *name == "_local_tensor") {
            let local = self.value(local)?;
            let spec = attributes.iter().find(|(name, _)| *name == "_spec").map(|(_, spec)| *spec);
            if let (Value::Tensor(index), Some(spec), [_, _, shape, ..]) = (&local, spec, self.pickle.list(args)) {
                self.checkpoint.tensors[*index].shard = super::dtensor::shard(self.pickle, spec, *shape).map(Box::new);
            }
            return Ok(local);
        }
        // Its parts are no weights, even where it is a parameter: their names say what they are.
        let outer = self.role.take();
        let parts = attributes.into_iter().map(|(name, id)| Ok((name.to_owned(), self.child(name, id)?)));
        let parts = parts.collect::<Result<_, Fault>>();
        self.role = outer;
        parts.map(Value::Map)
    }
}
