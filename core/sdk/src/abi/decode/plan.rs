//! The plan from its C structs, under the contract of the module above.

use super::{each, sized, slice, text};
use crate::abi::raw::*;
use crate::{Adapter, Dtype, Fit, Loading, Lora, Model, Origin, Parameter, Plan, Stray, Trainable};

/// A host of ABI 1.0 has none, which gives an empty one.
pub unsafe fn plan(raw: *const AuditPlan) -> Plan {
    if raw.is_null() {
        return Plan::default();
    }
    let raw = sized(raw);
    Plan {
        models: list(raw.models, raw.model_count, model),
        adapter: adapter(&sized(raw.adapter)),
        trainables: list(raw.trainables, raw.trainable_count, trainable),
        trains_adapter: raw.trains_adapter != 0,
        master_dtype: Some(Dtype::from_code(raw.master_dtype)).filter(|&dtype| dtype != Dtype::Unknown),
    }
}

unsafe fn list<Raw: Copy + Default + 'static, T>(
    items: *const *const Raw,
    count: usize,
    decode: unsafe fn(&Raw) -> T,
) -> Vec<T> {
    each(items, count).map(|raw| decode(&raw)).collect()
}

unsafe fn model(raw: &AuditModel) -> Model {
    Model {
        origin: Origin::from_code(raw.origin),
        config: raw.config,
        class: text(raw.class_name),
        parameters: list(raw.parameters, raw.parameter_count, parameter),
        strays: list(raw.strays, raw.stray_count, stray),
    }
}

unsafe fn adapter(raw: &AuditAdapter) -> Adapter {
    Adapter {
        config: raw.config.try_into().ok(),
        modules: list(raw.modules, raw.module_count, lora),
        unsaved: list(raw.unsaved, raw.unsaved_count, lora),
        planned: (!raw.planned.is_null()).then(|| lora(&sized(raw.planned))),
        strays: list(raw.strays, raw.stray_count, stray),
        missing: list(raw.missing, raw.missing_count, parameter),
    }
}

unsafe fn parameter(raw: &AuditParameter) -> Parameter {
    Parameter {
        name: text(raw.name),
        shape: slice(raw.shape, raw.rank).to_vec(),
        tensors: slice(raw.tensors, raw.tensor_count).to_vec(),
        tied_to: raw.tied_to.try_into().ok(),
        loading: Loading::from_code(raw.loading),
        detail: text(raw.detail),
    }
}

unsafe fn stray(raw: &AuditStray) -> Stray {
    Stray { tensor: raw.tensor, fit: Fit::from_code(raw.fit), detail: text(raw.detail) }
}

unsafe fn lora(raw: &AuditLora) -> Lora {
    Lora {
        name: text(raw.name),
        a: raw.a.try_into().ok(),
        b: raw.b.try_into().ok(),
        weight: raw.weight.try_into().ok(),
        is_embedding: raw.is_embedding != 0,
        rank: raw.rank.try_into().ok(),
        rank_place: text(raw.rank_place),
        alpha: (raw.has_alpha != 0).then_some(raw.alpha),
        alpha_place: text(raw.alpha_place),
        divisor: (raw.divisor != 0.0).then_some(raw.divisor),
        fit: Fit::from_code(raw.fit),
        detail: text(raw.detail),
    }
}

unsafe fn trainable(raw: &AuditTrainable) -> Trainable {
    Trainable {
        weight: raw.weight.try_into().ok(),
        moments: slice(raw.moments, raw.moment_count).to_vec(),
        dtype: Dtype::from_code(raw.dtype),
        set_by: text(raw.set_by),
    }
}
