//! Has a cluster's own scheduler scan the parts. They come back as output, so no shared folder is needed.

use std::ffi::OsString;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use ckpt_audit_store as store;

use super::record::Record;
use super::{MOST_PARTS, slurm};
use crate::{Progress, Request, python};

const RAY_SCRIPT: &str = "audit_ray.py";

#[derive(Clone, Debug)]
pub struct Cluster {
    pub launcher: Launcher,
    /// By default one for each node.
    pub workers: Option<NonZeroU64>,
    /// The one that has Ray.
    pub python: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Launcher {
    Ray,
    Slurm,
}

impl Cluster {
    pub(super) fn scan(&self, request: &Request, progress: &dyn Progress) -> Result<Vec<Record>, String> {
        let named: Vec<_> = request.paths.iter().chain(&request.base).cloned().collect();
        let workers = self.workers.map(|workers| workers.get().min(MOST_PARTS));
        let run = || {
            let (binary, arguments) = (std::env::current_exe()?, worker_arguments(request)?);
            match self.launcher {
                Launcher::Ray => self.on_ray(binary, &arguments, workers, &store::variables_for(&named)),
                Launcher::Slurm => slurm::scan(&binary, &arguments, workers, progress),
            }
        };
        let name = if self.launcher == Launcher::Ray { "ray" } else { "slurm" };
        let failed = |cause: &dyn std::fmt::Display| format!("--cluster {name}: {cause}");
        let outputs = run().map_err(|error| failed(&error))?;
        let decode =
            |output: &Vec<u8>| Record::decode(output).map_err(|cause| failed(&format!("a worker's reply: {cause}")));
        outputs.iter().map(decode).collect()
    }

    fn on_ray(
        &self,
        binary: PathBuf,
        arguments: &[OsString],
        workers: Option<u64>,
        variables: &[String],
    ) -> std::io::Result<Vec<Vec<u8>>> {
        let package = python::unpack("_cluster/on_ray.py", RAY_SCRIPT).map_err(std::io::Error::other)?;
        let (python, replies) = (self.python.clone().unwrap_or_else(python::usual), package.path().join("replies"));
        let mut command = Command::new(&python);
        command.arg(package.path().join("python").join(RAY_SCRIPT)).args([&binary, &replies]);
        command.arg(workers.unwrap_or(0).to_string()).arg(variables.join(",")).args(arguments);
        let unrun =
            |error| format!("cannot run {}: {error}; name a Python that has Ray with --python", python.display());
        let ran = command.stdin(Stdio::null()).output().map_err(|error| std::io::Error::other(unrun(error)))?;
        let replies = std::fs::read_to_string(replies);
        match replies {
            Ok(replies) if ran.status.success() => Ok(replies.lines().map(Vec::from).collect()),
            Ok(cause) => Err(std::io::Error::other(cause)),
            Err(_) => Err(std::io::Error::other(last_words(&ran))),
        }
    }
}

/// What follows `--part I/N`. A worker may start in any folder.
fn worker_arguments(request: &Request) -> std::io::Result<Vec<OsString>> {
    let whole =
        |path: &PathBuf| if store::is_url(path) { Ok(store::as_typed(path)) } else { std::path::absolute(path) };
    let mut arguments = vec!["--parts=-".into(), format!("--device={}", request.device).into()];
    for base in request.base.iter() {
        arguments.extend(["--base".into(), whole(base)?.into()]);
    }
    arguments.push("--".into());
    request.paths.iter().try_for_each(|path| whole(path).map(|path| arguments.push(path.into())))?;
    Ok(arguments)
}

/// A worker's own message if there is one, and else the launcher's last.
pub(super) fn last_words(ran: &Output) -> String {
    let said = String::from_utf8_lossy(&ran.stderr);
    let own = said.lines().find_map(|line| line.strip_prefix("audit: "));
    own.or(said.lines().rfind(|line| !line.trim().is_empty())).map_or_else(|| ran.status.to_string(), str::to_owned)
}
