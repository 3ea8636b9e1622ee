//! A plugin's process, which is never waited for longer than the timeout.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

use super::wire::{FromPlugin, Language, ToPlugin};

/// Waits are counted in these, so that time in which the whole job was suspended does not count.
const TICK: Duration = Duration::from_millis(100);

/// How a process was lost.
pub enum Lost {
    Hung(Duration),
    Ended(Option<ExitStatus>),
    Garbled(String),
}

impl std::fmt::Display for Lost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Hung(limit) => write!(f, "it made no progress for {} s (--plugin-timeout)", limit.as_secs_f64()),
            Self::Garbled(cause) => write!(f, "it sent audit what it should not: {cause}"),
            Self::Ended(None) => f.write_str("its process ended"),
            Self::Ended(Some(status)) => match (status.signal().and_then(Signal::from_named_raw), status.code()) {
                (Some(Signal::SEGV), _) => f.write_str("it crashed on a bad address or a stack overflow (SIGSEGV)"),
                (Some(Signal::ABORT), _) => f.write_str("it aborted (SIGABRT)"),
                (Some(Signal::KILL), _) => f.write_str("it was killed (SIGKILL), perhaps for want of memory"),
                (_, Some(code)) => write!(f, "it exited with code {code}"),
                _ => write!(f, "it crashed with {status}"),
            },
        }
    }
}

pub struct Process {
    child: Child,
    socket: UnixStream,
    pub language: Language,
    timeout: Duration,
}

impl Process {
    /// Its stdin is the socket. What it prints goes to stderr, where it cannot spoil a report.
    pub fn start(mut command: Command, language: Language, timeout: Option<Duration>) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(TICK))?;
        socket.set_write_timeout(Some(TICK))?;
        let child = command.stdin(OwnedFd::from(theirs)).stdout(io::stderr()).process_group(0).spawn()?;
        Ok(Self { child, socket, language, timeout: timeout.unwrap_or(Duration::MAX) })
    }

    pub fn send(&mut self, message: &ToPlugin) -> Result<(), Lost> {
        self.language.send(&mut *self, message).map_err(|error| self.lost(&error))
    }

    pub fn receive(&mut self) -> Result<FromPlugin, Lost> {
        self.language.receive(&mut *self).map_err(|error| self.lost(&error))
    }

    /// Hangs up, which tells it to run its destructors and end.
    pub fn close(mut self) -> Result<(), Lost> {
        _ = self.socket.shutdown(Shutdown::Both);
        match self.end() {
            Lost::Ended(status) if status.is_none_or(|status| status.success()) => Ok(()),
            lost => Err(lost),
        }
    }

    fn lost(&mut self, error: &io::Error) -> Lost {
        match error.kind() {
            ErrorKind::TimedOut => Lost::Hung(self.timeout),
            ErrorKind::InvalidData => Lost::Garbled(error.to_string()),
            _ => self.end(),
        }
    }

    /// A launcher that ignores SIGCHLD has the status thrown away.
    fn end(&mut self) -> Lost {
        let start = Instant::now();
        while start.elapsed() < self.timeout {
            match self.child.try_wait() {
                Ok(None) => std::thread::sleep((start.elapsed() / 4).min(TICK)),
                ended => return Lost::Ended(ended.ok().flatten()),
            }
        }
        Lost::Hung(self.timeout)
    }

    fn patiently(&mut self, mut attempt: impl FnMut(&UnixStream) -> io::Result<usize>) -> io::Result<usize> {
        let mut waited = Duration::ZERO;
        while waited < self.timeout {
            // A process that it started may keep the socket open after it.
            let has_ended = !waited.is_zero() && !matches!(self.child.try_wait(), Ok(None));
            match attempt(&self.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && !has_ended => waited += TICK,
                outcome => return outcome,
            }
        }
        Err(ErrorKind::TimedOut.into())
    }
}

impl Read for Process {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.patiently(|mut socket| socket.read(out))
    }
}

impl Write for Process {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.patiently(|mut socket| socket.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
