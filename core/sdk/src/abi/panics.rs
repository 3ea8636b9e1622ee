//! Turns a plugin's panics into failures of its check.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

/// The last panic of each thread, with its place. Only a shared library's hook fills it.
static PANICS: Mutex<Vec<(ThreadId, String)>> = Mutex::new(Vec::new());

fn panics() -> MutexGuard<'static, Vec<(ThreadId, String)>> {
    PANICS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Records panics for the host to report. They are printed only on request, or where they cannot be caught.
pub fn install_hook() {
    let print = std::panic::take_hook();
    let is_wanted = cfg!(panic = "abort") || std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0");
    std::panic::set_hook(Box::new(move |panic| {
        let place = panic.location().map(|place| format!(" ({place})")).unwrap_or_default();
        let (thread, mut panics) = (thread::current().id(), panics());
        panics.retain(|(earlier, _)| *earlier != thread);
        panics.push((thread, format!("{}{place}", panic.payload_as_str().unwrap_or("no message"))));
        if is_wanted {
            print(panic);
        }
    }));
}

/// Runs a check. A panic on a thread that it started fails it too, even if nobody joined that thread.
pub fn contain(check: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
    let outcome = catch_unwind(AssertUnwindSafe(check));
    let (own, others): (Vec<_>, Vec<_>) = panics().drain(..).partition(|(thread, _)| *thread == thread::current().id());
    if let Some((_, said)) = others.first() {
        return Err(format!("one of its threads panicked: {said}"));
    }
    outcome.unwrap_or_else(|panic| {
        let said = own.first().map(|(_, said)| said).or(panic.downcast_ref::<String>()).map(String::as_str);
        Err(format!("it panicked: {}", said.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")))
    })
}
