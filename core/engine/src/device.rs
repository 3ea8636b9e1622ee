//! Chooses where the scan and replay compute.

use std::fmt;
use std::str::FromStr;

use ckpt_audit_compute as compute;
use ckpt_audit_compute::cuda::{Gpu, Unusable};
use ckpt_audit_replay::Places;
use ckpt_audit_scan::{Kernel, Scanner};

use crate::Progress;

const CHOICES: &str = "use cpu, cuda, cuda:N or auto";

/// Where to compute, as `--device` spells it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The first GPU for replay, where that can be used, and otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    /// This GPU, counted from 0, or an error.
    Cuda(usize),
    /// One that only PyTorch has, as it spells that.
    Other(&'static str),
}

impl FromStr for Device {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => match text.split_once(':').map_or(Some((text, 0)), |(kind, at)| Some((kind, at.parse().ok()?))) {
                Some(("cuda", ordinal)) => Some(Self::Cuda(ordinal)),
                Some((kind, _)) if !["cpu", "auto", "gpu", ""].contains(&kind) => {
                    Some(Self::Other(text.to_owned().leak()))
                }
                _ => None,
            },
        }
        .ok_or(CHOICES)
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

impl Device {
    pub(crate) fn refusal(self) -> String {
        format!("--device {self}: {CHOICES}; any other device is for replay's PyTorch engine")
    }

    pub(crate) fn scanner(self) -> Result<Scanner, String> {
        match self {
            Self::Cuda(ordinal) => Scanner::cuda(open(ordinal)?),
            Self::Other(_) => Err(self.refusal()),
            // The CPU scans nearly as fast as it reads, and no GPU has been measured to beat it.
            Self::Auto | Self::Cpu => Ok(Scanner::cpu(kernel()?)),
        }
    }

    /// Does `work`, and meanwhile opens the GPU that `auto` would replay on.
    pub(crate) fn beside_opening<T>(self, work: impl FnOnce() -> T) -> (T, Option<Result<Gpu, Unusable>>) {
        std::thread::scope(|scope| {
            let opening = (self == Self::Auto).then(|| scope.spawn(|| Gpu::open(0)));
            (work(), opening.map(|opening| opening.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))))
        })
    }
}

pub(crate) fn open(ordinal: usize) -> Result<Gpu, String> {
    Gpu::open(ordinal).map_err(|why| format!("{why}; {}", Gpu::OR_CPU))
}

/// Where replay runs, given the GPU that was `named` or the one that `auto` `found`, and why `auto` passed that over.
pub(crate) fn places(
    named: Option<&Gpu>,
    found: Option<Result<Gpu, Unusable>>,
    progress: &dyn Progress,
) -> Result<(Places, Option<String>), String> {
    let start = |gpu: &Gpu| {
        progress.stage(&format!("{gpu}: loading kernels, which takes a while the first time"), 0, 1);
        let device = compute::Device::cuda(gpu, &ckpt_audit_replay::library());
        device.map_err(|why| format!("{gpu} cannot run replay: {why}"))
    };
    let why = match (named, found) {
        (Some(gpu), _) => {
            return Ok((Places::only(start(gpu).map_err(|why| format!("{why}; {}", Gpu::OR_CPU))?), None));
        }
        (_, Some(Ok(gpu))) => match start(&gpu) {
            Ok(device) => return Ok((Places::before_the_cpu(device), None)),
            Err(why) => Some(why),
        },
        (_, Some(Err(why))) if !why.is_absent => Some(why.to_string()),
        _ => None,
    };
    Ok((Places::only(compute::Device::cpu()), why.map(|why| Places::note_on_passing_over(&why))))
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
