//! A line of JSON each way, over a socket that is Python's stdin. What Python prints is kept out of the report.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use ckpt_audit_sdk::Value;
use serde::Serialize;
use tempfile::TempDir;

const SCRIPT: &str = "audit_engine.py";
const OUTPUT: &str = "output";

pub struct Link {
    python: PathBuf,
    child: Child,
    socket: BufReader<UnixStream>,
    folder: TempDir,
}

impl Link {
    /// Starts the `chosen` Python or else the first that has PyTorch, of the one beside the binary and `python3`.
    pub fn start(chosen: Option<&Path>) -> Result<Self, String> {
        match (chosen, super::usual()) {
            (Some(python), _) => Self::start_with(python),
            (None, usual) if usual == Path::new(super::ON_THE_PATH) => Self::start_with(&usual),
            (None, usual) => {
                Self::start_with(&usual).or_else(|why| Self::start_with(super::ON_THE_PATH.as_ref()).or(Err(why)))
            }
        }
    }

    fn start_with(python: &Path) -> Result<Self, String> {
        let folder = super::unpack("_engine/start.py", SCRIPT)?;
        let spawn = || {
            let ((own, theirs), output) = (UnixStream::pair()?, File::create(folder.path().join(OUTPUT))?);
            let mut command = Command::new(python);
            // As a script, it has its own folder on the path, and not one that a model's files may be in.
            command.arg(folder.path().join("python").join(SCRIPT));
            command.envs(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_DATASETS_OFFLINE"].map(|name| (name, "1")));
            command
                .env("HF_MODULES_CACHE", folder.path().join("modules"))
                .env("AUDIT_BINARY", std::env::current_exe()?);
            let child = command.stdin(OwnedFd::from(theirs)).stdout(output.try_clone()?).stderr(output).spawn()?;
            Ok::<_, std::io::Error>((child, own))
        };
        let advice = "run `pip install torch transformers peft`, or name another Python with --python";
        let (child, socket) = spawn().map_err(|error| format!("cannot run {}: {error}; {advice}", python.display()))?;
        let mut link = Self { python: python.to_owned(), child, socket: BufReader::new(socket), folder };
        match link.receive()?.get("lacks").as_str() {
            Some(lacking) => Err(format!("{} has no {lacking}; {advice}", python.display())),
            None => Ok(link),
        }
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<(), String> {
        let line = serde_json::to_string(message).map_err(|error| error.to_string())? + "\n";
        self.send_bytes(line.as_bytes())
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.socket.get_mut().write_all(bytes).map_err(|_| self.ended())
    }

    pub fn receive(&mut self) -> Result<Value, String> {
        let mut line = String::new();
        _ = self.socket.read_line(&mut line);
        ckpt_audit_formats::json::parse(&line).map_err(|_| self.ended())
    }

    fn ended(&mut self) -> String {
        _ = self.socket.get_ref().shutdown(std::net::Shutdown::Both);
        let status = self.child.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        let output = fs::read(self.folder.path().join(OUTPUT)).unwrap_or_default();
        let output = String::from_utf8_lossy(&output);
        let last = output.lines().rfind(|line| !line.trim().is_empty()).unwrap_or("it said nothing");
        format!("{} ended early ({status}): {last}", self.python.display())
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
