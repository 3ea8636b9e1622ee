//! The manual says what the program does.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::harness::{Ran, Scratch, audit};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// In `docs/rules.md`, what follows this line is written from the rules themselves.
const GENERATED: &str = "<!-- Generated from the rules by `UPDATE_DOCS=1 cargo test --release manual`. -->\n";

fn pages() -> impl Iterator<Item = PathBuf> {
    let docs = Path::new(ROOT).join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    docs.filter(|path| path.extension().is_some_and(|it| it == "md")).chain([Path::new(ROOT).join("README.md")])
}

/// Every `$ audit ...` in a `console` block must print what the page shows, at a width of 100.
#[test]
fn the_manual_shows_real_output() {
    let mut checked = 0;
    for page in pages().map(|path| std::fs::read_to_string(path).unwrap()) {
        for block in page.split("```console\n").skip(1).map(|rest| rest.split("```").next().unwrap()) {
            let (command, shown) = block.split_once('\n').unwrap();
            let line =
                command.strip_prefix("$ audit ").or(command.strip_prefix("$ cargo run -q --release -- ")).unwrap();
            let ran = Ran::of(Scratch::new().command(line).current_dir(ROOT).env("COLUMNS", "100"));
            // A line of `...` stands for output that the page leaves out.
            shown.split("...\n").for_each(|part| _ = ran.says(part));
            checked += 1;
        }
    }
    assert!(checked >= 5);
}

#[test]
fn the_rule_reference_is_what_the_rules_say() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/rules.md");
    let page = std::fs::read_to_string(path).unwrap();
    let wanted =
        [page.split_once(GENERATED).unwrap().0, GENERATED, &reference(&audit("plugins").list("plugins"))].concat();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, wanted).unwrap();
    } else {
        assert!(page == wanted, "docs/rules.md is out of date: {GENERATED}");
    }
}

fn reference(plugins: &[Value]) -> String {
    let text = |value: &Value, key: &str| markdown(value[key].as_str().unwrap());
    let (mut index, mut body) = ("\n| Rule | Fires when |\n|---|---|\n".to_owned(), String::new());
    for plugin in plugins {
        write!(body, "\n## {}\n\n{}.\n", text(plugin, "name"), text(plugin, "summary")).unwrap();
        for rule in plugin["rules"].as_array().unwrap() {
            let (name, explanation) = (text(rule, "rule"), text(rule, "explanation"));
            assert!(explanation.contains("\n\n"), "{name} should say why it matters, and what to do");
            writeln!(index, "| [`{name}`](#{}) | {} |", name.replace('/', ""), text(rule, "summary")).unwrap();
            write!(body, "\n### {name}\n\n{}.\n\n{explanation}\n", text(rule, "summary")).unwrap();
            for (at, option) in rule["options"].as_array().unwrap().iter().enumerate() {
                let heading = if at == 0 { "\n| Option | Default | Meaning |\n|---|---|---|\n" } else { "" };
                let name = option["name"].as_str().unwrap();
                writeln!(body, "{heading}| `{name}` | `{}` | {} |", option["default"], text(option, "summary"))
                    .unwrap();
            }
        }
    }
    index + &body
}

/// Explanations are plain text, but for what they put in backticks.
fn markdown(text: &str) -> String {
    let escape = |(at, part): (usize, &str)| match at % 2 {
        0 => part.replace('*', "\\*").replace('<', "\\<").replace('|', "\\|").replace("__", "\\_\\_"),
        _ => part.to_owned(),
    };
    text.split('`').enumerate().map(escape).collect::<Vec<_>>().join("`")
}

#[test]
fn links_between_pages_lead_somewhere() {
    for page in pages().chain([Path::new(ROOT).join("CHANGELOG.md")]) {
        let text = std::fs::read_to_string(&page).unwrap();
        let prose: String = text.split('`').step_by(2).collect();
        for link in prose.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_there = target.exists() && (anchor.is_empty() || anchors(&target).contains(&anchor.to_owned()));
            assert!(is_there || link.contains("://"), "{} links to {link}", page.display());
        }
    }
}

/// As GitHub makes them of a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
    };
    std::fs::read_to_string(page).unwrap().lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}
