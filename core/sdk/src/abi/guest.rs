//! The plugin's end: turns a [`Plugin`] into a C description, and keeps its panics on this side.

use std::any::Any;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::encode::{Arena, text};
use super::raw::*;
use super::{Tables, decode, panics};
use crate::{DeviceChunk, Plugin, Report, Result, Row, Rule, Run, Tensor, Value};

/// A plugin's C description, which lives as long as the process.
pub struct Descriptor(*const AuditPlugin);

// SAFETY: the description and all that it points to are never written to or freed.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    pub fn of<P: Plugin>() -> Self {
        let arena = Box::leak(Box::new(Arena::default()));
        let rules = P::RULES.iter().map(|rule| describe(rule, arena)).collect();
        let plugin = AuditPlugin {
            size: size_of::<AuditPlugin>(),
            abi_major: ABI_MAJOR,
            abi_minor: ABI_MINOR,
            name: text(P::NAME),
            version: text(P::VERSION),
            summary: text(P::SUMMARY),
            rules: arena.pointers(rules),
            rule_count: P::RULES.len(),
            check: Some(check::<P>),
        };
        Self(arena.array(vec![plugin]))
    }

    /// For a shared library. It has a panic hook of its own.
    pub fn exported<P: Plugin>() -> Self {
        panics::install_hook();
        Self::of::<P>()
    }

    pub fn as_ptr(&self) -> *const AuditPlugin {
        self.0
    }
}

fn describe(rule: &Rule, arena: &mut Arena<'static>) -> AuditRule {
    let options = rule.options.iter().map(|option| option.parts()).map(|(name, summary, default)| AuditOption {
        size: size_of::<AuditOption>(),
        name: text(name),
        summary: text(summary),
        default_value: arena.value(Box::leak(Box::new(default))),
    });
    let options = options.collect();
    AuditRule {
        size: size_of::<AuditRule>(),
        name: text(rule.name),
        summary: text(rule.summary),
        explanation: text(rule.explanation),
        symptom: rule.symptom.into(),
        options: arena.pointers(options),
        option_count: rule.options.len(),
    }
}

unsafe extern "C" fn check<P: Plugin>(raw: *const AuditRun) -> i32 {
    // SAFETY: the host passes a run that is valid until this call returns.
    let run = unsafe { decode::sized(raw) };
    // SAFETY: as above.
    check_tables::<P>(run, &unsafe { decode::tables(&run) })
}

/// Of `run`, only the context and the functions are used, which the host vouches for until this returns.
pub(super) fn check_tables<P: Plugin>(run: AuditRun, tables: &Tables) -> i32 {
    let host = Connection { run, during_check: PhantomData };
    let mut report = Report::default();
    let outcome = panics::contain(|| P::check(&Run { tables, host }, &mut report).map_err(|error| error.to_string()));
    let failure = outcome.err();
    host.send(&report, failure.as_deref());
    failure.is_some().into()
}

/// The host's functions. Raw pointers keep it on the thread that called `check`.
#[derive(Clone, Copy)]
pub(crate) struct Connection<'host> {
    run: AuditRun,
    during_check: PhantomData<&'host ()>,
}

