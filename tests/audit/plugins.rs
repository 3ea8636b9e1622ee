use std::env::consts::DLL_SUFFIX;
use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;

use ckpt_audit_sdk::abi::raw::LAYOUTS;
use ckpt_audit_sdk::{Dtype, Observed, Origin, Role, Severity, Side, Source};
use serde_json::json;

use crate::harness::{Ran, Scratch, audit};
use crate::support::tensor;

/// Where cargo put the first-party shared libraries, which this test depends on.
fn libraries() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().to_owned()
}

fn compile(scratch: &Scratch, source: &str, flags: &[&str]) -> String {
    let library = format!("libaudit_plugin_probe{DLL_SUFFIX}");
    let mut cc = Command::new("cc");
    cc.args([
        "-std=c11",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-shared",
        "-fPIC",
        "-I",
        concat!(env!("CARGO_MANIFEST_DIR"), "/core/sdk/include"),
    ]);
    let compiled =
        Ran::of(cc.args(flags).arg(scratch.write("a.c", source).path("a.c")).arg("-o").arg(scratch.path(&library)));
    assert_eq!(compiled.code, 0, "{}", compiled.stderr);
    library
}

#[test]
fn the_header_and_the_sdk_agree() {
    let mut source = "#include \"audit_plugin.h\"\n".to_owned();
    let mut require = |expression: String, value: usize| {
        writeln!(source, "_Static_assert({expression} == {value}, \"{expression}\");").unwrap()
    };
    for (name, size, fields) in LAYOUTS {
        require(format!("sizeof({name})"), *size);
        fields.iter().for_each(|(field, offset)| require(format!("offsetof({name}, {field})"), *offset));
    }
    macro_rules! require_codes {
        ($($enum:ident),*) => {$(
            for &variant in $enum::ALL {
                require(format!("AUDIT_{}_{variant}", stringify!($enum)).to_uppercase().replace('-', "_"), variant as usize);
            }
        )*};
    }
    require_codes!(Dtype, Role, Origin, Observed, Source, Side, Severity);
    compile(&Scratch::new(), &source, &[]);
}

#[test]
fn loaded_plugins_give_the_same_report_as_built_in_ones() {
    let scratch = Scratch::new();
    for line in [
        "@half-adamw/checkpoint-3 @half-lora @formats",
        "@int8-ppo/adapter",
        "@tiny-llama --data @kto/train.jsonl --config @kto/train.sh",
    ] {
        let loaded =
            Ran::of(scratch.command(line).args(["--format=json", "--no-builtin", "--plugin-dir"]).arg(libraries()));
        assert_eq!((loaded.code, loaded.stdout), (1, audit(line).stdout), "{}", loaded.stderr);
    }
}

#[test]
fn a_loaded_plugin_replaces_its_built_in() {
    let plugins =
        Ran::of(Scratch::new().command("plugins --format json").env("AUDIT_PLUGIN_PATH", libraries())).list("plugins");
    assert!(plugins.len() == 6 && plugins.iter().all(|plugin| plugin["library"].is_string()));
}

#[test]
fn a_plugin_in_c_reads_values_and_rows() {
    let scratch = Scratch::new();
    let library = compile(&scratch, include_str!("probe.c"), &[]);
    scratch
        .safetensors("a.safetensors", &[("w", tensor(&[600, 1000], &[1.0, 2.0]).to(Dtype::BF16))])
        .write("a.jsonl", "{\"input_ids\": [1, 2, 3]}");
    let ran = scratch.json(&format!("a.safetensors --data a.jsonl --no-builtin --plugin {library}"));
    let finding = &ran.finds(&["warning probe/totals"]).says("just because").list("findings")[0];
    assert_eq!((&finding["evidence"], &finding["change"]), (&json!({"sum": 899_999.0, "tokens": 3}), &json!({})));

    // Nothing is loaded from the working directory, and with no integrity plugin nothing reports a damaged file.
    scratch.json("a.safetensors").spares("probe");
    Ran::of(scratch.command("a.safetensors").env("AUDIT_PLUGIN_PATH", ".")).fails("relative path");
    scratch.write("empty.pth", "").run("empty.pth --no-builtin --plugin-dir .").fails("empty.pth: it is empty");
}

#[test]
fn a_faulty_plugin_is_named_and_fails_the_run() {
    let scratch = Scratch::new();
    let with = |source: &str, flags: &[&str]| {
        scratch.run(&format!("@healthy.pth --plugin {}", compile(&scratch, source, flags)))
    };
    with(include_str!("probe.c"), &["-DMAJOR=2"]).fails("built for ABI 2.0");
    with(include_str!("probe.c"), &["-DRULE=\"other\""]).fails("the plugin probe failed");
    with("int unrelated;", &[]).fails("does not export audit_plugin_entry");
    scratch.write("text.so", "no library").run("@healthy.pth --plugin text.so").fails("cannot load the plugin text.so");
}

#[test]
fn a_panic_stays_inside_its_plugin() {
    use ckpt_audit_sdk::abi::Tables;
    use ckpt_audit_sdk::abi::host::{Handle, Session, Supplier};
    use ckpt_audit_sdk::{Plugin, Report, Row, Rule, Run};

    struct Faulty;
    impl Plugin for Faulty {
        const NAME: &str = "faulty";
        const VERSION: &str = "1";
        const SUMMARY: &str = "";
        const RULES: &[Rule] = &[];

        fn check(run: &Run, _: &mut Report) -> ckpt_audit_sdk::Result<()> {
            run.chunks(&run.tensors()[0], 0..1, |_, _| panic!("inside a callback"))
        }
    }
    impl Supplier for Faulty {
        fn stored(&self, _: usize, _: u64, _: &mut [u8]) -> Result<(), String> {
            Ok(())
        }
        fn floats(&self, _: usize, _: u64, _: &mut [f32]) -> Result<(), String> {
            Ok(())
        }
        fn rows(&self, _: &mut dyn FnMut(&Row) -> std::ops::ControlFlow<()>) -> Result<(), String> {
            Ok(())
        }
    }
    let tables = Tables { tensors: vec![Default::default()], ..Tables::default() };
    let outcome = Session::new(&tables, &Faulty).check(&Handle::linked::<Faulty>().unwrap(), &[]);
    assert_eq!(outcome.failure.as_deref(), Some("it panicked: inside a callback"));
}
