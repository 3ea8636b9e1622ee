//! Runs the command as if it had been typed: it keeps the terminal, and gets the signals that are sent to audit.

use std::fs;
use std::io;
use std::process::{Command, ExitStatus};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithOrigin;

const PAUSE: Duration = Duration::from_millis(50);
/// How long a launcher has to clean up.
const GRACE: Duration = Duration::from_secs(10);
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];

/// Gives its status, and whether it was ended because `wants_end`.
pub fn run(command: &mut Command, wants_end: impl Fn() -> bool) -> io::Result<(ExitStatus, bool)> {
    // A handler would undo `nohup`, or a shell's shielding of a background job.
    let ignored = field_of("self", "SigIgn:").and_then(|mask| u64::from_str_radix(&mask, 16).ok()).unwrap_or(0);
    let heard =
        [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2].into_iter().filter(|it| ignored >> (it - 1) & 1 == 0);
    let mut signals = SignalsInfo::<WithOrigin>::new(heard)?;
    let mut child = command.spawn()?;
    let root = child.id() as i32;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok((status, false));
        }
        // What the terminal sends has no sender, and has reached the whole group already.
        for origin in signals.pending().filter(|origin| origin.process.is_some()) {
            // A shell passes nothing on, and a launcher does so itself.
            family(root, is_shell).into_iter().for_each(|process| send(process, origin.signal));
        }
        if wants_end() {
            let (all, began) = (family(root, |_| true), Instant::now());
            all.iter().for_each(|&process| send(process, SIGTERM));
            while all.iter().any(|&process| is_alive(process)) && began.elapsed() < GRACE {
                sleep(PAUSE);
            }
            all.iter().filter(|&&it| is_alive(it)).for_each(|&process| send(process, Signal::KILL.as_raw()));
            return Ok((child.wait()?, true));
        }
        sleep(PAUSE);
    }
}

fn send(process: i32, signal: i32) {
    _ = Pid::from_raw(process)
        .zip(Signal::from_named_raw(signal))
        .map(|(process, signal)| kill_process(process, signal));
}

/// The process and, parents first, the children of each that `goes_on`.
fn family(root: i32, goes_on: impl Fn(i32) -> bool) -> Vec<i32> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let numbers = processes.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok());
    let parents: Vec<(i32, i32)> = numbers.filter_map(|it| Some((it, field_of(it, "PPid:")?.parse().ok()?))).collect();
    let (mut found, mut at) = (vec![root], 0);
    while let Some(&process) = found.get(at) {
        if goes_on(process) {
            found.extend(parents.iter().filter(|(_, parent)| *parent == process).map(|(child, _)| child));
        }
        at += 1;
    }
    found
}

fn is_shell(process: i32) -> bool {
    let program = fs::read_link(format!("/proc/{process}/exe")).unwrap_or_default();
    SHELLS.iter().any(|shell| program.ends_with(shell))
}

fn is_alive(process: i32) -> bool {
    field_of(process, "State:").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

fn field_of(process: impl std::fmt::Display, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim().to_owned()))
}
