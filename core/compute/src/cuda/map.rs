//! The host's side of `map.cuh`.

use std::array::from_fn;

use super::arguments::{MapArguments, PartialsArguments, Takes, View, WARP};
use super::memory::{address, bytes};
use super::{Cuda, Grid, Module};
use crate::backend::Map;
use crate::formula::trace::Steps;
use crate::later::Answer;
use crate::{Error, Library, Result, Tensor};

/// A warp's share of a long row.
const SPAN: usize = 1024;
const WARPS_A_BLOCK: usize = 4;
/// Several times what the largest GPU runs at once. It is the same on every GPU, and so is the order of each sum.
const MOST_WARPS: usize = 1 << 14;

pub struct MapKernels {
    formulas: Vec<(&'static str, Steps, Takes<MapArguments>)>,
    add_partials: Takes<PartialsArguments>,
}

impl MapKernels {
    pub fn new(libraries: [(&Library, &Module); 2], sums: &Module) -> Result<Self> {
        let mut formulas = Vec::new();
        for (library, module) in libraries {
            for (name, program) in library.kernels() {
                formulas.push((program.name(), program.trace().steps, Takes::new(module.kernel(&name)?)));
            }
        }
        Ok(Self { formulas, add_partials: Takes::new(sums.kernel("add_partials")?) })
    }
}

/// A warp for each item, as far as there are warps.
pub fn warps_for(items: usize) -> Grid {
    Grid { blocks: items.min(MOST_WARPS).div_ceil(WARPS_A_BLOCK), threads: items.min(WARPS_A_BLOCK) * WARP }
}

impl Cuda {
    pub(super) fn launch_map(&self, &Map { program, operands, results, measures, ref walk }: &Map) -> Result<Answer> {
        let (name, trace) = (program.name(), program.trace());
        let known = self.maps.formulas.iter().find(|(known, steps, _)| *known == name && *steps == trace.steps);
        let (.., kernel) = known.ok_or_else(|| Error::Device(format!("the formula {name} has no kernel")))?;
        let view = |at: usize, tensor: Option<&Tensor>| {
            // A result that is not stored is still rounded for its counts, as the first operand is.
            let precision = tensor.unwrap_or(&operands[0]).precision() as u32;
            let Some(tensor) = tensor else { return View { precision, ..View::default() } };
            View { address: address(tensor), strides: walk.strides[at].map(|stride| bytes(tensor, stride)), precision }
        };

        let span = if program.folds_rows() { walk.width() } else { SPAN };
        let grid = warps_for(walk.rows() * walk.width().div_ceil(span));
        let (warps, totals) = (grid.blocks * grid.threads / WARP, program.fates().len() - results.len());
        let partials = (totals > 0).then(|| self.memory(totals * warps * size_of::<f64>())).transpose()?;
        let (answer, figures) = self.entry(measures || totals > 0)?;
        let mut arguments = MapArguments {
            operands: from_fn(|at| view(at, operands.get(at))),
            results: from_fn(|at| view(operands.len() + at, results.get(at).and_then(Option::as_ref))),
            sizes: walk.sizes.map(|size| size as u64),
            span: span as u64,
            figures: if measures { figures } else { 0 },
            partials: partials.as_ref().map_or(0, |partials| partials.address),
            constants: from_fn(|_| 0),
        };
        arguments.constants[..trace.constants.len()].copy_from_slice(&trace.constants);
        self.launch(kernel, grid, arguments)?;
        if let Some(partials) = &partials {
            let arguments = PartialsArguments { partials: partials.address, count: warps as u64, figures };
            self.launch(&self.maps.add_partials, Grid { blocks: totals, threads: WARP }, arguments)?;
        }
        Ok(answer)
    }
}
