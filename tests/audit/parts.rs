//! One scan in several parts.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, PermissionsExt};

use ckpt_audit_sdk::Dtype;

use crate::harness::{Ran, Scratch};
use crate::stacks::stack;
use crate::support::{Py, dict, tensor, weight};

/// Gives how many bytes each part was to read.
fn scan(scratch: &Scratch, line: &str, count: u64) -> Vec<u64> {
    let part = |index| {
        scratch.json(&format!("{line} --part {index}/{count} --parts parts")).report()["bytes"].as_u64().unwrap()
    };
    (0..count).map(part).collect()
}

#[track_caller]
fn joins_alike(scratch: &Scratch, line: &str, count: u64) -> Ran {
    _ = fs::remove_dir_all(scratch.path("parts"));
    let shares = scan(scratch, line, count);
    assert!(shares.iter().max().unwrap() - shares.iter().min().unwrap() <= 1);
    let (alone, joined) = (scratch.json(line), scratch.json(&format!("{line} --parts parts")));
    assert_eq!((joined.code, &joined.stdout), (alone.code, &alone.stdout), "{}", joined.stderr);
    joined
}

#[test]
fn the_join_is_the_report_of_one_machine() {
    let scratch = Scratch::new();
    for (line, count) in [
        ("@broken.pth", 1),
        ("@half-adamw --config @half-adamw/train.sh --data @train.jsonl", 3),
        ("@healthy-run @tiny-llama --base @tiny-llama", 2),
        (&format!("@{} @{}", stack("zero3"), stack("megatron")), 5),
        (&format!("@{}", stack("single/weights.npz")), 40),
    ] {
        joins_alike(&scratch, line, count);
    }
}

#[test]
fn a_tensor_and_a_checksum_that_span_parts_add_up() {
    let mut pattern = weight(&[5003]).pattern;
    pattern[77] = 1e12;
    let strided = Py::View(weight(&[9_000_000]).to(Dtype::BF16), 5, vec![2999, 1000], vec![3000, 2]);
    let scratch = Scratch::new();
    scratch.pth("a.pth", &dict([("a.weight", tensor(&[11_000_000], &pattern).into()), ("b.weight", strided)]));
    joins_alike(&scratch, "a.pth", 4).says("huge-value");
    File::options()
        .write(true)
        .open(scratch.path("a.pth"))
        .unwrap()
        .write_at(&f32::NAN.to_le_bytes().repeat(2), 30 << 20)
        .unwrap();
    joins_alike(&scratch, "a.pth", 3).says("integrity/checksum");
}

#[test]
fn a_part_that_is_missing_stale_damaged_or_of_another_save_is_refused() {
    let scratch = Scratch::new();
    let join = |save: &str| scratch.run(&format!("{save} --parts parts"));
    scratch.copy("healthy-run", "a").copy("healthy-run", "b");
    join("a").fails("no part is there");
    scan(&scratch, "a", 3);
    assert_eq!(join(scratch.path("a").to_str().unwrap()).code, 0);
    join("b").fails("of another save");
    join("a/optimizer.pt").fails("part 0/3 is");

    let (path, name) = (scratch.path("parts/00001-of-00003.audit-part"), "parts/00001-of-00003.audit-part");
    let whole = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    join("a").fails("part 1/3 is missing");
    for bad in [whole[..whole.len() / 2].to_vec(), [&whole[..60], b"AAAA", &whole[64..]].concat()] {
        scratch.write(name, bad).run("a --parts parts").fails("cut short or damaged");
    }
    scratch.write(name, whole).run("a --part 0/2 --parts parts");
    join("a").fails("parts out of 2 and parts out of 3");
    fs::remove_file(scratch.path("parts/00000-of-00002.audit-part")).unwrap();

    // The same size, and the time put back.
    let file = File::options().write(true).open(scratch.path("a/model.safetensors")).unwrap();
    let before = file.metadata().unwrap();
    file.write_at(&f32::NAN.to_le_bytes(), before.len() - 4).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
    join("a").fails("is stale");
}

#[test]
fn a_part_judges_nothing_and_needs_its_folder() {
    let scratch = Scratch::new();
    assert_eq!(scratch.run("@broken.pth --part 0/1 --parts parts").says("Nothing is judged").code, 0);
    scratch.run("absent --part 0/1 --parts parts").fails("absent");
    scratch.run("@broken.pth --part 0/2").fails("--parts");
    scratch.run("@broken.pth --part 2/2 --parts parts").fails("from 0");
    scratch.run("--latest inspect @broken.pth").fails("are for `audit PATH`");
}

#[test]
fn a_slurm_worker_that_is_lost_is_replaced_a_few_times() {
    let scratch = Scratch::new();
    let srun = |lose: &str| {
        let script = format!(
            "#!/bin/sh\nwhile [ \"${{1#--}}\" != \"$1\" ]; do shift; done\n{lose}\necho prologue; cd /; exec \"$@\"\n"
        );
        scratch.write("bin/srun", script);
        fs::set_permissions(scratch.path("bin/srun"), fs::Permissions::from_mode(0o755)).unwrap();
    };
    let line = "run --cluster slurm --workers 3";
    scratch.copy("half-adamw", "run").run(line).fails("cannot run srun");
    srun("[ $2 != --part=1/3 ] || [ -e lost ] || { : > lost; kill -9 $$; }");
    assert_eq!(scratch.json(line).stdout, scratch.json("run").stdout);
    assert!(scratch.path("lost").exists());
    assert_eq!(scratch.json(&format!("{line} --latest")).stdout, scratch.json("run --latest").stdout);
    srun("echo 'srun: error: Node failure' >&2; exit 1");
    scratch.run(line).fails("failed 4 times: srun: error: Node failure");
}
