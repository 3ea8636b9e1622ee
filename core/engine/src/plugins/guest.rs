//! A plugin's process, from the inside. It is `audit` again, which loads one library or becomes a Python.

use std::ffi::{OsString, c_void};
use std::fs::File;
use std::io;
use std::ops::{ControlFlow, Range};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use ckpt_audit_scan::Feed;
use ckpt_audit_sdk::Row;
use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{ENTRY_SYMBOL, Entry, Handle, Outcome, Session, Supplier};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::wire::{FromPlugin, Language, ToPlugin};
use crate::{device, row_codec};

const BUSY_EVERY: Duration = Duration::from_millis(50);

/// Serves the `audit` whose socket is stdin, until that hangs up. `python` is an interpreter and its script, or empty.
pub fn serve_plugin(file: &Path, python: &[OsString]) -> io::Result<()> {
    // It outlasts `exec`, and ends a plugin that is too busy to see that `audit` was killed.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    if let [python, script] = python {
        let error = Command::new(python).arg(script).arg(file).exec();
        let cause = format!("cannot run {}: {error}; name a Python with --python", python.display());
        return Language::Python.send(&socket, &FromPlugin::Refused(cause));
    }
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let say = |message| Language::Native.send(&socket, &message);
    let handle = match open(file) {
        Ok(handle) => handle,
        Err(cause) => return say(FromPlugin::Refused(cause)),
    };
    say(FromPlugin::Loaded(handle.about.clone()))?;
    let mut opened = None;
    while let Ok(ToPlugin::Check { tables, options, gpu }) = Language::Native.receive(&socket) {
        let feed = gpu.map(|ordinal| opened.get_or_insert_with(|| Feed::new(&device::open(ordinal)?)).as_ref());
        say(FromPlugin::Done(match feed.transpose() {
            Ok(feed) => {
                Session::new(&tables, &Host { socket: &socket, tables: &tables, feed }).check(&handle, &options)
            }
            Err(cause) => Outcome { supply_failure: Some(cause.clone()), ..Outcome::default() },
        }))?;
    }
    Ok(())
}

#[allow(unsafe_code)]
fn open(path: &Path) -> Result<Handle, String> {
    let explain =
        |error: libloading::Error| std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
    // RTLD_NOW names a function that no library has here, and not by a crash when a rule first calls it.
    // SAFETY: the user chose to run this library. It is leaked, so its entry point and description stay valid.
    unsafe {
        let library =
            Box::leak(Box::new(Library::open(Some(path.as_os_str()), RTLD_NOW | RTLD_LOCAL).map_err(explain)?));
        let entry = library.get::<Entry>(ENTRY_SYMBOL).map_err(|_| format!("it does not export {ENTRY_SYMBOL}"))?;
        Handle::from_description(entry())
    }
}

/// Passes a plugin's requests on.
struct Host<'a> {
    socket: &'a UnixStream,
    tables: &'a Tables,
    feed: Option<&'a Feed>,
}

const GONE: &str = "the line to audit is broken";

impl Host<'_> {
    fn tell(&self, message: &FromPlugin) -> Result<(), String> {
        Language::Native.send(self.socket, message).map_err(|_| GONE.to_owned())
    }

    fn ask(&self, request: &FromPlugin) -> Result<ToPlugin<'static>, String> {
        self.tell(request)?;
        match Language::Native.receive(self.socket).map_err(|_| GONE)? {
            ToPlugin::Unavailable(cause) => Err(cause),
            answer => Ok(answer),
        }
    }

    fn read(&self, request: &FromPlugin, out: &mut [u8]) -> Result<(), String> {
        match self.ask(request)? {
            ToPlugin::Values(bytes) if bytes.len() == out.len() => out.copy_from_slice(&bytes),
            _ => return Err(GONE.to_owned()),
        }
        Ok(())
    }

    fn size_of(&self, tensor: usize) -> usize {
        self.tables.readable(tensor).map_or(1, |tensor| tensor.dtype.size())
    }
}

impl Supplier for Host<'_> {
    fn stored(&self, tensor: usize, first: u64, out: &mut [u8]) -> Result<(), String> {
        let count = (out.len() / self.size_of(tensor)) as u64;
        self.read(&FromPlugin::Read { tensor, first, count, as_floats: false }, out)
    }

    fn floats(&self, tensor: usize, first: u64, out: &mut [f32]) -> Result<(), String> {
        let count = out.len() as u64;
        self.read(&FromPlugin::Read { tensor, first, count, as_floats: true }, bytemuck::cast_slice_mut(out))
    }

    fn rows(&self, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String> {
        let (mut request, mut told) = (FromPlugin::Rows, Instant::now());
        while let ToPlugin::Rows(rows) = self.ask(&request)? {
            let mut visit = |row: &Row| {
                if told.elapsed() > BUSY_EVERY {
                    (_, told) = (self.tell(&FromPlugin::Busy), Instant::now());
                }
                visit(row)
            };
            if row_codec::read(&rows, &mut visit).ok_or(GONE)?.is_break() {
                return self.tell(&FromPlugin::Stop);
            }
            request = FromPlugin::More;
        }
        Ok(())
    }

    fn cuda_stream(&self) -> *mut c_void {
        self.feed.map_or(std::ptr::null_mut(), Feed::stream)
    }

    fn device_chunks(
        &self,
        index: usize,
        elements: Range<u64>,
        as_floats: bool,
        visit: &mut dyn FnMut(u64, u64, u64) -> bool,
    ) -> Result<(), String> {
        let feed = self.feed.ok_or("this run has no CUDA device")?;
        match as_floats {
            true => feed.send_floats(elements, |first, out| self.floats(index, first, out), visit),
            false => {
                feed.send_stored((elements, self.size_of(index)), |first, out| self.stored(index, first, out), visit)
            }
        }
    }
}
