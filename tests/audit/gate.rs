//! `audit.toml` and `--require`.

use crate::harness::{Scratch, sample};
use crate::support::{dict, tensor, weight};

const NON_FINITE: &str = "error nan-scan/non-finite";
const HUGE: &str = "warning nan-scan/huge-value";

/// A folder with `a.pth`, which has NaN in two layers and a huge value, and with this policy.
fn under(policy: &str) -> Scratch {
    let scratch = Scratch::new();
    let [nan, huge] = [f32::NAN, 1e9].map(|value| tensor(&[2], &[value]));
    let model = dict([("a.weight", nan.clone()), ("b.weight", nan), ("c.weight", huge), ("d.weight", weight(&[2]))]);
    scratch.pth("a.pth", &dict([("model", model)])).write("audit.toml", policy);
    scratch
}

#[test]
fn rules_are_selected_and_the_report_says_which_are_off() {
    under("").json("a.pth").finds(&[NON_FINITE, HUGE]);
    under("select = ['nan-scan/huge-value', 'integrity']").json("a.pth").finds(&[HUGE]).spares("no --data");
    let scratch = under("select = ['nan-scan']\nignore = ['huge-value']");
    scratch.json("a.pth").finds(&[NON_FINITE]);
    assert!(scratch.json("a.pth").list("ignored").contains(&"nan-scan/huge-value".into()));
    scratch.run("a.pth").says("audit.toml, which turns off");
    scratch.json("a.pth --no-policy").finds(&[NON_FINITE, HUGE]);
    scratch.write("other.toml", "ignore = ['non-finite']").json("a.pth --policy other.toml").finds(&[HUGE]);
}

#[test]
fn a_policy_inside_the_audited_folder_is_not_obeyed() {
    let scratch = Scratch::new();
    scratch.pth("download/a.pth", &dict([("a.weight", tensor(&[1], &[f32::NAN]))]));
    scratch.write("download/audit.toml", "ignore = ['nan-scan']").json("download").finds(&[NON_FINITE]);
}

#[test]
fn a_policy_in_the_audited_working_directory_only_tightens() {
    let loosening = [
        ("ignore = ['nan-scan']", "turning off nan-scan/"),
        ("select = ['integrity']", "turning off"),
        ("rules.nan-scan.severity = 'note'", "a lower severity for"),
        ("[[allow]]\nrule = 'non-finite'\nreason = 'trust us'", "1 allowed finding"),
        ("rules.huge-value.limit = 1e30", "limit of nan-scan/huge-value"),
    ];
    for (policy, refused) in loosening {
        let scratch = under(policy);
        for path in [".".to_owned(), scratch.path("").display().to_string()] {
            scratch.json(&path).finds(&[NON_FINITE, HUGE]).says(refused).says("--policy audit.toml");
        }
        assert!(
            scratch.json(". --policy audit.toml").spares("Not obeyed").list("findings")
                != scratch.json(".").list("findings")
        );
    }
    under("rules.huge-value.severity = 'error'").json(".").finds(&[NON_FINITE, "error nan-scan/huge-value"]);
    under("rules.huge-value.limit = 1e-9").json(".").says("model/d.weight");
    under("ignore = ['label-mask']").run(". --require label-mask").fails("no --data");
    under("require = ['label-mask']").run(".").fails("no --data");
    assert_eq!(under("fail_on = 'warning'").json(".").spares("Not obeyed").report()["fail_on"], "warning");
}

#[test]
fn turning_a_rule_off_does_not_pass_a_file_that_was_not_read() {
    let scratch = under("ignore = ['integrity']");
    let whole = std::fs::read(sample("healthy.pth")).unwrap();
    scratch.write("cut.pth", &whole[..whole.len() / 2]).run("cut.pth").fails("cut.pth");
}

#[test]
fn severities_and_options_are_set_by_rule_or_by_plugin() {
    let policy = "[rules.nan-scan]\nseverity = 'warning'\n[rules.'nan-scan/huge-value']\nseverity = 'error'";
    under(policy).json("a.pth").finds(&["error nan-scan/huge-value", "warning nan-scan/non-finite"]);
    under("[rules.'nan-scan/huge-value']\nlimit = 2_000_000_000").json("a.pth").finds(&[NON_FINITE]);

    let scratch = under("fail_on = 'warning'\nignore = ['non-finite']");
    assert_eq!([scratch.run("a.pth").code, scratch.run("a.pth --fail-on error").code], [1, 0]);
}

