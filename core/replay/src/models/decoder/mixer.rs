//! What follows attention in a layer: an MLP, or a mixture of them.

use super::{Design, Up};
use crate::models::{Builder, Config};
use crate::ops::{Activation, Linear, Routing};
use crate::tape::{Forward, Var};
use crate::{Error, Result};

pub enum Mixer {
    Dense(Box<Mlp>),
    Sparse(Box<Mixture>),
}

pub struct Mlp {
    site: String,
    activation: Activation,
    first: Linear,
    second: Gated,
    down: Linear,
}

/// What the activation multiplies.
enum Gated {
    Nothing,
    /// The second half of the first layer's output.
    OtherHalf,
    Own(Box<Linear>),
}

pub struct Mixture {
    site: String,
    router: Linear,
    routing: Routing,
    experts: Vec<Mlp>,
    /// With its gate.
    shared: Option<(Mlp, Linear)>,
}

/// What the MLPs of one layer have in common.
#[derive(Clone, Copy)]
struct Shape {
    hidden: usize,
    up: Up,
    down: &'static str,
    has_bias: bool,
    activation: Activation,
}

impl Shape {
    fn build(self, builder: &mut Builder, site: String, inner: usize) -> Result<Mlp> {
        let mut linear =
            |name, inputs, outputs| builder.linear(&format!("{site}.{name}"), inputs, outputs, self.has_bias);
        let (first, second) = match self.up {
            Up::Apart(gate, up) => {
                (linear(gate, self.hidden, inner)?, Gated::Own(linear(up, self.hidden, inner)?.into()))
            }
            Up::Fused(both) => (linear(both, self.hidden, 2 * inner)?, Gated::OtherHalf),
            Up::Ungated(name) => (linear(name, self.hidden, inner)?, Gated::Nothing),
        };
        let down = linear(self.down, inner, self.hidden)?;
        Ok(Mlp { site, activation: self.activation, first, second, down })
    }
}

impl Mixer {
    /// It comes with the width that a token has inside it.
    pub fn new(config: Config, builder: &mut Builder, design: &Design, index: usize) -> Result<(Self, usize)> {
        let (layer, hidden) = (format!("{}.{index}", design.modules.layers), config.size("hidden_size")?);
        let activation = match config.activation("hidden_act", Activation::Silu)? {
            // Gemma's first configs say `gelu` and mean this.
            Activation::Gelu if design.scales_embedding => Activation::GeluTanh,
            named => named,
        };
        let (up, down, has_bias) = (design.modules.up, design.modules.down, design.biases[2].is_on(config)?);
        let (mut site, mut shape) = (format!("{layer}.mlp"), Shape { hidden, up, down, has_bias, activation });
        let is_dense = config.0.get("mlp_only_layers").items().iter().any(|it| it.as_u64() == Some(index as u64))
            || !(index + 1).is_multiple_of(config.optional_size("decoder_sparse_step")?.unwrap_or(1));
        let Some(experts) = design.experts.filter(|_| !is_dense) else {
            let inner = config.size("intermediate_size")?;
            return Ok((Self::Dense(shape.build(builder, site, inner)?.into()), inner));
        };

        if builder.saved_rows(&format!("{layer}.block_sparse_moe.gate"))?.is_some() {
            (site, shape.up, shape.down) = (format!("{layer}.block_sparse_moe"), Up::Apart("w1", "w3"), "w2");
        }
        let [count, chosen, inner] =
            ["num_experts", "num_experts_per_tok", "moe_intermediate_size"].map(|key| config.size(key));
        let (count, chosen, inner) = (count?, chosen?, inner?);
        if chosen > count {
            return Err(Error::Config(format!(
                "a token cannot go to {chosen} of {count} experts; check num_experts_per_tok"
            )));
        }
        let routing =
            Routing { chosen, normalises: experts.normalises.is_on(config)?, keeps_float32: experts.keeps_float32 };
        let router = builder.linear(&format!("{site}.gate"), hidden, count, false)?;
        let expert = |at| builder.as_expert(|builder| shape.build(builder, format!("{site}.experts.{at}"), inner));
        let all = (0..count).map(expert).collect::<Result<_>>()?;
        let (mut shared, mut width) = (None, chosen * (inner + hidden));
        if experts.has_shared {
            let inner = config.size("shared_expert_intermediate_size")?;
            let mlp = shape.build(builder, format!("{site}.shared_expert"), inner)?;
            shared = Some((mlp, builder.linear(&format!("{site}.shared_expert_gate"), hidden, 1, false)?));
            width += inner;
        }
        Ok((Self::Sparse(Mixture { site, router, routing, experts: all, shared }.into()), width))
    }

    /// With `loads`, a mixture adds its own to the one value there, or puts them there.
    pub fn apply(&self, pass: &mut Forward, x: &Var, loads: Option<&mut Option<Var>>) -> Result<Var> {
        let Mixture { site, router, routing, experts, shared } = match self {
            Self::Dense(mlp) => return mlp.apply(pass, x),
            Self::Sparse(mixture) => &**mixture,
        };
        let logits = pass.linear(router, x)?;
        let (routes, of_experts) = (pass.route("router", &logits, *routing)?, format!("{site}.experts"));
        if let Some(loads) = loads {
            *loads = Some(pass.add_loads("router", &routes, loads.as_ref())?);
        }
        let mixed = pass.mix(&of_experts, x, (&routes, *routing), |pass, at, own| experts[at].apply(pass, own))?;
        let Some((mlp, gate)) = shared else { return Ok(mixed) };
        let (common, opening) = (mlp.apply(pass, x)?, pass.linear(gate, x)?);
        let opening = pass.activate(site, Activation::Sigmoid, &opening)?;
        let common = pass.multiply(site, &common, &opening)?;
        pass.add(site, &mixed, &common)
    }
}

impl Mlp {
    fn apply(&self, pass: &mut Forward, x: &Var) -> Result<Var> {
        let (site, first) = (&self.site, pass.linear(&self.first, x)?);
        let activate = |pass: &mut Forward, x: &Var| pass.activate(&format!("{site}.act_fn"), self.activation, x);
        let (gate, gated) = match &self.second {
            Gated::Nothing => return activate(pass, &first).and_then(|it| pass.linear(&self.down, &it)),
            Gated::Own(up) => (activate(pass, &first)?, pass.linear(up, x)?),
            Gated::OtherHalf => {
                let [gate, gated] = pass.parts(site, &first, [first.tensor.shape()[1] / 2; 2]);
                (activate(pass, &gate)?, gated)
            }
        };
        let product = pass.multiply(site, &gate, &gated)?;
        pass.linear(&self.down, &product)
    }
}
