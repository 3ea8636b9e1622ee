//! A plugin in a process of its own, as `audit` sees it.

use std::borrow::Cow;
use std::cell::{Cell, RefCell};
use std::mem::take;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use ckpt_audit_sdk::abi::Tables;
use ckpt_audit_sdk::abi::host::{Description, Outcome, Supplier};
use ckpt_audit_store::OpenFile;
use tempfile::TempDir;

use super::process::{Lost, Process};
use super::wire::{FromPlugin, Language, MOST_ELEMENTS, ToPlugin};
use super::{PluginSources, Setting};
use crate::python;

const SCRIPT: &str = "audit_plugin.py";
const ROW_BYTES: usize = 256 << 10;
/// After so many in a row it is left out, or a folder of saves would take the timeout for each.
const MOST_HANGS: u32 = 2;

pub enum Unloaded {
    /// The file is no plugin that this `audit` can run.
    Refused(String),
    /// Its own code failed.
    Failed(String),
}

pub(crate) struct Separate {
    pub about: Description,
    /// `None` once it is lost. The next checkpoint gets a new one.
    process: RefCell<Option<Process>>,
    hangs: Cell<u32>,
    launcher: Launcher,
}

struct Launcher {
    file: PathBuf,
    timeout: Option<Duration>,
    /// For a plugin in Python: the interpreter, and the package.
    python: Option<(PathBuf, TempDir)>,
}

impl Launcher {
    fn start(&self) -> Result<(Process, Description), Unloaded> {
        let start = || {
            let mut command = Command::new(std::env::current_exe()?);
            // A bare file name would make the loader search the system's folders.
            command.args(["for-plugin", "--"]).arg(self.file.canonicalize()?);
            // The loader would wait for ever on a named pipe.
            OpenFile::open(&self.file)?;
            let Some((python, package)) = &self.python else {
                return Process::start(command, Language::Native, self.timeout);
            };
            command.arg(python).arg(package.path().join("python").join(SCRIPT));
            Process::start(command, Language::Python, self.timeout)
        };
        let mut process = start().map_err(|error| Unloaded::Refused(error.to_string()))?;
        match process.receive() {
            Ok(FromPlugin::Loaded(about)) => Ok((process, about.checked().map_err(Unloaded::Refused)?)),
            Ok(FromPlugin::Refused(cause)) => Err(Unloaded::Refused(cause)),
            Ok(FromPlugin::Raised(cause)) => Err(Unloaded::Failed(cause)),
            other => Err(Unloaded::Failed(other.map_or_else(|lost| lost, |_| out_of_turn()).to_string())),
        }
    }
}

fn out_of_turn() -> Lost {
    Lost::Garbled("a message out of turn".to_owned())
}

impl Separate {
    pub fn load(file: &Path, sources: &PluginSources) -> Result<Self, Unloaded> {
        let in_python = || {
            let interpreter = sources.python.clone().unwrap_or_else(python::usual);
            python::unpack("_plugin/start.py", SCRIPT).map(|package| (interpreter, package)).map_err(Unloaded::Refused)
        };
        let python = file.extension().is_some_and(|end| end == "py").then(in_python).transpose()?;
        let launcher = Launcher { file: file.to_owned(), timeout: sources.timeout, python };
        let (process, about) = launcher.start()?;
        Ok(Self { about, process: Some(process).into(), hangs: Cell::new(0), launcher })
    }

    pub fn file(&self) -> &Path {
        &self.launcher.file
    }

