//! Whatever a plugin does wrong, the run names it and exits 2.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use super::{HEADER, compile};
use crate::harness::{Ran, Scratch};

/// Builds faulty.c with one of its macros defined, and gives the command line that loads it.
fn faulty(scratch: &Scratch, when: &str, statement: &str) -> String {
    let flags = [&format!("-DON_{when}={statement}"), "-Wno-infinite-recursion"];
    format!("@healthy.pth --plugin {}", compile(scratch, HEADER, include_str!("../../abi/faulty.c"), &flags))
}

fn run(when: &str, statement: &str) -> Ran {
    let scratch = Scratch::new();
    scratch.json(&faulty(&scratch, when, statement))
}

#[track_caller]
fn fails(when: &str, statement: &str, words: &[&str]) {
    let ran = run(when, statement);
    words.iter().for_each(|words| ran.fails(words));
}

#[test]
fn a_sound_plugin_leaves_the_exit_code_as_it_is() {
    let scratch = Scratch::new();
    let line = faulty(&scratch, "CHECK", "");
    scratch.json(&line).finds(&[]);
    assert_eq!(scratch.json(&format!("{line} @broken.pth")).code, 1);
    scratch.json(&format!("{line} absent.pth")).fails("absent.pth");
}

#[test]
fn a_library_that_is_no_plugin_is_refused() {
    let scratch = Scratch::new();
    let ran = scratch.run(&format!("@healthy.pth --plugin {}", compile(&scratch, HEADER, "int unrelated;", &[])));
    ["libaudit_plugin_probe", "does not export audit_plugin_entry"].iter().for_each(|words| ran.fails(words));
    scratch.write("text.so", "no library").run("@healthy.pth --plugin text.so").fails("cannot load the plugin text.so");
}

#[test]
fn a_function_that_no_library_has_is_named_at_once() {
    fails("THREAD", "void absent(void); absent()", &["cannot load the plugin libaudit_plugin_probe", "absent"]);
}

#[test]
fn a_bad_description_is_refused() {
    for (statement, words) in [
        ("return NULL", "returned no description"),
        ("plugin.size = 0", "has no size"),
        ("plugin.abi_major = 2", "built for ABI 2.0, and this audit loads ABI 1; upgrade"),
        ("plugin.abi_major = 0", "built for ABI 0.0"),
        ("plugin.check = NULL", "no check function"),
        ("plugin.name = TEXT(\"a/b\")", "the plugin name \"a/b\""),
        ("plugin.name = TEXT(\"read\")", "is reserved"),
        ("plugin.rule_count = 2", "declares the rule \"rule\" twice"),
        ("rule.size = 0", "its size is not set"),
        ("option.name = TEXT(\"severity\")", "is reserved"),
        ("option.default_value.kind = AUDIT_VALUE_MAP", "the default of its option limit"),
    ] {
        fails("ENTRY", statement, &["cannot load the plugin libaudit_plugin_probe", words]);
    }
}

#[test]
fn a_misuse_of_the_host_fails_the_check() {
    let read =
        |fields: &str| format!("AuditRead r = {{.size = sizeof r, {fields}}}; run->read(run->context, &r, ignore, 0)");
    let report = |fields: &str| format!("AuditFinding f = {{{fields}}}; run->report(run->context, &f)");
    for (statement, words) in [
        ("return 3".to_owned(), "its check returned 3"),
        ("run->fail(run->context, TEXT(\"no luck\"))".to_owned(), "no luck"),
        ("run->skip(run->context, TEXT(\"other\"), TEXT(\"\"))".to_owned(), "does not declare"),
        (
            "if (run->option(run->context, TEXT(\"rule\"), TEXT(\"other\"))->kind) abort()".to_owned(),
            "does not declare",
        ),
        (read(".tensor = 1000000"), "does not exist"),
        (read(".count = -1"), "past the end"),
        (read(".count = 1, .memory = AUDIT_MEMORY_CUDA"), "add --device cuda"),
        (report(".rule = TEXT(\"rule\")"), "did not set the size"),
        (report(".size = sizeof f, .rule = TEXT(\"other\")"), "does not declare"),
        (report(".size = sizeof f, .rule = TEXT(\"rule\"), .file = 99"), "does not exist"),
    ] {
        fails("CHECK", &statement, &["the plugin faulty failed", words]);
    }
    fails(
        "THREAD",
        "run->skip(run->context, TEXT(\"\"), TEXT(\"\"))",
        &["the plugin faulty failed", "a thread of its own"],
    );
}

