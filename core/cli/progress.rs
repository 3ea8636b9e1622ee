use std::io::{IsTerminal, Write, stderr};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ckpt_audit_engine::Progress;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::render::printable;

/// Work that ends sooner shows no bar.
const PATIENCE: Duration = Duration::from_millis(400);

/// How often a replay says where it is when stderr is a log, in which a bar cannot be drawn.
const LOG_EVERY: Duration = Duration::from_secs(30);

/// A bar on stderr, if that is a terminal. It is erased when dropped.
pub struct Bar {
    bar: ProgressBar,
    created: Instant,
    is_shown: AtomicBool,
    logged: Mutex<Instant>,
}

impl Bar {
    pub fn new() -> Self {
        let now = Instant::now();
        Self { bar: ProgressBar::hidden(), created: now, is_shown: AtomicBool::new(false), logged: now.into() }
    }

    /// `pace` is the part of the template that says how fast the task goes.
    fn begin(&self, pace: &str, task: &str, total: u64) {
        let style = ProgressStyle::with_template(&["{bar:24} {percent:>3}%  ", pace, "  {wide_msg}"].concat());
        self.bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        self.bar.reset();
        self.bar.set_length(total);
        self.bar.set_message(printable(task));
    }
}

impl Progress for Bar {
    fn start(&self, task: &str, total: u64) {
        self.begin("{decimal_bytes_per_sec:>12}", task, total);
    }

    fn advance(&self, bytes: u64) {
        if !self.is_shown.load(Ordering::Relaxed)
            && self.created.elapsed() > PATIENCE
            && !self.is_shown.swap(true, Ordering::Relaxed)
        {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.inc(bytes);
    }

    fn stage(&self, task: &str, done: u64, total: u64) {
        if done == 0 {
            self.begin("{elapsed:>4}", task, total);
        }
        self.advance(done.saturating_sub(self.bar.position()));
        if let Ok(mut logged) = self.logged.lock()
            && logged.elapsed() > LOG_EVERY
            && !stderr().is_terminal()
        {
            *logged = Instant::now();
            let seconds = self.created.elapsed().as_secs();
            _ = writeln!(stderr(), "[{seconds} s] {}, {done} of {total}", printable(task));
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
