//! Input that is built to cost too much is refused by name.

use std::env::consts::DLL_SUFFIX;
use std::process::Command;

use zip::write::SimpleFileOptions;

use crate::harness::{Ran, Scratch};
use crate::support::{Py, dict, tensor, write_zip};

fn refuses_pickle(body: &[u8], limit: &str) {
    Scratch::new().write("a.pth", [b"\x80\x02", body, b"."].concat()).run("a.pth").fails(limit);
}

#[test]
fn deep_nesting() {
    refuses_pickle(
        &[b"]".repeat(100_000), b"a".repeat(99_999)].concat(),
        "nesting of its pickle is past the limit of 256",
    );
}

#[test]
fn a_huge_memo_index() {
    refuses_pickle(b"Nr\xff\xff\xff\xff", "limit of 512 MiB");
}

#[test]
fn shared_lists_that_double_at_each_level() {
    refuses_pickle(&[&b"]"[..], &b"2\x86".repeat(80)].concat(), "limit of 512 MiB");
}

#[test]
fn an_endless_run_of_opcodes() {
    refuses_pickle(&b"N0".repeat(8 << 20), "limit of 512 MiB");
}

#[test]
fn a_large_header_or_pickle() {
    let scratch = Scratch::new();
    let cases = [
        ([&200_000_000u64.to_le_bytes()[..], b"{\"a\""].concat(), "limit of 100 MB"),
        (b"\x80\x04X\0\0\0\x11\xff\xff".to_vec(), "limit of 256 MiB"),
    ];
    for (start, limit) in cases {
        scratch.write("a.pth", start);
        std::fs::File::options().write(true).open(scratch.path("a.pth")).unwrap().set_len(1 << 30).unwrap();
        scratch.run("a.pth").fails(limit);
    }
}

#[test]
fn views_that_multiply_their_storage() {
    let view =
        |shape: &[u64], strides: &[u64]| Py::View(tensor(&[40_000], &[1.0]), 0, shape.to_vec(), strides.to_vec());
    let scratch = Scratch::new();
    scratch.pth("a.pth", &view(&[1 << 30, 1 << 30], &[0, 0])).run("a.pth").fails("limit of 2^32 elements");
    scratch.pth("a.pth", &view(&[20_000, 20_000], &[1, 1])).run("a.pth").fails("64 times the file's size");
    scratch.pth("a.pth", &view(&[1 << 62, 1 << 62], &[1, 1])).json("a.pth").finds(&["error integrity/malformed"]);
    scratch
        .pth("a.pth", &view(&[40_001], &[1]))
        .json("a.pth")
        .finds(&["error integrity/malformed"])
        .says("reaches past");
}

#[test]
fn an_entry_that_inflates_a_thousandfold() {
    let scratch = Scratch::new();
    let options = SimpleFileOptions::default().compression_method(zip::CompressionMethod::Deflated);
    write_zip(&scratch.path("a.pth"), &tensor(&[80 << 20], &[0.0; 1 << 16]).into(), options);
    scratch.run("a.pth").fails("64 times the file's size");
}

#[test]
fn configs_that_expand() {
    let doubling = |line: fn(usize) -> String| (1..60).map(line).collect::<String>();
    let scratch = Scratch::new();
    scratch.write("a.yaml", format!("a0: &a0 [x]\n{}", doubling(|n| format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1))));
    scratch.write("a.py", format!("a0 = 1\n{}", doubling(|n| format!("a{n} = [a{0}, a{0}]\n", n - 1))));
    scratch.write("a.sh", format!("a0=x\n{}", doubling(|n| format!("a{n}=$a{0}$a{0}\n", n - 1))));
    ["a.yaml", "a.py", "a.sh"]
        .iter()
        .for_each(|config| scratch.run(&format!("@healthy.pth --config {config}")).fails("limit of 4 MiB"));
    for config in ["deep.json", "deep.yaml", "deep.toml", "deep.py"] {
        let start = if config.ends_with("toml") || config.ends_with("py") { "a = " } else { "" };
        scratch
            .write(config, format!("{start}{}", "[".repeat(200_000)))
            .run(&format!("@healthy.pth --config {config}"))
            .fails(config);
    }
}