#[test]
fn a_plugin_that_ends_the_process_is_named() {
    for (statement, how) in [
        ("*nowhere = 1", "SIGSEGV"),
        ("abort()", "SIGABRT"),
        // Rust's own handler turns an overflow of the main thread's stack into an abort.
        ("recurse()", "SIG"),
        ("exit(0)", "exited with code 0"),
        ("_exit(0)", "exited with code 0"),
        ("raise(SIGKILL)", "SIGKILL"),
    ] {
        fails("LOAD", statement, &["the plugin libaudit_plugin_probe", "while loading", how]);
        fails("CHECK", statement, &["the plugin faulty (libaudit_plugin_probe", how]);
        fails("THREAD", statement, &["the plugin faulty (libaudit_plugin_probe", how]);
    }
    fails("ENTRY", "plugin.rules = (void *)8", &["the plugin libaudit_plugin_probe", "while loading"]);
    fails("EXIT", "abort()", &["after the report", "libaudit_plugin_probe"]);
}

#[test]
fn a_destructor_cannot_turn_findings_into_a_pass() {
    let scratch = Scratch::new();
    scratch
        .json(&format!("{} @broken.pth", faulty(&scratch, "EXIT", "_exit(0)")))
        .finds(&["error nan-scan/non-finite"]);
}

#[test]
fn what_a_plugin_prints_stays_out_of_the_report() {
    for when in ["LOAD", "CHECK", "EXIT"] {
        assert_eq!(run(when, "printf(\"hello\")").finds(&[]).stderr, "hello");
    }
}

#[test]
fn killing_audit_ends_its_plugins_too() {
    let scratch = Scratch::new();
    let line = faulty(&scratch, "CHECK", "fputs(\"waiting\\n\", stderr); sleep(30); fputs(\"survived\", stderr)");
    let mut audit = scratch.command(&line).stderr(Stdio::piped()).spawn().unwrap();
    let (mut stderr, mut said) = (BufReader::new(audit.stderr.take().unwrap()), String::new());
    stderr.read_line(&mut said).unwrap();
    audit.kill().unwrap();
    audit.wait().unwrap();
    stderr.read_to_string(&mut said).unwrap();
    assert_eq!(said, "waiting\n");
}

#[test]
fn a_crash_or_a_hang_loses_nothing_else() {
    for (when, statement, how) in [
        ("CHECK", "if (run->tensor_count == 28) abort()", "SIGABRT"),
        ("CHECK", "if (run->tensor_count == 28 && fork() >= 0) for (;;) pause()", "no progress for 2 s"),
        ("LOAD", "abort()", "while loading"),
        ("LOAD", "for (;;) pause()", "no progress for 2 s"),
    ] {
        let scratch = Scratch::new();
        let line = faulty(&scratch, when, statement).replace("@healthy.pth", "@broken.pth @tiny-llama");
        let ran = scratch.json(&format!("{line} --plugin-timeout 2"));
        ran.says("nan-scan/non-finite").fails(how);
        let errors = ran.list("errors");
        assert_eq!((errors.len(), errors[0].to_string().contains("broken.pth")), (1, when == "CHECK"), "{errors:?}");
    }
}

#[test]
fn a_plugin_that_keeps_reading_is_not_stopped() {
    let read = "AuditRead r = {.size = sizeof r, .count = 1}; run->read(run->context, &r, ignore, 0)";
    let scratch = Scratch::new();
    let line = faulty(&scratch, "CHECK", &format!("for (int i = 0; i < 5; i++) {{ sleep(1); {read}; }}"));
    scratch.json(&format!("{line} --plugin-timeout 4")).finds(&[]);
}
