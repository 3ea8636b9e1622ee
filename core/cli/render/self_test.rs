use ckpt_audit_engine::SelfTest;
use ckpt_audit_sdk::text::count;

pub fn summary(SelfTest { device, cases, kernels, errors }: &SelfTest) -> String {
    match errors.len() {
        0 => {
            format!("{device} agrees with the CPU: {} in {}.\n", count(kernels.len(), "kernel"), count(*cases, "case"))
        }
        failed => format!("{device} differs from the CPU in {}.\n", count(failed, "case")),
    }
}
