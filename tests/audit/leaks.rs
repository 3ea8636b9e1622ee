//! What reports must not give away, and commands that must be safe to paste.

use serde_json::json;

use crate::harness::Scratch;
use crate::support::Py;

const FORMATS: [&str; 5] = ["table", "json", "junit", "sarif", "html"];
const SECRET: &str = "s3cr3tv4lue";

/// Each format must say `wanted`, and keep the secret, however a narrow terminal would break it up.
#[track_caller]
fn keeps_secret(scratch: &Scratch, line: &str, wanted: &str) {
    for format in FORMATS {
        let output = scratch.command(&format!("{line} --format {format}")).env("COLUMNS", "40").output().unwrap();
        let said: String =
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap().split_whitespace().collect();
        assert!(said.contains(wanted) && !said.contains(&SECRET[..6]), "{format}: {said}");
    }
}

#[test]
fn credentials_on_the_command_line() {
    let scratch = Scratch::new();
    let urls =
        [format!("https://me:{SECRET}@host/m"), format!("https://host/m?X-Amz-Expires=5&X-Amz-Signature={SECRET}")];
    for url in urls {
        for flag in ["", "--data", "--config", "--base", "--policy", "--plugin", "--plugin-dir"] {
            keeps_secret(&scratch, &format!("@lora-run {flag} {url}"), "host/m");
        }
    }
    keeps_secret(&scratch, &format!("@healthy.pth --set hub_token={SECRET}"), "hub_token=***");
}

#[test]
fn credentials_in_files() {
    let scratch = Scratch::new();
    scratch.write("a.toml", format!("hub_token = \"{SECRET}\" oops\n"));
    keeps_secret(&scratch, "@healthy.pth --config a.toml", "a.toml");
    keeps_secret(&scratch, "@healthy.pth --policy a.toml", "a.toml");

    let url = format!("https://me:{SECRET}@host/m");
    scratch.copy("lora-run", "adapter").edit_json("adapter/adapter_config.json", "base_model_name_or_path", url);
    keeps_secret(&scratch, "adapter", "adapter");

    // The preview of the call ends inside the password.
    let command = format!("{} https://me:{SECRET}@host", "x".repeat(100));
    let call = [b"cos\nsystem\nV", command.as_bytes(), b"\n\x85R"].concat();
    keeps_secret(scratch.pth("a.pth", &Py::Raw(call)), "a.pth", "https://***@host");
}

#[test]
fn a_page_shows_a_rows_mask_and_only_when_asked_its_text() {
    let scratch = Scratch::new();
    scratch.write(
        "rows.jsonl",
        json!({"prompt": "What colour is the door?", "completion": " The door is red."}).to_string(),
    );
    let line = "@tiny-llama --data rows.jsonl --format html";
    scratch.run(line).says(r#"<span class="supervised">6 tokens</span>"#).spares("door").spares("title=\"id ");
    scratch.run(&format!("{line} --show-rows")).says("> door</span>");
}

#[test]
fn findings_cite_rows_only_in_formats_that_stay_at_home() {
    let scratch = Scratch::new();
    let span = json!({"content": "周一，火车从南京开往苏州。", "prompt": "城市", "result_list": [{"text": "南\"京", "start": 10, "end": 12}]});
    scratch.write("spans.jsonl", span.to_string());
    scratch.write("votes.jsonl", json!({"prompt": "What", "completion": " red", "label": "confidential"}).to_string());
    for (line, texts) in [
        ("@uie/model --data spans.jsonl", &["南", "京", "苏"][..]),
        ("@tiny-llama --data votes.jsonl --set loss=kto", &["confidential"]),
    ] {
        for format in FORMATS {
            let [plain, asked] =
                ["", "--show-rows"].map(|flag| scratch.run(&format!("{line} --format {format} {flag}")));
            for text in texts {
                assert_eq!(
                    plain.stdout.contains(text),
                    matches!(format, "table" | "json"),
                    "{format}: {}",
                    plain.stdout
                );
                asked.says(text);
            }
        }
    }
    scratch.write("ids.jsonl", json!({"input_ids": ["confidential"]}).to_string());
    scratch.run("@tiny-llama --data ids.jsonl --format html").spares("confidential").fails("`input_ids` holds text");
}

#[test]
fn a_suggested_command_quotes_its_path() {
    Scratch::new().write("$(a);b.pth", "PK\x03\x04").run("diff $(a);b.pth @healthy.pth").fails("`audit '$(a);b.pth'`");
}