#[test]
fn long_names_that_are_used_again_and_again() {
    let long = |count: usize| [b"X", &(count as u32).to_le_bytes()[..], &b"a".repeat(count)].concat();
    refuses_pickle(&[long(2000), long(1), b"\x93".to_vec()].concat(), "limit of 1024 bytes");
    refuses_pickle(&[b"}", &long(1 << 20)[..], b"(", &b"N".repeat(1000), b"ls"].concat(), "limit of 512 MiB");
}

#[test]
fn one_optimizer_state_that_is_listed_for_every_parameter() {
    let many = |item: &[u8]| Py::Raw([b"(", &item.repeat(200_000)[..], b"l"].concat());
    let groups = Py::List(vec![dict([("params", many(b"K\0"))])]);
    let state = dict([(0, dict([("exp_avg", tensor(&[2], &[1.0]).into()), ("other", many(b"N"))]))]);
    Scratch::new().pth("a.pth", &dict([("state", state), ("param_groups", groups)])).json("a.pth").finds(&[]);
}

#[test]
fn a_named_pipe_is_refused_wherever_a_path_goes() {
    let scratch = Scratch::new();
    let pipe = format!("pipes/libaudit_plugin_a{DLL_SUFFIX}");
    assert!(Command::new("mkfifo").arg(scratch.path(&pipe)).status().unwrap().success());
    for line in
        ["@lora-run --plugin", "@lora-run --plugin-dir", "@lora-run --data", "inspect --data", "diff @healthy.pth"]
    {
        scratch.run(&format!("{line} {pipe}")).fails(&pipe);
    }
    scratch.run("@lora-run --plugin-dir pipes").fails("not a regular file");
}

#[test]
fn an_expanded_view_is_drawn_and_compared_by_its_stored_values() {
    let save = |values: &[f32], strides: [u64; 2]| {
        dict([("fc.weight", Py::View(tensor(&[1 << 16], values), 0, vec![1 << 16; 2], strides.to_vec()))])
    };
    let scratch = Scratch::new();
    scratch.pth("a.pth", &save(&[1.0, 1e-9], [1, 0])).pth("b.pth", &save(&[3.0, 1e-9], [1, 0]));
    scratch.run("a.pth --format html").says("<h1>Passed").says("2,147,483,648");
    let compared = &scratch.json("diff a.pth b.pth").list("tensors")[0];
    assert_eq!(compared["changed"], 1u64 << 31);
    assert_eq!(compared["distance"], 2f64.powi(33).sqrt());
    scratch.pth("c.pth", &save(&[1.0], [0, 1])).run("diff a.pth c.pth").fails("limit of 2^26 elements");
}

#[test]
fn what_would_outgrow_a_ulimit_is_refused_before_it_starts() {
    let scratch = Scratch::new();
    let capped = |line: &str| {
        let audit = scratch.command(line);
        let mut shell = Command::new("sh");
        shell.args(["-c", "ulimit -v 1000000; exec \"$@\"", "sh"]).arg(audit.get_program()).args(audit.get_args());
        Ran::of(shell.current_dir(scratch.path("")).env("RAYON_NUM_THREADS", "2"))
    };
    let tensors: Vec<_> = (0..400_000).map(|at| (at.to_string(), tensor(&[1], &[0.1]))).collect();
    scratch.safetensors("a.safetensors", &tensors);
    capped("inspect a.safetensors").fails("is available");
    capped("diff a.safetensors a.safetensors").fails("is available");
    let replay = "replay @tiny-llama --data @train.jsonl --device cpu";
    assert_eq!(capped(replay).code, 0);
    capped(&format!("{replay} --set batch_size=100000")).fails("is available");
}
