//! Names the plugin that ends the process.
//!
//! No signal handler sees `_exit`, `SIGKILL` or a stack overflow on a thread that a library started. So when there is
//! a library to load, a child process does the job and tells its parent which plugin it is in.

#![allow(unsafe_code, reason = "std has no fork, and cannot redirect its own stdout")]

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::OnceLock;

use crate::PluginSources;

/// The child's line to its parent. Each message is one of the tags below, some bytes and a zero.
static PARENT: OnceLock<UnixStream> = OnceLock::new();

/// With the library's path.
const LOADING: u8 = b'L';
/// With the plugin's name, a space and its library's path.
const CHECKING: u8 = b'C';
const RETURNED: u8 = b'R';
/// With the exit code in decimal.
const DONE: u8 = b'D';

/// Runs `job` and gives its exit code, or says which plugin kept it from finishing. As it may fork, it must be called
/// before any thread starts.
pub fn supervise(sources: &PluginSources, job: impl FnOnce() -> u8) -> Result<u8, String> {
    ckpt_audit_compute::threads::settle_count();
    // The job reports a folder that cannot be listed, if it needs plugins at all.
    let libraries = sources.libraries().unwrap_or_default();
    if libraries.is_empty() {
        return Ok(job());
    }
    let failed = |error: io::Error| format!("cannot start a process for the plugins: {error}");
    let (to_child, to_parent) = UnixStream::pair().map_err(failed)?;
    // SAFETY: there is one thread, so the child's copy of every lock is free. A launcher that ignores SIGCHLD would
    // have the child's status thrown away.
    let child = unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::fork()
    };
    match child {
        ..0 => Err(failed(io::Error::last_os_error())),
        0 => {
            drop(to_child);
            work(to_parent, job)
        }
        _ => {
            drop(to_parent);
            let last = BufReader::new(&to_child).split(0).map_while(Result::ok).last().unwrap_or_default();
            judge(wait(child).map_err(failed)?, &last, &libraries)
        }
    }
}

pub(crate) fn loading<T>(library: &Path, load: impl FnOnce() -> T) -> T {
    inside_library(LOADING, &library.display().to_string(), load)
}

pub(crate) fn checking<T>(name: &str, library: &Path, check: impl FnOnce() -> T) -> T {
    inside_library(CHECKING, &format!("{name} {}", library.display()), check)
}

/// What the library prints meanwhile goes to stderr, where it cannot spoil a report.
fn inside_library<T>(tag: u8, about: &str, call: impl FnOnce() -> T) -> T {
    let Some(stdout) = PARENT.get().and_then(|_| io::stdout().as_fd().try_clone_to_owned().ok()) else { return call() };
    tell(tag, about);
    point_stdout_at(&io::stderr());
    let result = call();
    point_stdout_at(&stdout);
    tell(RETURNED, "");
    result
}

fn point_stdout_at(file: &impl AsRawFd) {
    // SAFETY: a null stream asks C to flush all of them, and both descriptors are open.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::dup2(file.as_raw_fd(), libc::STDOUT_FILENO);
    }
}

fn tell(tag: u8, about: &str) {
    // A parent that hears nothing fails the run.
    _ = PARENT.get().map(|mut parent| parent.write_all(&[&[tag], about.as_bytes(), &[0]].concat()));
}

fn work(to_parent: UnixStream, job: impl FnOnce() -> u8) -> ! {
    let mut parent = PARENT.get_or_init(|| to_parent);
    // The parent sends nothing, so the read ends when it is killed. The job must not outlive it.
    _ = std::thread::Builder::new().spawn(move || {
        _ = parent.read_to_end(&mut Vec::new());
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(2) }
    });
    let code = job();
    _ = io::stdout().flush();
    // The libraries' destructors are still to run.
    point_stdout_at(&io::stderr());
    tell(DONE, &code.to_string());
    std::process::exit(code.into())
}

fn wait(child: libc::pid_t) -> io::Result<ExitStatus> {
    let mut status = 0;
    // SAFETY: `status` is a place to write to. No handler is installed that could interrupt the call.
    match unsafe { libc::waitpid(child, &mut status, 0) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(ExitStatus::from_raw(status)),
    }
}

fn judge(status: ExitStatus, last: &[u8], libraries: &[PathBuf]) -> Result<u8, String> {
    let (tag, about) = last.split_first().unwrap_or((&RETURNED, &[]));
    let about = String::from_utf8_lossy(about);
    let ended = match (status.signal(), status.code()) {
        (Some(libc::SIGSEGV), _) => "crashed on a bad address or a stack overflow (SIGSEGV)".to_owned(),
        (Some(libc::SIGABRT), _) => "aborted (SIGABRT)".to_owned(),
        (Some(libc::SIGKILL), _) => "was killed (SIGKILL), perhaps for want of memory,".to_owned(),
        (_, Some(code)) if *tag == DONE && about == code.to_string() => return Ok(code as u8),
        (_, Some(code)) => format!("exited with code {code}"),
        _ => format!("crashed with {status}"),
    };
    let loaded_beside = |own: &str| {
        let paths = libraries.iter().map(|path| path.display().to_string());
        paths.filter(|path| path != own).collect::<Vec<_>>().join(", ")
    };
    let (what, others) = match (*tag, about.split_once(' ')) {
        (LOADING, _) => (format!("the plugin {about} {ended} while loading"), String::new()),
        (CHECKING, Some((name, path))) => {
            (format!("the plugin {name} ({path}) {ended} in its check"), loaded_beside(path))
        }
        _ => {
            let (when, all) =
                (if *tag == DONE { "after the report" } else { "between calls to plugins" }, loaded_beside(""));
            return Err(format!(
                "the run {ended} {when}; a thread or destructor of a loaded plugin may be at fault: {all}"
            ));
        }
    };
    let unless = if others.is_empty() {
        String::new()
    } else {
        format!(". If it is sound, suspect a thread left running by {others}")
    };
    Err(format!("{what}, so there is no report; mend it, or run without it{unless}"))
}
