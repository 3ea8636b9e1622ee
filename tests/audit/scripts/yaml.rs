use super::{gives, values_in};
use crate::harness::Scratch;

#[test]
fn lists_of_mappings_merge() {
    let anchors = "eval_a: &a {torch_dtype: float16}\neval_b: &b {torch_dtype: float32, lr: 1}\n";
    gives(
        "a.yaml",
        "dtype",
        &[
            (format!("{anchors}<<: [*a, *b]"), "float16"),
            (format!("{anchors}train:\n <<:\n  - *b\n  - *a"), "float32"),
            (format!("{anchors}torch_dtype: bfloat16\n<<: [*a, *b]"), "bfloat16"),
            (format!("{anchors}<<: [*a, *b]\ntorch_dtype: null"), "-"),
        ],
    );
}

#[test]
fn references_are_resolved_where_they_can_be() {
    gives(
        "a.yaml",
        "dtype",
        &[
            ("lr: 1\nx: {y: '${z}'}\nz: float16\ntorch_dtype: ${x.y}", "float16"),
            ("lr: 1\nmodel: {bits: 16, dtype: 'float${.bits}'}", "float16"),
            ("lr: 1\nsize: a\nby: {a: float16}\ntorch_dtype: ${by.${size}}", "float16"),
            ("lr: 1\ntorch_dtype: ${oc.env:DTYPE,float16}", "float16"),
            ("lr: 1\ntorch_dtype: ${oc.env:DTYPE}", "?"),
            ("lr: 1\nx: ${torch_dtype}\ntorch_dtype: ${x}", "?"),
            ("lr: 1\ntorch_dtype: ???", "?"),
        ],
    );
}

#[test]
fn defaults_are_followed_or_listed() {
    let scratch = Scratch::new();
    scratch
        .write("conf/model/half.yaml", "seed: 1\ndtype: ${kind}")
        .write("conf/model/full.yaml", "dtype: float32")
        .write("conf/optimizer/adamw.yaml", "_target_: torch.optim.AdamW\nlr: 0.5")
        .write("conf/run/wide.yaml", "# @package _global_\nmodel: {dtype: bfloat16}")
        .write("conf/base.yaml", "defaults: [{model: half}, {optimizer: adamw}, _self_]\nkind: float16");
    let cases = [
        ("defaults: [base]", "float16"),
        ("defaults: [base]\nkind: float32", "float32"),
        ("defaults: [base, {override model: full}]", "float32"),
        ("defaults: [base, {run: wide}, {optional local: mine}, {override hydra/launcher: x}]", "bfloat16"),
        ("defaults: [model/full]\nmodel: {dtype: bfloat16}", "bfloat16"),
        ("defaults: [_self_, model/full]\nmodel: {dtype: bfloat16}", "float32"),
    ];
    for (text, wanted) in cases {
        assert_eq!(values_in(scratch.write("conf/a.yaml", text), "conf/a.yaml", "dtype"), wanted, "{text}");
    }
    scratch.json("@tiny-llama --config conf/base.yaml").finds(&[super::HALF_ADAM]).says("half.yaml:2");
    scratch.write("conf/a.yaml", "lr: 1\ndefaults:\n - model: gone");
    scratch.run("@tiny-llama --config conf/a.yaml").says("a.yaml:2: defaults names model/gone");
    scratch.write("conf/a.yaml", "defaults: [a]").run("@tiny-llama --config conf/a.yaml").fails("include itself");
}
