//! Compares a GPU's kernels with the CPU: briefly before each use, and thoroughly on request.

mod cases;

use std::collections::BTreeSet;
use std::rc::Rc;

use cases::{Case, Effort, Found};

use crate::cuda::{Cuda, Gpu};
use crate::{Device, Error, Library, Result, formulas};

/// What became of one comparison.
pub struct Check {
    /// Those that ran in it, less any that an earlier check has cleared.
    pub kernels: Vec<String>,
    /// The operation and its sizes.
    pub case: String,
    /// How the GPU differed or failed, if it did.
    pub fault: Option<String>,
}

impl std::fmt::Display for Check {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} on {}", self.kernels.join(" or "), self.case)?;
        self.fault.iter().try_for_each(|fault| write!(f, ": {fault}"))
    }
}

/// Runs each kernel on a few small cases.
pub(crate) fn pass(cuda: &Rc<Cuda>, library: &Library) -> Result<()> {
    compare(cuda, library, Effort::Brief, |check| match check.fault {
        Some(_) => Err(Error::Device(format!("it failed its self-test, in {check}"))),
        None => Ok(()),
    })
}

/// Runs each kernel at many sizes, offsets and precisions, and goes on after a failure.
pub fn check_thoroughly(gpu: &Gpu, library: &Library) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    compare(&Rc::new(Cuda::new(gpu, library)?), library, Effort::Thorough, |check| {
        checks.push(check);
        Ok(())
    })?;
    Ok(checks)
}

fn compare(cuda: &Rc<Cuda>, own: &Library, effort: Effort, mut report: impl FnMut(Check) -> Result<()>) -> Result<()> {
    let (cpu, gpu, general) = (Device::cpu(), Device { backend: cuda.clone() }, formulas::library());
    let mut cleared = BTreeSet::new();
    for Case { name, run } in cases::all([&general, own], effort, gpu.free_memory().unwrap_or(0)) {
        let wanted = run(&cpu)?;
        let fault = match run(&gpu) {
            Ok(found) => found.iter().zip(&wanted).find_map(|(found, wanted)| difference(found, wanted)),
            Err(Error::Device(why)) => Some(why),
            Err(error) => return Err(error),
        };
        let launched = cuda.launched.take();
        let kernels = if launched.is_subset(&cleared) { launched } else { &launched - &cleared };
        cleared.extend(kernels.iter().filter(|_| fault.is_none()).cloned());
        report(Check { kernels: kernels.into_iter().collect(), case: name, fault })?;
    }
    Ok(())
}

/// Sums that are ordered differently may differ by this much of the largest among them.
const REORDERED: f64 = 1e-4;

fn difference(found: &Found, wanted: &Found) -> Option<String> {
    let finite = wanted.values.iter().filter(|value| value.is_finite());
    let slack = if wanted.is_exact { 0.0 } else { REORDERED * finite.fold(0.0, |most, it| it.abs().max(most)) };
    let agrees = |(a, b): (&f64, &f64)| a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= slack;
    let at = found.values.iter().zip(&wanted.values).position(|pair| !agrees(pair))?;
    Some(format!("value {at} of its {} is {:e}, and {:e} on the CPU", found.what, found.values[at], wanted.values[at]))
}
