use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use ckpt_audit_engine::Progress;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::render::printable;

/// Work that ends sooner shows no bar.
const PATIENCE: Duration = Duration::from_millis(400);

/// A bar on stderr, if that is a terminal. It is erased when dropped.
pub struct Bar {
    bar: ProgressBar,
    created: Instant,
    is_shown: AtomicBool,
}

impl Bar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{bar:24} {percent:>3}%  {decimal_bytes_per_sec:>12}  {wide_msg}");
        let bar = ProgressBar::hidden().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { bar, created: Instant::now(), is_shown: AtomicBool::new(false) }
    }
}

impl Progress for Bar {
    fn start(&self, task: &str, total: u64) {
        self.bar.reset();
        self.bar.set_length(total);
        self.bar.set_message(printable(task));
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
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
