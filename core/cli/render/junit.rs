//! JUnit XML: a suite for each checkpoint, and a case for each rule.

use std::io;

use ckpt_audit_engine::{Audited, Finding, RuleEntry};
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use super::{Results, findings, printable, replay};

struct Suite {
    name: String,
    cases: Vec<Case>,
}

struct Case {
    class: String,
    name: String,
    /// `failure`, `error` or `skipped`, and its message. `None` is a pass.
    outcome: Option<(&'static str, String)>,
    details: Vec<String>,
}

pub fn document(results: &Results) -> String {
    let suite = |audited: &Audited| Suite {
        name: audited.path.clone(),
        cases: results.catalogue.rules().map(|rule| rule_case(rule, audited, results)).collect(),
    };
    let mut suites: Vec<_> = results.report.checkpoints.iter().map(suite).collect();
    suites.push(Suite { name: "audit".to_owned(), cases: run_cases(results) });

    let mut writer = Writer::new_with_indent(Vec::new(), ' ', 2);
    write(&mut writer, &suites).expect("writing to memory does not fail");
    String::from_utf8_lossy(&writer.into_inner()).into_owned() + "\n"
}

fn rule_case(rule: &RuleEntry, audited: &Audited, Results { report, .. }: &Results) -> Case {
    let is_here = |finding: &Finding| finding.rule == rule.rule && finding.checkpoint == audited.path;
    let found: Vec<_> = report.findings.iter().filter(|finding| is_here(finding)).collect();
    let allowed = report.allowed.iter().filter(|allowed| is_here(&allowed.finding));
    let outcome = match found.iter().find(|finding| report.is_failure(finding)) {
        Some(finding) => Some(("failure", finding.message.clone())),
        None if report.ignored.contains(&rule.rule) => Some(("skipped", "the policy turns it off".to_owned())),
        None => audited.why_unchecked(&rule.rule).map(|skipped| ("skipped", skipped.reason.clone())),
    };
    let lines = |finding: &&Finding| {
        [format!("{}: {}: {}", finding.severity, finding.file, finding.message)]
            .into_iter()
            .chain(findings::remedies(finding))
    };
    let excused = allowed.map(|it| format!("allowed ({}): {}", it.reason, it.finding.message));
    let (class, name) = rule.parts();
    Case {
        class: class.to_owned(),
        name: name.to_owned(),
        outcome,
        details: found.iter().flat_map(lines).chain(excused).collect(),
    }
}

/// What belongs to no rule: whether the job could be done, and how a replay went.
fn run_cases(results: &Results) -> Vec<Case> {
    let case =
        |name: &str, outcome, details| Case { class: "audit".to_owned(), name: name.to_owned(), outcome, details };
    let Results { report, .. } = results;
    let unread = report.skipped.iter().filter(|it| it.is_input()).map(|it| format!("not read: {}", it.reason));
    let details = report.errors.iter().cloned().chain(unread).collect();
    let mut cases = vec![case("complete", report.errors.first().map(|error| ("error", error.clone())), details)];
    if let Some(replayed) = results.replayed.filter(|replayed| replayed.baseline.is_some()) {
        let lines = replay::in_brief(replayed);
        cases.push(case("replay", (!replayed.has_passed()).then(|| ("failure", lines.join(" "))), lines));
    }
    cases
}

fn write(writer: &mut Writer<Vec<u8>>, suites: &[Suite]) -> io::Result<()> {
    writer.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let root = writer.create_element("testsuites").with_attribute(("name", "audit"));
    root.write_inner_content(|writer| suites.iter().try_for_each(|suite| write_suite(writer, suite))).map(drop)
}

fn write_suite(writer: &mut Writer<Vec<u8>>, Suite { name, cases }: &Suite) -> io::Result<()> {
    let count = |tag| cases.iter().filter(|case| case.outcome.as_ref().is_some_and(|it| it.0 == tag)).count();
    let counts = [
        ("tests", cases.len()),
        ("failures", count("failure")),
        ("errors", count("error")),
        ("skipped", count("skipped")),
    ];
    let mut element = writer.create_element("testsuite").with_attribute(("name", printable(name).as_str()));
    for (key, count) in counts {
        element = element.with_attribute((key, count.to_string().as_str()));
    }
    element.write_inner_content(|writer| cases.iter().try_for_each(|case| write_case(writer, case))).map(drop)
}

fn write_case(writer: &mut Writer<Vec<u8>>, case: &Case) -> io::Result<()> {
    let (class, name) = (printable(&case.class), printable(&case.name));
    let element =
        writer.create_element("testcase").with_attributes([("classname", class.as_str()), ("name", name.as_str())]);
    let mut lines: Vec<_> = case.details.iter().map(|line| printable(line)).collect();
    let (tag, message) = match &case.outcome {
        None if lines.is_empty() => return element.write_empty().map(drop),
        None => ("system-out", None),
        // Jenkins's schema gives this element no attribute.
        Some(("skipped", reason)) => {
            lines.insert(0, printable(reason));
            ("skipped", None)
        }
        Some((tag, message)) => (*tag, Some(printable(message))),
    };
    let inner = |writer: &mut Writer<Vec<u8>>| {
        let element =
            writer.create_element(tag).with_attributes(message.as_deref().map(|message| ("message", message)));
        element.write_text_content(BytesText::new(&lines.join("\n"))).map(drop)
    };
    element.write_inner_content(inner).map(drop)
}
