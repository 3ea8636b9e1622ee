//! The plan as C structs.

use crate::abi::encode::{Arena, optional, text};
use crate::abi::raw::*;
use crate::{Adapter, Lora, Model, Parameter, Plan, Stray, Trainable};

impl<'a> Arena<'a> {
    pub(super) fn plan(&mut self, plan: &'a Plan) -> *const AuditPlan {
        let models = plan.models.iter().map(|model| self.model(model)).collect();
        let adapter = self.adapter(&plan.adapter);
        let raw = AuditPlan {
            size: size_of::<AuditPlan>(),
            models: self.pointers(models),
            model_count: plan.models.len(),
            adapter: self.array(vec![adapter]),
            trainables: self.list(&plan.trainables, trainable),
            trainable_count: plan.trainables.len(),
            trains_adapter: plan.trains_adapter.into(),
            master_dtype: plan.master_dtype.unwrap_or_default() as u32,
        };
        self.array(vec![raw])
    }

    fn list<T, Raw: 'static>(&mut self, items: &'a [T], encode: fn(&T) -> Raw) -> *const *const Raw {
        self.pointers(items.iter().map(encode).collect())
    }

    fn model(&mut self, model: &'a Model) -> AuditModel {
        AuditModel {
            size: size_of::<AuditModel>(),
            origin: model.origin as u32,
            config: model.config,
            class_name: text(&model.class),
            parameters: self.list(&model.parameters, parameter),
            parameter_count: model.parameters.len(),
            strays: self.list(&model.strays, stray),
            stray_count: model.strays.len(),
        }
    }

    fn adapter(&mut self, adapter: &'a Adapter) -> AuditAdapter {
        AuditAdapter {
            size: size_of::<AuditAdapter>(),
            config: optional(adapter.config),
            modules: self.list(&adapter.modules, lora),
            module_count: adapter.modules.len(),
            unsaved: self.list(&adapter.unsaved, lora),
            unsaved_count: adapter.unsaved.len(),
            planned: self.array(adapter.planned.iter().map(lora).collect()),
            strays: self.list(&adapter.strays, stray),
            stray_count: adapter.strays.len(),
            missing: self.list(&adapter.missing, parameter),
            missing_count: adapter.missing.len(),
        }
    }
}

fn parameter(parameter: &Parameter) -> AuditParameter {
    AuditParameter {
        size: size_of::<AuditParameter>(),
        name: text(&parameter.name),
        shape: parameter.shape.as_ptr(),
        rank: parameter.shape.len(),
        tensors: parameter.tensors.as_ptr(),
        tensor_count: parameter.tensors.len(),
        tied_to: optional(parameter.tied_to),
        loading: parameter.loading as u32,
        detail: text(&parameter.detail),
    }
}

fn stray(stray: &Stray) -> AuditStray {
    AuditStray {
        size: size_of::<AuditStray>(),
        tensor: stray.tensor,
        fit: stray.fit as u32,
        detail: text(&stray.detail),
    }
}

fn lora(lora: &Lora) -> AuditLora {
    AuditLora {
        size: size_of::<AuditLora>(),
        name: text(&lora.name),
        a: optional(lora.a),
        b: optional(lora.b),
        weight: optional(lora.weight),
        is_embedding: lora.is_embedding.into(),
        rank: optional(lora.rank),
        rank_place: text(&lora.rank_place),
        has_alpha: lora.alpha.is_some().into(),
        alpha: lora.alpha.unwrap_or_default(),
        alpha_place: text(&lora.alpha_place),
        divisor: lora.divisor.unwrap_or_default(),
        fit: lora.fit as u32,
        detail: text(&lora.detail),
    }
}

fn trainable(trainable: &Trainable) -> AuditTrainable {
    AuditTrainable {
        size: size_of::<AuditTrainable>(),
        weight: optional(trainable.weight),
        moments: trainable.moments.as_ptr(),
        moment_count: trainable.moments.len(),
        dtype: trainable.dtype as u32,
        set_by: text(&trainable.set_by),
    }
}