impl Connection<'_> {
    pub fn cuda_stream(&self) -> *mut c_void {
        self.run.cuda_stream
    }

    pub fn option(&self, rule: &str, name: &str) -> Value {
        // SAFETY: the host's own function, with its context, during `check`; it returns a value that is valid as long.
        let given = self.run.option.and_then(|get| unsafe { get(self.run.context, text(rule), text(name)).as_ref() });
        // SAFETY: as above.
        given.map_or(Value::Null, |value| unsafe { decode::value(value) })
    }

    pub fn read_floats(&self, tensor: &Tensor, elements: Range<u64>, visit: &mut dyn FnMut(u64, &[f32])) -> Result<()> {
        self.read(tensor, elements, (ENCODING_FLOAT32, MEMORY_HOST), &mut |chunk| {
            // SAFETY: a float32 chunk holds `count` aligned values until this callback returns.
            visit(chunk.first, unsafe { decode::slice(chunk.data.cast(), chunk.count as usize) });
        })
    }

    pub fn read_stored(&self, tensor: &Tensor, elements: Range<u64>, visit: &mut dyn FnMut(u64, &[u8])) -> Result<()> {
        self.read(tensor, elements, (ENCODING_STORED, MEMORY_HOST), &mut |chunk| {
            // SAFETY: a chunk holds `bytes` bytes until this callback returns.
            visit(chunk.first, unsafe { decode::slice(chunk.data.cast(), chunk.bytes as usize) });
        })
    }

    pub fn read_on_device(
        &self,
        tensor: &Tensor,
        elements: Range<u64>,
        encoding: u32,
        visit: &mut dyn FnMut(DeviceChunk),
    ) -> Result<()> {
        self.read(
            tensor,
            elements,
            (encoding, MEMORY_CUDA),
            &mut |&AuditChunk { first, count, data, stream, .. }| {
                visit(DeviceChunk { first, count, address: data.addr() as u64, stream });
            },
        )
    }

    fn read(
        &self,
        tensor: &Tensor,
        elements: Range<u64>,
        (encoding, memory): (u32, u32),
        visit: &mut dyn FnMut(&AuditChunk),
    ) -> Result<()> {
        let read = self.run.read.ok_or("this host cannot read tensors")?;
        let request = AuditRead {
            size: size_of::<AuditRead>(),
            tensor: tensor.index,
            first: elements.start,
            count: elements.end.saturating_sub(elements.start),
            encoding,
            memory,
        };
        // SAFETY: the host's own function, with its context, during `check`.
        match with_callback(visit, |visit, user| unsafe { read(self.run.context, &request, Some(visit), user) }) {
            0 => Ok(()),
            _ => Err(format!("could not read {}", tensor.name).into()),
        }
    }

    pub fn rows(&self, visit: &mut dyn FnMut(&Row)) -> Result<()> {
        let rows = self.run.rows.ok_or("this host cannot read data")?;
        let mut on_row = |raw: &AuditRow| {
            // SAFETY: the row is valid until this callback returns, and `visit` cannot keep it.
            let (sequences, fields) = unsafe {
                let sequences = decode::each(raw.sequences, raw.sequence_count).map(|raw| decode::sequence(&raw));
                (sequences.collect::<Vec<_>>(), decode::value(&raw.fields))
            };
            visit(&Row { number: raw.number, sequences: &sequences, fields: &fields });
        };
        // SAFETY: the host's own function, with its context, during `check`.
        match with_callback(&mut on_row, |visit, user| unsafe { rows(self.run.context, Some(visit), user) }) {
            0 => Ok(()),
            _ => Err("could not read the data".into()),
        }
    }

    fn send(&self, report: &Report, failure: Option<&str>) {
        let AuditRun {
            context,
            report: Some(add),
            skip: Some(skip),
            inapplicable: Some(inapplicable),
            fail: Some(fail),
            ..
        } = self.run
        else {
            return;
        };
        // SAFETY: the host's own functions, with its context; it copies what they are given before they return.
        unsafe {
            report.findings.iter().for_each(|finding| add(context, &Arena::default().finding(finding)));
            report.skipped.iter().for_each(|(rule, reason)| skip(context, text(rule), text(reason)));
            report.inapplicable.iter().for_each(|(rule, reason)| inapplicable(context, text(rule), text(reason)));
            failure.into_iter().for_each(|reason| fail(context, text(reason)));
        }
    }
}

/// Lends `visit` to a C function. A panic in it stops the iteration, and resumes once the host's frames are gone.
fn with_callback<T: Copy + Default>(visit: &mut dyn FnMut(&T), call: impl FnOnce(Visit<T>, *mut c_void) -> i32) -> i32 {
    struct State<'a, T> {
        visit: &'a mut dyn FnMut(&T),
        panic: Option<Box<dyn Any + Send>>,
    }

    unsafe extern "C" fn trampoline<T: Copy + Default>(user: *mut c_void, item: *const T) -> i32 {
        // SAFETY: `user` is the state below, which outlives `call`, and `item` is valid during this callback.
        let (state, item) = unsafe { (&mut *user.cast::<State<T>>(), decode::sized(item)) };
        state.panic = catch_unwind(AssertUnwindSafe(|| (state.visit)(&item))).err();
        state.panic.is_some().into()
    }

    let mut state = State { visit, panic: None };
    let status = call(trampoline::<T>, (&raw mut state).cast());
    state.panic.map_or(status, |panic| resume_unwind(panic))
}