    pub fn check(
        &self,
        tables: &Tables,
        supplier: &dyn Supplier,
        options: &[Setting],
        gpu: Option<usize>,
    ) -> Result<Outcome, String> {
        let mut process = match self.process.take() {
            Some(process) => process,
            None if self.hangs.get() >= MOST_HANGS => return Err("it was left out, since it keeps hanging".into()),
            None => match self.launcher.start() {
                Ok((process, _)) => process,
                Err(Unloaded::Refused(how) | Unloaded::Failed(how)) => return Err(how),
            },
        };
        let asked =
            ToPlugin::Check { tables: Cow::Borrowed(tables).into(), options: self.about.in_effect(options), gpu };
        let mut call = Call { process: &mut process, tables, supplier, supply_failure: None };
        let reply = call.process.send(&asked).and_then(|()| call.serve());
        self.hangs.set(if let Err(Lost::Hung(_)) = reply { self.hangs.get() + 1 } else { 0 });
        match reply {
            Ok(FromPlugin::Done(mut outcome)) => {
                if let Some(cause) = call.supply_failure {
                    (outcome.supply_failure, outcome.failure) = (Some(cause), None);
                }
                self.process.replace(Some(process));
                Ok(self.about.vet(outcome, tables))
            }
            other => Err(other.map_or_else(|lost| lost, |_| out_of_turn()).to_string()),
        }
    }

    pub fn close(&self) -> Result<(), String> {
        self.process.take().map_or(Ok(()), Process::close).map_err(|lost| lost.to_string())
    }
}

/// One check, from the host's side.
struct Call<'a> {
    process: &'a mut Process,
    tables: &'a Tables,
    supplier: &'a dyn Supplier,
    supply_failure: Option<String>,
}

impl Call<'_> {
    /// Answers requests, and gives the first message that is none.
    fn serve(&mut self) -> Result<FromPlugin, Lost> {
        loop {
            match self.process.receive()? {
                FromPlugin::Read { tensor, first, count, as_floats } => {
                    let values = self.values(tensor, first, count, as_floats)?;
                    self.answer(values.map(ToPlugin::Values))?;
                }
                FromPlugin::Rows => self.rows()?,
                FromPlugin::Busy => {}
                other => return Ok(other),
            }
        }
    }

    fn answer(&mut self, answer: Result<ToPlugin, String>) -> Result<(), Lost> {
        self.process.send(&answer.unwrap_or_else(|cause| {
            self.supply_failure.get_or_insert(cause.clone());
            ToPlugin::Unavailable(cause)
        }))
    }

    fn values(&self, index: usize, first: u64, count: u64, as_floats: bool) -> Result<Result<Vec<u8>, String>, Lost> {
        let tensor =
            self.tables.readable(index).filter(|it| count <= MOST_ELEMENTS.min(it.numel().saturating_sub(first)));
        let tensor = tensor.ok_or_else(|| Lost::Garbled("a request for values that do not exist".to_owned()))?;
        if as_floats {
            let mut floats = vec![0.0; count as usize];
            return Ok(self
                .supplier
                .floats(index, first, &mut floats)
                .map(|()| bytemuck::cast_slice(&floats).to_vec()));
        }
        let mut bytes = vec![0; count as usize * tensor.dtype.size()];
        Ok(self.supplier.stored(index, first, &mut bytes).map(|()| bytes))
    }

    fn rows(&mut self) -> Result<(), Lost> {
        let (supplier, language) = (self.supplier, self.process.language);
        let (mut batch, mut wants_more) = (Vec::new(), Ok(true));
        let read = supplier.rows(&mut |row| {
            language.write_row(row, &mut batch);
            if batch.len() >= ROW_BYTES {
                wants_more = self.offer(take(&mut batch));
            }
            if let Ok(true) = wants_more { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        // One that stops early never learns of a later row that is bad.
        if wants_more? && self.offer(batch)? {
            self.answer(read.map(|()| ToPlugin::NoMoreRows))?;
        }
        Ok(())
    }

    fn offer(&mut self, rows: Vec<u8>) -> Result<bool, Lost> {
        self.process.send(&ToPlugin::Rows(rows))?;
        match self.serve()? {
            FromPlugin::More => Ok(true),
            FromPlugin::Stop => Ok(false),
            _ => Err(out_of_turn()),
        }
    }
}
