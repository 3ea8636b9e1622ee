//! `--device cuda`, through cudarc, on the stand-in driver in `tests/gpu/stand-in`.

mod failures;
mod plugins;
mod replay;
mod scan;
mod self_test;
#[path = "../../gpu/stand-in/mod.rs"]
mod stand_in;

use serde_json::Value;

use crate::harness::{Ran, Scratch};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

impl Scratch {
    /// Runs with the stand-in as the machine's driver. `settings` are its own, without their prefix.
    fn with_driver(&self, line: &str, settings: &[(&str, &str)]) -> Ran {
        let mut command = self.command(&format!("{line} --format json"));
        command.env("LD_LIBRARY_PATH", &*stand_in::DRIVER).env("STAND_IN_COUNTS", self.path("home/counts.json"));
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

    /// The driver's counts, from the last run that called it.
    fn driver_counts(&self) -> Value {
        std::fs::read(self.path("home/counts.json"))
            .map_or(Value::Null, |counts| serde_json::from_slice(&counts).unwrap())
    }

    fn driver_count(&self, name: &str) -> u64 {
        self.driver_counts()[name].as_u64().unwrap_or(0)
    }
}
