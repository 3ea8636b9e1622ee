use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Py, Tensor, write_pth, write_safetensors};

pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("checkpoints").join(name)
}

/// A scratch folder to write inputs in and run `audit` from. `@name` in a command line is a sample.
pub struct Scratch(TempDir);

pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        std::fs::write(self.path(name), contents).unwrap();
        self
    }

    pub fn pth(&self, name: &str, root: &Py) -> &Self {
        write_pth(&self.path(name), root);
        self
    }

    pub fn safetensors(&self, name: &str, tensors: &[(impl AsRef<str>, Tensor)]) -> &Self {
        write_safetensors(&self.path(name), tensors);
        self
    }

    /// Copies a sample folder to `name`.
    pub fn copy(&self, folder: &str, name: &str) -> &Self {
        for entry in sample(folder).read_dir().unwrap().map(Result::unwrap) {
            let [from, to] = [folder, name].map(|outer| format!("{outer}/{}", entry.file_name().display()));
            if entry.path().is_dir() {
                self.copy(&from, &to);
            } else {
                std::fs::copy(entry.path(), self.path(&to)).unwrap();
            }
        }
        self
    }

    pub fn edit_json(&self, name: &str, key: &str, value: impl Into<Value>) -> &Self {
        let mut json: Value = serde_json::from_slice(&std::fs::read(self.path(name)).unwrap()).unwrap();
        json[key] = value.into();
        self.write(name, json.to_string())
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_audit"));
        command.args(line.split_whitespace().map(|word| word.strip_prefix('@').map_or(word.into(), sample)));
        command.current_dir(self.0.path()).env_clear().env("HOME", self.path("home"));
        // Replay must not find a Python that has PyTorch.
        command.env("PATH", self.path("bin"));
        command
    }

    pub fn run(&self, line: &str) -> Ran {
        Ran::of(&mut self.command(line))
    }

    pub fn json(&self, line: &str) -> Ran {
        self.run(&format!("{line} --format json"))
    }
}

pub fn audit(line: &str) -> Ran {
    Scratch::new().json(line)
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!stderr.contains("panicked at"), "{stderr}");
        Self { code: output.status.code().expect("it was killed by a signal"), stdout, stderr }
    }

    pub fn report(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no JSON: {}{}", self.stdout, self.stderr))
    }

    pub fn list(&self, key: &str) -> Vec<Value> {
        self.report()[key].as_array().unwrap().clone()
    }

    /// Asserts that these are all of the errors and warnings, in order, and that the exit code follows from them.
    #[track_caller]
    pub fn finds(&self, wanted: &[&str]) -> &Self {
        let alarms = self.list("findings").into_iter().filter(|finding| finding["severity"] != "note");
        let found: Vec<_> =
            alarms.map(|f| format!("{} {}", f["severity"].as_str().unwrap(), f["rule"].as_str().unwrap())).collect();
        assert_eq!(found, wanted, "{}", self.stdout);
        assert_eq!(self.code, i32::from(wanted.iter().any(|finding| finding.starts_with("error"))), "{}", self.stderr);
        assert!(self.list("findings").iter().all(|finding| finding["fix"] != ""));
        self
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "no {text:?} in {}", self.stdout);
        self
    }

    #[track_caller]
    pub fn spares(&self, text: &str) -> &Self {
        assert!(!self.stdout.contains(text), "{text:?} is in {}", self.stdout);
        self
    }

    #[track_caller]
    pub fn fails(&self, text: &str) {
        assert!(
            self.code == 2 && self.stderr.contains(text),
            "wanted exit 2 with {text:?}, got {}: {}{}",
            self.code,
            self.stderr,
            self.stdout
        );
    }
}