#[test]
fn a_note_is_raised_only_by_name() {
    let skipped_step = serde_json::json!([{"step": 1, "loss": 2.5, "grad_norm": "inf"}]);
    let scratch = Scratch::new();
    scratch.copy("healthy-run", "run").edit_json("run/trainer_state.json", "log_history", skipped_step);
    scratch.write("audit.toml", "rules.nan-in-log.severity = 'error'").json("run").finds(&[]).says("nan-in-log");
    scratch.write("audit.toml", "rules.nan-in-log.severity = { note = 'error' }");
    scratch.json("run").finds(&["error nan-scan/nan-in-log"]);
}

#[test]
fn a_known_finding_is_allowed_only_when_all_of_its_tensors_are() {
    let allow =
        |matching: &str| format!("[[allow]]\nrule = 'nan-scan/non-finite'\nreason = 'never used'\n{matching}\n");
    let ran = under(&(allow("tensors = ['a.*']") + &allow("tensors = ['model/?.weight']"))).json("a.pth");
    assert_eq!(ran.finds(&[HUGE]).list("allowed")[0]["reason"], "never used");
    under(&allow("files = ['a.pth']")).run("./a.pth").says("in model/a.weight, model/b.weight (never used)");
    under(&allow("tensors = ['a.*']")).json("a.pth").finds(&[NON_FINITE, HUGE]).says("but not model/b.weight");
    under(&allow("files = ['old/*']")).json("a.pth").finds(&[NON_FINITE, HUGE]).spares("but not");
}

#[test]
fn a_mistake_in_the_policy_is_an_error_with_its_line() {
    let mistakes = [
        ("\nignores = []", "audit.toml:2: unknown key `ignores`"),
        ("ignore = [\n'nan-scan/non-finit']", "audit.toml:2: there is no rule \"nan-scan/non-finit\"; did you mean"),
        ("[rules.huge-value]\nlimt = 1", "audit.toml:2: unknown key `limt`; this table takes severity, limit"),
        ("[rules.huge-value]\nlimit = '1e4'", "limit takes a number"),
        ("[rules.huge-value]\nlimit = nan", "limit takes a number"),
        ("[rules.huge-value]\nseverity = 'off'", "list the rule under ignore"),
        ("[[allow]]\nrule = 'non-finite'", "missing key `reason`"),
        ("[[allow]]\nrule = 'non-finite'\nreason = ' '", "audit.toml:3: give a reason"),
        ("[[allow]]\nrule = 'non-finite'\nreason = 'x'\ntensor = ['a']", "audit.toml:4: unknown key `tensor`"),
        ("[[allow]]\nrule = 'non-finite'\nreason = 'x'\ntensors = []", "an empty list matches nothing"),
        ("fail_on = 'note'", "fail_on is"),
        ("select = []", "no rule to run"),
        ("ignore = ['label-mask']\nrequire = ['label-mask']", "audit.toml:2: label-mask is required, and the policy"),
        ("select = [", "audit.toml:1"),
    ];
    mistakes.into_iter().for_each(|(policy, error)| under(policy).run("a.pth").fails(error));
    under("").run("a.pth --policy absent.toml").fails("absent.toml");
    under("fail_on = 'error'").run("a.pth --config audit.toml").fails("--policy");
    under("\u{feff}ignore = [\r\n  'non-finite',\r\n]\r\n").json("a.pth").finds(&[HUGE]);
}

#[test]
fn a_required_check_that_could_not_run_is_an_error() {
    let scratch = Scratch::new();
    scratch.run("@tiny-llama --require label-mask").fails("label-mask is required, and it could not run");
    scratch.run("@tiny-llama --require label-mask/misaligned").fails("no --data");
    scratch.json("@tiny-llama --require label-mask --require integrity --data @train.jsonl").finds(&[]);
    scratch.run("@tiny-llama --require optimizer-state").fails("optimizer-state is required");
    scratch.run("@tiny-llama --require lora-scale").fails("lora-scale is required");
    scratch.run("@tiny-llama --require fp16-adam").fails("fp16-adam is required");
    scratch.json("@tiny-llama @healthy-run --require optimizer-state").finds(&[]);
    scratch.run("@tiny-llama --require label-masks").fails("did you mean label-mask?");
    scratch.run("inspect @tiny-llama --require label-mask").fails("runs no rule");
    scratch.write("audit.toml", "require = ['label-mask']").run("@tiny-llama").fails("no --data");
}
