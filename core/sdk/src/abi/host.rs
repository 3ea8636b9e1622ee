//! The application's end: calls a plugin through its C description, whether linked in or loaded.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::{ControlFlow, Range};

use super::encode::Arena;
use super::raw::*;
use super::{Descriptor, Tables, decode};
use crate::{Finding, Plugin, Row};

pub const ENTRY_SYMBOL: &str = "audit_plugin_entry";
pub type Entry = unsafe extern "C" fn() -> *const AuditPlugin;

const CHUNK_ELEMENTS: u64 = 1 << 18;
const CHUNK_ALIGNMENT: usize = 64;

/// Where a plugin's requests for values go. An error is a message for the user.
pub trait Supplier {
    /// Fills `out` with elements from `first` on, as little-endian bytes of the stored dtype.
    fn stored(&self, tensor: usize, first: u64, out: &mut [u8]) -> Result<(), String>;
    /// Fills `out` with elements from `first` on.
    fn floats(&self, tensor: usize, first: u64, out: &mut [f32]) -> Result<(), String>;
    fn rows(&self, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String>;
}

#[derive(Clone, Debug)]
pub struct RuleInfo {
    pub name: String,
    pub summary: String,
    pub explanation: String,
    pub symptom: bool,
}

/// A plugin whose description has been checked.
#[derive(Clone, Debug)]
pub struct Handle {
    pub name: String,
    pub version: String,
    pub summary: String,
    pub abi: (u32, u32),
    pub rules: Vec<RuleInfo>,
    check: unsafe extern "C" fn(*const AuditRun) -> i32,
}

/// What one call of a plugin produced. Every finding names one of its rules, and places that exist.
#[derive(Debug, Default)]
pub struct Outcome {
    pub findings: Vec<Finding>,
    /// Rule and reason; an empty rule stands for the whole plugin.
    pub skipped: Vec<(String, String)>,
    /// Why the plugin failed, if the fault is its own.
    pub failure: Option<String>,
    /// Why the host could not supply what the plugin asked for.
    pub supply_failure: Option<String>,
}

impl Handle {
    pub fn linked<P: Plugin>() -> Result<Self, String> {
        // SAFETY: the SDK built this description, and it is never freed.
        unsafe { Self::from_description(Descriptor::of::<P>().as_ptr()) }
    }

    /// # Safety
    /// `pointer` is null or a description that keeps the contract of `audit_plugin.h`, in a library that stays loaded.
    pub unsafe fn from_description(pointer: *const AuditPlugin) -> Result<Self, String> {
        if pointer.is_null() {
            return Err(format!("{ENTRY_SYMBOL} returned no description"));
        }
        // SAFETY: the caller's promise. Only the version is used before it is known to be ours.
        let raw = unsafe { decode::sized(pointer) };
        if raw.abi_major != ABI_MAJOR {
            let (major, minor) = (raw.abi_major, raw.abi_minor);
            return Err(format!("it was built for ABI {major}.{minor}, and this audit loads ABI {ABI_MAJOR}"));
        }
        // SAFETY: the caller's promise.
        let handle = unsafe {
            let rules = decode::each(raw.rules, raw.rule_count).map(|rule| RuleInfo {
                name: decode::text(rule.name),
                summary: decode::text(rule.summary),
                explanation: decode::text(rule.explanation),
                symptom: rule.symptom != 0,
            });
            Self {
                name: decode::text(raw.name),
                version: decode::text(raw.version),
                summary: decode::text(raw.summary),
                abi: (raw.abi_major, raw.abi_minor),
                rules: rules.collect(),
                check: raw.check.ok_or("its description has no check function")?,
            }
        };
        let is_plain = |name: &str| {
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        if let Some(name) = handle.rules.iter().map(|rule| &rule.name).chain([&handle.name]).find(|n| !is_plain(n)) {
            return Err(format!("the name {name:?} must be letters, digits, '-' and '_'"));
        }
        Ok(handle)
    }

    pub fn rule(&self, name: &str) -> Option<&RuleInfo> {
        self.rules.iter().find(|rule| rule.name == name)
    }
}

/// One checkpoint in C form, ready for any number of plugins.
pub struct Session<'a> {
    tables: &'a Tables,
    supplier: &'a dyn Supplier,
    run: AuditRun,
    _arena: Arena<'a>,
}

impl<'a> Session<'a> {
    pub fn new(tables: &'a Tables, supplier: &'a dyn Supplier) -> Self {
        let mut arena = Arena::default();
        Self { tables, supplier, run: arena.run(tables), _arena: arena }
    }

    pub fn check(&self, plugin: &Handle) -> Outcome {
        let call = Call { session: self, plugin, outcome: RefCell::default() };
        let run = AuditRun {
            context: (&raw const call).cast_mut().cast(),
            read: Some(read),
            rows: Some(rows),
            report: Some(report),
            skip: Some(skip),
            fail: Some(fail),
            ..self.run
        };
        // SAFETY: the handle vouches for the function, and all that `run` points to outlives the call.
        let status = unsafe { (plugin.check)(&run) };
        if status != 0 {
            call.blame(format!("its check returned {status}"));
        }
        call.outcome.into_inner()
    }
}

/// The context behind the functions of an `AuditRun`.
struct Call<'a> {
    session: &'a Session<'a>,
    plugin: &'a Handle,
    outcome: RefCell<Outcome>,
}

