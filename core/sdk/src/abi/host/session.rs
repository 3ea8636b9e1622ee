//! Calls a plugin's check, and answers what it asks of the host.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::{ControlFlow, Range};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ThreadId};

use super::Handle;
use crate::abi::encode::Arena;
use crate::abi::raw::*;
use crate::abi::{Tables, decode};
use crate::{Finding, Row, Value};

const CHUNK_ELEMENTS: u64 = 1 << 18;
const CHUNK_ALIGNMENT: usize = 64;

/// Where a plugin's requests for values go. An error is a message for the user.
pub trait Supplier {
    /// Fills `out` with elements from `first` on, as little-endian bytes of the stored dtype.
    fn stored(&self, tensor: usize, first: u64, out: &mut [u8]) -> Result<(), String>;
    /// Fills `out` with elements from `first` on.
    fn floats(&self, tensor: usize, first: u64, out: &mut [f32]) -> Result<(), String>;
    fn rows(&self, visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Result<(), String>;

    /// The `CUstream` of a run on a CUDA device, or null. It is asked for once before each plugin runs.
    fn cuda_stream(&self) -> *mut c_void {
        std::ptr::null_mut()
    }

    /// Gives `visit` the first element, the count and the device address of each chunk, until it returns false.
    fn device_chunks(
        &self,
        _tensor: usize,
        _elements: Range<u64>,
        _as_floats: bool,
        _visit: &mut dyn FnMut(u64, u64, u64) -> bool,
    ) -> Result<(), String> {
        Err("this run has no CUDA device".to_owned())
    }
}

/// What one call of a plugin produced. Every finding names one of its rules, and places that exist.
#[derive(Debug, Default)]
#[cfg_attr(feature = "host", derive(serde::Serialize, serde::Deserialize))]
pub struct Outcome {
    pub findings: Vec<Finding>,
    /// Rule and reason; an empty rule stands for the whole plugin.
    pub skipped: Vec<(String, String)>,
    /// Likewise, what had nothing to look at.
    pub inapplicable: Vec<(String, String)>,
    /// Why the plugin failed, if the fault is its own.
    pub failure: Option<String>,
    /// Why the host could not supply what the plugin asked for.
    pub supply_failure: Option<String>,
}

/// One checkpoint, ready for any number of plugins.
pub struct Session<'a> {
    tables: &'a Tables,
    supplier: &'a dyn Supplier,
}

impl<'a> Session<'a> {
    pub fn new(tables: &'a Tables, supplier: &'a dyn Supplier) -> Self {
        Self { tables, supplier }
    }

    /// `options` holds a rule, one of its options and a value. One that the plugin does not accept is left out.
    pub fn check(&self, plugin: &Handle, options: &[(String, String, Value)]) -> Outcome {
        let in_effect = plugin.about.in_effect(options);
        let mut arena = Arena::default();
        let call = Call {
            session: self,
            options: in_effect
                .iter()
                .map(|(rule, name, value)| (rule.as_str(), name.as_str(), arena.value(value)))
                .collect(),
            cuda_stream: self.supplier.cuda_stream(),
            thread: thread::current().id(),
            strayed: AtomicBool::new(false),
            outcome: RefCell::default(),
        };
        let run = AuditRun {
            context: (&raw const call).cast_mut().cast(),
            cuda_stream: call.cuda_stream,
            option: Some(option),
            read: Some(read),
            rows: Some(rows),
            report: Some(report),
            skip: Some(skip),
            inapplicable: Some(inapplicable),
            fail: Some(fail),
            ..if plugin.linked_check.is_some() { AuditRun::default() } else { arena.run(self.tables) }
        };
        let status = match plugin.linked_check {
            Some(check) => check(run, self.tables),
            // SAFETY: the handle vouches for the function, and all that `run` points to outlives the call.
            None => unsafe { (plugin.check)(&run) },
        };
        if call.strayed.load(Ordering::Relaxed) {
            call.blame("it called the host from a thread of its own".to_owned());
        }
        if status != 0 {
            call.blame(format!("its check returned {status}"));
        }
        plugin.about.vet(call.outcome.into_inner(), self.tables)
    }
}

/// The context behind the functions of an `AuditRun`.
struct Call<'a> {
    session: &'a Session<'a>,
    /// Rule, option and the value in effect.
    options: Vec<(&'a str, &'a str, AuditValue)>,
    cuda_stream: *mut c_void,
    thread: ThreadId,
    /// Whether another thread called. It may touch no other field that changes.
    strayed: AtomicBool,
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
        let Some(tensor) = self.session.tables.readable(request.tensor) else {
            return self.blame(format!("it asked for tensor #{}, which does not exist", request.tensor));
        };
        let Some(end) = request.first.checked_add(request.count).filter(|&end| end <= tensor.numel()) else {
            return self.blame(format!("it asked for elements past the end of {}", tensor.name));
        };
        let (supplier, index, elements) = (self.session.supplier, request.tensor, request.first..end);
        let as_floats = request.encoding == ENCODING_FLOAT32;
        let width = if as_floats { size_of::<f32>() } else { tensor.dtype.size() };
        let mut pass = |first, count, data, stream| {
            let bytes = count * width as u64;
            visit(&AuditChunk { size: size_of::<AuditChunk>(), first, count, data, bytes, stream })
        };
        let mut on_host = |first, count, data| pass(first, count, data, std::ptr::null_mut());
        self.status(match (request.memory, request.encoding) {
            (MEMORY_HOST, ENCODING_STORED) => {
                stream(elements, width, |first, out| supplier.stored(index, first, out), &mut on_host)
            }
            (MEMORY_HOST, ENCODING_FLOAT32) => {
                stream(elements, 1, |first, out| supplier.floats(index, first, out), &mut on_host)
            }
            (MEMORY_CUDA, _) if self.cuda_stream.is_null() => {
                return self.blame("it needs a CUDA device; add --device cuda".to_owned());
            }
            (MEMORY_CUDA, ENCODING_STORED | ENCODING_FLOAT32) => {
                supplier.device_chunks(index, elements, as_floats, &mut |first, count, address| {
                    pass(first, count, std::ptr::without_provenance(address as usize), self.cuda_stream)
                })
            }
            _ => return self.blame("it asked for an encoding or memory that this audit lacks".to_owned()),
        })
    }

    fn option(&self, rule: &str, name: &str) -> Option<&AuditValue> {
        let found = self.options.iter().find(|(of, option, _)| (*of, *option) == (rule, name));
        if found.is_none() {
            self.blame(format!("it asked for the option {name:?}, which its rule {rule:?} does not declare"));
        }
        found.map(|(.., value)| value)
    }
}

