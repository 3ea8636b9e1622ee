//! Checks every kernel of a GPU against the CPU, more thoroughly than each use of it does.

use ckpt_audit_compute::check_thoroughly;
use ckpt_audit_compute::cuda::Gpu;
use ckpt_audit_scan::Scanner;
use serde::Serialize;

use crate::Device;
use crate::device::open;

#[derive(Debug, Serialize)]
pub struct SelfTest {
    pub device: String,
    /// How many cases were compared.
    pub cases: usize,
    /// Those that agreed with the CPU in some case.
    pub kernels: Vec<String>,
    /// Each names the kernel and the sizes.
    pub errors: Vec<String>,
}

pub fn self_test(device: Device) -> Result<SelfTest, String> {
    let gpu = match device {
        Device::Cpu => return Err("the self-test compares a GPU with the CPU; use --device cuda[:N]".to_owned()),
        Device::Other(_) => return Err(device.refusal()),
        Device::Auto => open(0)?,
        Device::Cuda(ordinal) => open(ordinal)?,
    };
    let failed = |why: &dyn std::fmt::Display| format!("{gpu} failed its self-test: {why}; {}", Gpu::OR_CPU);
    let checks = check_thoroughly(&gpu, &ckpt_audit_replay::library()).map_err(|error| failed(&error))?;
    let (passed, faults): (Vec<_>, Vec<_>) = checks.iter().partition(|check| check.fault.is_none());
    let mut kernels: Vec<_> = passed.into_iter().flat_map(|check| check.kernels.clone()).collect();
    kernels.sort();
    kernels.dedup();
    let errors = Scanner::cuda(gpu.clone()).err().into_iter().chain(faults.into_iter().map(|check| failed(check)));
    Ok(SelfTest { device: gpu.to_string(), cases: checks.len(), kernels, errors: errors.collect() })
}
