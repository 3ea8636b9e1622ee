//! The header against the Rust structs, against its own past, and against a likely future.

use std::collections::BTreeMap;

use ckpt_audit_sdk::abi::raw;
use ckpt_audit_sdk::{Dtype, Fit, Loading, Observed, Origin, Role, Severity, Side, Source};
use serde_json::json;

use super::{HEADER, PROBE, compile};
use crate::harness::Scratch;
use crate::support::tensor;

/// As it was released. Never edit it.
const HEADER_1_0: &str = include_str!("../../abi/1.0/audit_plugin.h");

/// The body of each struct and enum by its name, without comments or white space.
fn declarations(header: &str) -> BTreeMap<String, String> {
    let code: String = header.split("/*").map(|part| part.split_once("*/").map_or(part, |(_, code)| code)).collect();
    let declaration = |text: &str| {
        let (head, body) = text.rsplit_once('{')?;
        let name = head.split_whitespace().last().filter(|name| name.starts_with("Audit"))?;
        Some((name.to_owned(), body.split_whitespace().collect()))
    };
    code.split('}').filter_map(declaration).collect()
}

/// A field's Rust type, with no white space, in C.
fn c_type(rust: &str) -> String {
    let inside = |prefix| rust.strip_prefix(prefix)?.strip_suffix('>');
    if let Some(item) = inside("Option<Visit<") {
        return format!("__typeof__(int32_t (*)(void *, const {} *))", item.trim_end_matches('>'));
    }
    if let Some((arguments, result)) = inside("Option<unsafeextern\"C\"fn(").and_then(|rest| rest.rsplit_once(')')) {
        let arguments: Vec<_> = arguments.split_terminator(',').map(c_type).collect();
        let result = c_type(result.strip_prefix("->").unwrap_or("c_void"));
        return format!("__typeof__({result} (*)({}))", arguments.join(", "));
    }
    match (rust, rust.strip_prefix("*const"), rust.strip_prefix("*mut")) {
        (_, Some(target), _) => format!("{} const *", c_type(target)),
        (.., Some(target)) => format!("{} *", c_type(target)),
        ("u8", ..) => "char".to_owned(),
        ("usize", ..) => "size_t".to_owned(),
        ("f64", ..) => "double".to_owned(),
        ("c_void", ..) => "void".to_owned(),
        ("u32" | "u64" | "i32" | "i64", ..) => format!("{}_t", rust.replace('i', "int").replace('u', "uint")),
        (name, ..) => name.to_owned(),
    }
}

#[test]
fn the_structs_are_the_same_in_c_and_rust() {
    let mut source = "#include \"audit_plugin.h\"\n".to_owned();
    for (name, size, fields) in raw::LAYOUTS {
        source += &format!("_Static_assert(sizeof({name}) == {size}, \"{name}\");\n");
        for (field, offset, rust) in *fields {
            let c = c_type(&rust.split_whitespace().collect::<String>());
            let has_type = format!("_Generic((({name} *)0)->{field}, {c}: 1, default: 0)");
            source +=
                &format!("_Static_assert(offsetof({name}, {field}) == {offset} && {has_type}, \"{name}.{field}\");\n");
        }
    }
    compile(&Scratch::new(), HEADER, &source, &[]);
    assert_eq!(HEADER.matches("typedef struct").count(), raw::LAYOUTS.len());
}

#[test]
fn the_constants_are_the_same_in_c_and_rust() {
    let mut rust: BTreeMap<_, _> = raw::CODES.iter().map(|(name, code)| (format!("AUDIT_{name}"), *code)).collect();
    macro_rules! add {
        ($($enum:ident),*) => {$(
            let name = |variant| format!("AUDIT_{}_{variant}", stringify!($enum)).to_uppercase().replace('-', "_");
            rust.extend($enum::ALL.iter().map(|&variant| (name(variant), variant as u32)));
        )*};
    }
    add!(Dtype, Role, Origin, Observed, Source, Side, Severity, Loading, Fit);
    let bodies = declarations(HEADER).into_values().collect::<Vec<_>>().join(",");
    let codes = bodies.split(',').filter_map(|entry| entry.split_once('='));
    assert_eq!(codes.map(|(name, code)| (name.to_owned(), code.parse().unwrap())).collect::<BTreeMap<_, _>>(), rust);
    assert!(HEADER.contains(&format!("MAJOR {}\n#define AUDIT_ABI_MINOR {}\n", raw::ABI_MAJOR, raw::ABI_MINOR)));
}

#[test]
fn the_header_has_only_grown_at_the_ends_since_1_0() {
    let (then, now) = (declarations(HEADER_1_0), declarations(HEADER));
    assert!(then.contains_key("AuditRun") && then.contains_key("AuditDtype"));
    for (name, body) in &then {
        let can_grow = body.starts_with("size_tsize;") || body.starts_with("AUDIT_");
        assert!(now[name] == *body || can_grow && now[name].starts_with(body), "{name} changed");
    }
    assert!(then == now || raw::ABI_MINOR != 0, "a header that grows needs a new minor version");
}

#[track_caller]
fn probe_works(header: &str, flags: &[&str]) {
    let scratch = Scratch::new();
    let library = compile(&scratch, header, PROBE, flags);
    scratch
        .safetensors(
            "a.safetensors",
            &[("v", tensor(&[1], &[0.0])), ("w", tensor(&[600, 1000], &[1.0, 2.0]).to(Dtype::BF16))],
        )
        .write("a.jsonl", "{\"input_ids\": [1, 2, 3]}");
    let ran = scratch.json(&format!("a.safetensors --data a.jsonl --no-builtin --plugin {library}"));
    let finding = &ran.finds(&["warning probe/totals"]).says("said aloud").list("findings")[0];
    let seen = json!({
        "sum": 899_999.0, "bytes": 1_199_998, "tokens": 3, "name": "w", "bfloat16": 1, "columns": 1000, "max": 2.0,
        "format": "safetensors", "data": "a.jsonl", "limit": 7.0,
    });
    assert_eq!((&finding["evidence"], &finding["change"], &finding["tensors"]), (&seen, &json!({}), &json!(["w"])));
    assert_eq!(ran.list("skipped").len(), 1);
}

#[test]
fn a_plugin_built_with_todays_header_works() {
    probe_works(HEADER, &[]);
}

#[test]
fn a_plugin_built_with_the_1_0_header_works() {
    probe_works(HEADER_1_0, &[]);
}

#[test]
fn a_plugin_built_with_a_later_minor_version_works() {
    let mut later = HEADER.replace("#define AUDIT_ABI_MINOR ", "#define AUDIT_ABI_MINOR 9");
    for (name, _) in declarations(HEADER).iter().filter(|(_, body)| body.starts_with("size_tsize;")) {
        later = later.replace(&format!("}} {name};"), &format!("uint64_t future[3]; }} {name};"));
    }
    probe_works(&later, &["-DFUTURE"]);
}
