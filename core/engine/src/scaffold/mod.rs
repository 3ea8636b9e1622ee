//! Writes a new plugin with its test, and with all that it needs to build with no registry and no checkout.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::io::ErrorKind;
use std::path::Path;

use ckpt_audit_sdk::abi::host::Description;
use serde::Serialize;

use crate::Plugins;

const LONGEST_NAME: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Language {
    Rust,
    Python,
    C,
}

/// The paths and texts in it have blanks.
struct Template {
    files: &'static [(&'static str, &'static str)],
    source: &'static str,
    /// What `--plugin` takes.
    plugin: &'static str,
    steps: &'static [&'static str],
    reference: &'static str,
}

const RUST: Template = Template {
    files: &[
        (".gitignore", "target/\n"),
        ("Cargo.toml", include_str!("template/rust/Cargo.toml.in")),
        ("src/lib.rs", include_str!("template/rust/lib.rs.in")),
        ("tests/rules.rs", include_str!("template/rust/tests.rs.in")),
        ("sdk/Cargo.toml", include_str!("template/rust/sdk.toml.in")),
        ("sdk/LICENSE", include_str!("../../../../LICENSE")),
    ],
    source: "src/lib.rs",
    plugin: "target/release/{{library}}",
    steps: &["cargo test", "cargo build --release"],
    reference: "`sdk/` is a copy of the SDK, so commit it with the rest. `cargo doc --open -p ckpt-audit-sdk` shows its API.",
};

const PYTHON: Template = Template {
    files: &[
        (".gitignore", "__pycache__/\n"),
        ("{{crate}}.py", include_str!("template/python/plugin.py.in")),
        ("test_plugin.py", include_str!("template/python/test.py.in")),
    ],
    source: "{{crate}}.py",
    plugin: "{{crate}}.py",
    steps: &["python3 -m pip install numpy", "python3 -m unittest"],
    reference: "`audit` brings `ckpt_audit.plugin` with it; install the `ckpt-audit` package for your editor.",
};

const C: Template = Template {
    files: &[
        (".gitignore", "{{library}}\nrun-tests\n"),
        ("Makefile", include_str!("template/c/Makefile.in")),
        ("plugin.c", include_str!("template/c/plugin.c.in")),
        ("test.c", include_str!("template/c/test.c.in")),
        ("audit_plugin.h", include_str!("../../../sdk/include/audit_plugin.h")),
    ],
    source: "plugin.c",
    plugin: "{{library}}",
    steps: &["make test"],
    reference: "`audit_plugin.h` is the whole interface.",
};

macro_rules! sdk_files {
    ($($path:literal,)*) => {
        &[$((concat!("sdk/", $path), include_str!(concat!("../../../sdk/", $path))),)*]
    };
}

/// A test compares this list with the SDK's folder.
const SDK: &[(&str, &str)] = sdk_files![
    "include/audit_plugin.h",
    "src/abi/decode/history.rs",
    "src/abi/decode/mod.rs",
    "src/abi/decode/plan.rs",
    "src/abi/encode.rs",
    "src/abi/guest.rs",
    "src/abi/host/description.rs",
    "src/abi/host/handle.rs",
    "src/abi/host/history.rs",
    "src/abi/host/inputs.rs",
    "src/abi/host/mod.rs",
    "src/abi/host/plan.rs",
    "src/abi/host/session.rs",
    "src/abi/mod.rs",
    "src/abi/panics.rs",
    "src/abi/raw.rs",
    "src/abi/tables.rs",
    "src/coded.rs",
    "src/cutting.rs",
    "src/data.rs",
    "src/device.rs",
    "src/file.rs",
    "src/finding.rs",
    "src/history.rs",
    "src/lib.rs",
    "src/option.rs",
    "src/plan.rs",
    "src/plugin.rs",
    "src/recipe.rs",
    "src/run.rs",
    "src/tensor.rs",
    "src/testing/mod.rs",
    "src/testing/row.rs",
    "src/testing/tensor.rs",
    "src/text.rs",
    "src/value.rs",
];

/// A plugin that was written.
#[derive(Debug, Serialize)]
pub struct NewPlugin {
    pub folder: String,
    /// The file with its rule.
    pub source: String,
    /// The commands that test and build it, from that folder.
    pub steps: &'static [&'static str],
    /// What to load then.
    pub library: String,
}

/// Writes it in a new folder called `name`, in the working directory.
pub fn new_plugin(name: &str, language: Language) -> Result<NewPlugin, String> {
    check_name(name)?;
    let folder = Path::new(name);
    std::fs::create_dir(folder).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => format!("{name} exists already; choose another name, or move it away"),
        _ => format!("cannot create the folder {name}: {error}"),
    })?;
    let crate_name = format!("audit_plugin_{}", name.replace('-', "_"));
    let (Template { files, source, plugin, steps, reference }, sdk) = match language {
        Language::Rust => (RUST, SDK),
        Language::Python => (PYTHON, &[][..]),
        Language::C => (C, &[][..]),
    };
    let binary = std::env::current_exe().unwrap_or("audit".into());
    let blanks = [
        ("{{source}}", source),
        ("{{plugin}}", plugin),
        ("{{steps}}", &steps.join("\n")),
        ("{{reference}}", reference),
        ("{{name}}", name),
        ("{{crate}}", &crate_name),
        ("{{library}}", &format!("{DLL_PREFIX}{crate_name}{DLL_SUFFIX}")),
        ("{{version}}", env!("CARGO_PKG_VERSION")),
        ("{{rust-version}}", env!("CARGO_PKG_RUST_VERSION")),
        ("{{binary}}", &serde_json::Value::from(binary.to_string_lossy()).to_string()),
    ];
    let fill = |text: &str| blanks.iter().fold(text.to_owned(), |text, (blank, value)| text.replace(blank, value));
    let readme = [("README.md", include_str!("template/README.md.in"))];
    for (path, text) in files.iter().chain(&readme).chain(sdk).map(|(path, text)| (fill(path), fill(text))) {
        let path = folder.join(path);
        let written =
            std::fs::create_dir_all(path.parent().unwrap_or(folder)).and_then(|()| std::fs::write(&path, text));
        if let Err(error) = written {
            // Half a plugin would be in the way of the next try.
            _ = std::fs::remove_dir_all(folder);
            return Err(format!("cannot write {}: {error}", path.display()));
        }
    }
    Ok(NewPlugin { folder: name.to_owned(), source: fill(source), steps, library: fill(plugin) })
}

/// The name is also a folder's and a crate's, so it is held to more than the ABI asks.
fn check_name(name: &str) -> Result<(), String> {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit());
    if name.len() > LONGEST_NAME || !name.split(['-', '_']).all(is_word) {
        return Err(format!(
            "{name:?} cannot be a plugin's name: use up to {LONGEST_NAME} lower-case letters and digits, joined by - or _, \
             as in my-checks"
        ));
    }
    Description::check_name(name).map_err(|reason| format!("{reason}; choose another"))?;
    match Plugins::is_builtin(name) {
        true => Err(format!("a plugin called {name} would replace the built-in of that name; choose another")),
        false => Ok(()),
    }
}