impl Call<'_> {
    /// Records the plugin's fault, unless an earlier failure explains it.
    fn blame(&self, reason: String) -> i32 {
        let mut outcome = self.outcome.borrow_mut();
        if outcome.supply_failure.is_none() {
            outcome.failure.get_or_insert(reason);
        }
        1
    }

    fn status(&self, supplied: Result<(), String>) -> i32 {
        let Err(reason) = supplied else { return 0 };
        self.outcome.borrow_mut().supply_failure.get_or_insert(reason);
        1
    }

    fn read(&self, request: &AuditRead, visit: &mut dyn FnMut(&AuditChunk) -> bool) -> i32 {
        let Some(tensor) = self.session.tables.tensors.get(request.tensor) else {
            return self.blame(format!("it asked for tensor #{}, which does not exist", request.tensor));
        };
        let Some(end) = request.first.checked_add(request.count).filter(|&end| end <= tensor.numel()) else {
            return self.blame(format!("it asked for elements past the end of {}", tensor.name));
        };
        let (supplier, index, elements) = (self.session.supplier, request.tensor, request.first..end);
        self.status(match (request.memory, request.encoding) {
            (MEMORY_HOST, ENCODING_STORED) => {
                stream(elements, tensor.dtype.size(), |first, out| supplier.stored(index, first, out), visit)
            }
            (MEMORY_HOST, ENCODING_FLOAT32) => {
                stream(elements, 1, |first, out| supplier.floats(index, first, out), visit)
            }
            (MEMORY_CUDA, _) => return self.blame("it needs a CUDA device, and this run is on the CPU".to_owned()),
            _ => return self.blame("it asked for an encoding or memory that this audit lacks".to_owned()),
        })
    }

    fn report(&self, finding: Finding) {
        let tables = self.session.tables;
        if self.plugin.rule(&finding.rule).is_none() {
            self.blame(format!("it reported the rule {:?}, which it does not declare", finding.rule));
        } else if finding.file.is_some_and(|file| file >= tables.files.len())
            || finding.tensors.iter().any(|&tensor| tensor >= tables.tensors.len())
        {
            self.blame(format!("its {} finding names a file or tensor that does not exist", finding.rule));
        } else {
            self.outcome.borrow_mut().findings.push(finding);
        }
    }
}

/// Passes `elements` to `visit` through one aligned buffer, in which an element takes `width` slots.
fn stream<T: Copy + Default>(
    elements: Range<u64>,
    width: usize,
    fill: impl Fn(u64, &mut [T]) -> Result<(), String>,
    visit: &mut dyn FnMut(&AuditChunk) -> bool,
) -> Result<(), String> {
    let most = (elements.end - elements.start).min(CHUNK_ELEMENTS) as usize;
    let mut buffer = vec![T::default(); most * width + CHUNK_ALIGNMENT];
    let aligned = buffer.as_ptr().addr().wrapping_neg() % CHUNK_ALIGNMENT / size_of::<T>();
    for first in elements.clone().step_by(CHUNK_ELEMENTS as usize) {
        let count = (elements.end - first).min(CHUNK_ELEMENTS);
        let out = &mut buffer[aligned..][..count as usize * width];
        fill(first, out)?;
        let data = out.as_ptr().cast();
        if !visit(&AuditChunk { size: size_of::<AuditChunk>(), first, count, data, ..AuditChunk::default() }) {
            break;
        }
    }
    Ok(())
}

// SAFETY, for each function below: `context` is the `Call` of the running check, and the plugin's own pointers are
// valid until the function returns.

unsafe extern "C" fn read(
    context: *mut c_void,
    request: *const AuditRead,
    visit: Option<Visit<AuditChunk>>,
    user: *mut c_void,
) -> i32 {
    let (call, request) = unsafe { (&*context.cast::<Call>(), decode::sized(request)) };
    let Some(visit) = visit else { return call.blame("it passed no callback to read".to_owned()) };
    call.read(&request, &mut |chunk| unsafe { visit(user, chunk) } == 0)
}

unsafe extern "C" fn rows(context: *mut c_void, visit: Option<Visit<AuditRow>>, user: *mut c_void) -> i32 {
    let call = unsafe { &*context.cast::<Call>() };
    let Some(visit) = visit else { return call.blame("it passed no callback to rows".to_owned()) };
    call.status(call.session.supplier.rows(&mut |row| match unsafe { visit(user, &Arena::default().row(row)) } {
        0 => ControlFlow::Continue(()),
        _ => ControlFlow::Break(()),
    }))
}

unsafe extern "C" fn report(context: *mut c_void, finding: *const AuditFinding) {
    unsafe { (*context.cast::<Call>()).report(decode::finding(&decode::sized(finding))) }
}

unsafe extern "C" fn skip(context: *mut c_void, rule: AuditText, reason: AuditText) {
    unsafe { (*context.cast::<Call>()).outcome.borrow_mut().skipped.push((decode::text(rule), decode::text(reason))) }
}

unsafe extern "C" fn fail(context: *mut c_void, reason: AuditText) {
    unsafe { (*context.cast::<Call>()).blame(decode::text(reason)) };
}
