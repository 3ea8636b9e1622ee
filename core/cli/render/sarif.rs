//! SARIF 2.1.0, for code-scanning dashboards.

use ckpt_audit_engine::{Finding, Replayed, RuleEntry, credentials};
use serde_json::{Value, json};

use super::{Results, findings, printable, replay};

const SCHEMA: &str = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
/// The rule that a replay's outcome is filed under.
const REPLAY: &str = "replay";
/// Dashboards refuse results with thousands of locations.
const MOST_TENSORS: usize = 100;

pub fn document(Results { report, replayed, catalogue, .. }: &Results) -> String {
    let mut rules: Vec<_> = catalogue.rules().map(rule).collect();
    let mut results: Vec<_> = report.findings.iter().map(result).collect();
    for allowed in &report.allowed {
        let mut suppressed = result(&allowed.finding);
        suppressed["suppressions"] = json!([{"kind": "external", "justification": allowed.reason}]);
        results.push(suppressed);
    }
    if let Some(replayed) = replayed.filter(|replayed| replayed.baseline.is_some()) {
        let summary = "The replayed run is not finite, or its fix is not confirmed";
        rules.push(json!({"id": REPLAY, "shortDescription": message([summary])}));
        results.push(replay_result(replayed));
    }

    let errors = report.errors.iter().map(|error| json!({"level": "error", "message": message([error])}));
    let skipped = report.skipped.iter().map(|it| format!("not checked: {} ({})", it.rule, it.reason));
    let notifications: Vec<_> =
        errors.chain(skipped.map(|it| json!({"level": "note", "message": message([it])}))).collect();
    let turned_off =
        report.ignored.iter().map(|id| json!({"descriptor": {"id": id}, "configuration": {"enabled": false}}));
    super::strict_json(&json!({
        "$schema": SCHEMA,
        "version": "2.1.0",
        "runs": [{
            "tool": {"driver": {"name": "audit", "version": env!("CARGO_PKG_VERSION"), "rules": rules}},
            "invocations": [{
                "executionSuccessful": report.errors.is_empty(),
                "toolExecutionNotifications": notifications,
                "ruleConfigurationOverrides": turned_off.collect::<Vec<_>>(),
            }],
            "results": results,
        }],
    }))
}

fn rule(entry: &RuleEntry) -> Value {
    json!({
        "id": entry.rule,
        "shortDescription": {"text": entry.summary},
        "fullDescription": {"text": entry.explanation},
        "help": {"text": entry.explanation},
    })
}

fn result(finding: &Finding) -> Value {
    let mut location = location(&finding.file);
    let mut tensors: Vec<_> = finding.tensors.iter().take(MOST_TENSORS).collect();
    tensors.sort();
    tensors.dedup();
    location["logicalLocations"] = tensors.iter().map(|name| json!({"fullyQualifiedName": name})).collect();
    json!({
        "ruleId": finding.rule,
        "level": finding.severity.name(),
        "message": message([finding.message.clone()].into_iter().chain(findings::remedies(finding))),
        "locations": [location],
        "properties": {"checkpoint": finding.checkpoint, "evidence": finding.evidence, "change": finding.change},
    })
}

fn replay_result(replayed: &Replayed) -> Value {
    let (kind, level) = if replayed.has_passed() { ("pass", "none") } else { ("fail", "error") };
    let locations: Vec<_> = replayed.report.checkpoints.iter().map(|audited| location(&audited.path)).collect();
    json!({"ruleId": REPLAY, "kind": kind, "level": level, "message": message(replay::in_brief(replayed)), "locations": locations})
}

/// In a SARIF message `{0}` is a placeholder and `[text](target)` a link, and a tensor's name must become neither.
fn message(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Value {
    let text = lines.into_iter().map(|line| printable(line.as_ref())).collect::<Vec<_>>().join("\n");
    json!({"text": text.replace('{', "{{").replace('}', "}}").replace("](", "] (")})
}

/// A dashboard shows a result at a line, and a checkpoint has none, so it is the first.
fn location(path: &str) -> Value {
    let escape = |byte: u8| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) => char::from(byte).to_string(),
        _ => format!("%{byte:02X}"),
    };
    let path = credentials::redact(path);
    let (scheme, rest) = match path.split_once("://") {
        Some((scheme, rest)) => (format!("{scheme}://"), rest),
        None => (if path.starts_with('/') { "file://" } else { "" }.to_owned(), path.trim_start_matches("./")),
    };
    let (host, rest) = rest.split_at(rest.find('/').filter(|_| !scheme.is_empty()).unwrap_or(0));
    // A web server's path is escaped already.
    let rest = if scheme.starts_with("http") { rest.to_owned() } else { rest.bytes().map(escape).collect() };
    let uri = [scheme.as_str(), host, &rest].concat();
    json!({"physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": 1}}})
}
