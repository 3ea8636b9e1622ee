//! Chooses where the scan and replay compute.

use std::cell::Cell;
use std::str::FromStr;

use ckpt_audit_replay::{Error, available_memory, open_cuda};
use ckpt_audit_scan::{Gpu, Kernel, Scanner};

/// Left free on a GPU, for cuBLAS, the kernels and what the allocator cannot reuse.
const GPU_RESERVE: u64 = 512 << 20;

/// Where to compute, as `--device` spells it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The first GPU for replay, where that can be used, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    /// This GPU, counted from 0, or an error.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        }
        .ok_or("use cpu, cuda, cuda:N or auto")
    }
}

impl Device {
    pub(crate) fn scanner(self) -> Result<Scanner, String> {
        match self {
            Self::Cuda(ordinal) => Scanner::cuda(Gpu::open(ordinal)?),
            // The CPU scans nearly as fast as it reads, and no GPU has been measured to beat it.
            Self::Auto | Self::Cpu => Ok(Scanner::cpu(kernel()?)),
        }
    }

    pub(crate) fn for_replay(self) -> Result<Place, String> {
        match self {
            Self::Cuda(ordinal) => Place::cuda(ordinal),
            Self::Auto if cfg!(feature = "cuda") => Ok(match Place::cuda(0) {
                Ok(place) => Place { may_give_way: true, ..place },
                Err(why) => Place::cpu(Some(why)),
            }),
            Self::Auto | Self::Cpu => Ok(Place::cpu(None)),
        }
    }
}

/// Where replay runs.
pub(crate) struct Place {
    pub device: ckpt_audit_replay::Device,
    pub name: String,
    /// Why `auto` passed over the GPU.
    pub note: Option<String>,
    gpu: Option<Gpu>,
    /// Whether the CPU takes over a run that does not fit.
    may_give_way: bool,
    was_too_small: Cell<bool>,
}

impl Place {
    fn cpu(instead_of_gpu: Option<String>) -> Self {
        Self {
            device: ckpt_audit_replay::Device::Cpu,
            name: "cpu".to_owned(),
            note: instead_of_gpu.map(|why| format!("this ran on the CPU, as --device cuda would fail: {why}")),
            gpu: None,
            may_give_way: false,
            was_too_small: Cell::new(false),
        }
    }

    fn cuda(ordinal: usize) -> Result<Self, String> {
        if !cfg!(feature = "cuda") {
            return Err("this build scans on a GPU, but replays only on the CPU. Use --device cpu or, with a CUDA \
                        toolkit installed, build it with `cargo install --path . --features cuda`"
                .to_owned());
        }
        let gpu = Gpu::open(ordinal)?;
        gpu.keep_freed_memory()?;
        let device = open_cuda(ordinal).map_err(|why| format!("{gpu} cannot run replay: {why}; use --device cpu"))?;
        Ok(Self { device, name: gpu.to_string(), gpu: Some(gpu), ..Self::cpu(None) })
    }

    /// Runs `job`, and again on the CPU if `auto` chose a GPU that proves too small.
    pub fn run(&mut self, mut job: impl FnMut(&Self) -> Result<(), String>) -> Result<(), String> {
        match job(self) {
            Err(why) if self.may_give_way && self.was_too_small.get() => {
                *self = Self::cpu(Some(why));
                job(self)
            }
            outcome => outcome,
        }
    }

    /// An error in words that name the GPU where it is at fault. A job's errors pass through this, for `run` to see.
    pub fn describe(&self, error: &Error) -> String {
        self.was_too_small.set(matches!(error, Error::Memory(_)));
        match (&self.gpu, error) {
            (Some(gpu), Error::Memory(_) | Error::Device(_)) => format!("on {gpu}, {error}. Or use --device cpu"),
            _ => error.to_string(),
        }
    }

    /// The bytes that replay may take.
    pub fn memory(&self) -> Option<u64> {
        match &self.gpu {
            Some(gpu) => gpu.free_memory().ok().map(|free| free.saturating_sub(GPU_RESERVE)),
            None => available_memory(),
        }
    }
}

/// The fastest kernel, or the one that `AUDIT_KERNEL` names.
fn kernel() -> Result<Kernel, String> {
    let available = Kernel::available();
    let Ok(wanted) = std::env::var("AUDIT_KERNEL") else { return Ok(available[0]) };
    available.iter().copied().find(|kernel| kernel.name() == wanted).ok_or_else(|| {
        let names: Vec<_> = available.iter().map(|kernel| kernel.name()).collect();
        format!("AUDIT_KERNEL is {wanted:?}, but this processor has only {}", names.join(", "))
    })
}
