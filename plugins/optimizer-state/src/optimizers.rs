use ckpt_audit_sdk::{File, Value};

/// The `state_dict()` of one optimizer.
pub struct Optimizer<'a> {
    /// What the names of its tensors start with.
    pub path: String,
    pub groups: &'a [Value],
    /// As the recipe's `optimizer` names it, where the file shows that.
    pub kind: Option<&'a str>,
}

pub fn in_file(file: &File) -> Vec<Optimizer<'_>> {
    let mut found = Vec::new();
    file.metadata.walk(&mut |path, node| {
        if let groups @ [_, ..] = node.get("param_groups").items() {
            found.push(Optimizer { path: path.to_owned(), groups, kind: node.get("audit_kind").as_str() });
        }
    });
    found
}

/// Whether it adds eps to the root of a running mean of squares and divides by that, as Adam does.
pub fn needs_eps(kind: &str) -> bool {
    kind.contains("adam") || ["lamb", "ademamix", "adan", "galore", "apollo", "soap", "schedule-free"].contains(&kind)
}