/// Passes `elements` to `visit` through one aligned buffer, in which an element takes `width` slots.
fn stream<T: Copy + Default>(
    elements: Range<u64>,
    width: usize,
    fill: impl Fn(u64, &mut [T]) -> Result<(), String>,
    visit: &mut dyn FnMut(u64, u64, *const c_void) -> bool,
) -> Result<(), String> {
    let most = (elements.end - elements.start).min(CHUNK_ELEMENTS) as usize;
    let mut buffer = vec![T::default(); most * width + CHUNK_ALIGNMENT];
    let aligned = buffer.as_ptr().addr().wrapping_neg() % CHUNK_ALIGNMENT / size_of::<T>();
    for first in elements.clone().step_by(CHUNK_ELEMENTS as usize) {
        let count = (elements.end - first).min(CHUNK_ELEMENTS);
        let out = &mut buffer[aligned..][..count as usize * width];
        fill(first, out)?;
        if !visit(first, count, out.as_ptr().cast()) {
            break;
        }
    }
    Ok(())
}

// SAFETY, for each function below: `context` is the `Call` of the running check, and the plugin's own pointers are
// valid until the function returns.

/// The call, unless this is another thread than the one that it runs on.
unsafe fn enter<'a>(context: *mut c_void) -> Option<&'a Call<'a>> {
    let call = unsafe { &*context.cast::<Call>() };
    let is_stray = thread::current().id() != call.thread;
    call.strayed.fetch_or(is_stray, Ordering::Relaxed);
    (!is_stray).then_some(call)
}

unsafe extern "C" fn option(context: *mut c_void, rule: AuditText, name: AuditText) -> *const AuditValue {
    // Zeros are a null value, so that a plugin need not test the pointer.
    const NULL: &AuditValue = &unsafe { std::mem::zeroed() };
    unsafe { enter(context).and_then(|call| call.option(&decode::text(rule), &decode::text(name))) }.unwrap_or(NULL)
}

unsafe extern "C" fn read(
    context: *mut c_void,
    request: *const AuditRead,
    visit: Option<Visit<AuditChunk>>,
    user: *mut c_void,
) -> i32 {
    let (Some(call), request) = (unsafe { (enter(context), decode::sized(request)) }) else { return 1 };
    match visit {
        _ if request.size == 0 => call.blame("it did not set the size of its AuditRead".to_owned()),
        Some(visit) => call.read(&request, &mut |chunk| unsafe { visit(user, chunk) } == 0),
        None => call.blame("it passed no callback to read".to_owned()),
    }
}

unsafe extern "C" fn rows(context: *mut c_void, visit: Option<Visit<AuditRow>>, user: *mut c_void) -> i32 {
    let Some(call) = (unsafe { enter(context) }) else { return 1 };
    let Some(visit) = visit else { return call.blame("it passed no callback to rows".to_owned()) };
    call.status(call.session.supplier.rows(&mut |row| match unsafe { visit(user, &Arena::default().row(row)) } {
        0 => ControlFlow::Continue(()),
        _ => ControlFlow::Break(()),
    }))
}

unsafe extern "C" fn report(context: *mut c_void, finding: *const AuditFinding) {
    match unsafe { (enter(context), decode::sized(finding)) } {
        (Some(call), AuditFinding { size: 0, .. }) => {
            call.blame("it did not set the size of its AuditFinding".to_owned());
        }
        (Some(call), finding) => call.outcome.borrow_mut().findings.push(unsafe { decode::finding(&finding) }),
        (None, _) => {}
    }
}

unsafe extern "C" fn skip(context: *mut c_void, rule: AuditText, reason: AuditText) {
    if let Some(call) = unsafe { enter(context) } {
        call.outcome.borrow_mut().skipped.push(unsafe { (decode::text(rule), decode::text(reason)) });
    }
}

unsafe extern "C" fn inapplicable(context: *mut c_void, rule: AuditText, reason: AuditText) {
    if let Some(call) = unsafe { enter(context) } {
        call.outcome.borrow_mut().inapplicable.push(unsafe { (decode::text(rule), decode::text(reason)) });
    }
}

unsafe extern "C" fn fail(context: *mut c_void, reason: AuditText) {
    if let Some(call) = unsafe { enter(context) } {
        call.blame(unsafe { decode::text(reason) });
    }
}
