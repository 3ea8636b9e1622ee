//! `--device cuda`, through cudarc, on the stand-in driver in `tests/gpu/stand-in`.

mod failures;
mod plugins;
mod scan;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use crate::harness::{Ran, Scratch};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("stand-in");
    let built = Ran::of(Command::new(format!("{ROOT}/tests/gpu/stand-in/build")).arg(&folder));
    assert_eq!(built.code, 0, "{}", built.stderr);
    folder
});

impl Scratch {
    /// Runs with the stand-in as the machine's driver. `settings` are its own, without their prefix.
    fn with_driver(&self, line: &str, settings: &[(&str, &str)]) -> Ran {
        let mut command = self.command(&format!("{line} --format json"));
        command.env("LD_LIBRARY_PATH", &*DRIVER).env("STAND_IN_COUNTS", self.path("home/counts.json"));
        command.env("RAYON_NUM_THREADS", "2");
        for (name, value) in settings {
            command.env(
                if *name == "THREADS" { "RAYON_NUM_THREADS".to_owned() } else { format!("STAND_IN_{name}") },
                value,
            );
        }
        let ran = Ran::of(&mut command);
        assert!(!ran.stderr.contains("stand-in driver:"), "{}", ran.stderr);
        ran
    }

    fn on_gpu(&self, line: &str) -> Ran {
        self.with_driver(&format!("{line} --device cuda"), &[])
    }

    /// One of the driver's counts, from the last run that called it.
    fn driver_count(&self, name: &str) -> u64 {
        let counts = std::fs::read(self.path("home/counts.json"));
        counts.map_or(0, |counts| serde_json::from_slice::<Value>(&counts).unwrap()[name].as_u64().unwrap_or(0))
    }
}
