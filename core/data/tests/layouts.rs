//! Columns as sequences.

mod support;

use ckpt_audit_sdk::Source;
use serde_json::{Value, json};
use support::Model;

fn turns(contents: &[&str]) -> Value {
    contents
        .iter()
        .zip(["user", "assistant"].iter().cycle())
        .map(|(c, role)| json!({"role": role, "content": c}))
        .collect()
}

fn templated(template: &str) -> Model {
    Model::with_tokenizer().file("chat_template.jinja", template)
}

#[test]
fn masks_become_labels_unless_the_row_has_its_own() {
    let model = Model::bare();
    let row = json!({"input_ids": [6, 8, 9, 0], "completion_mask": [0, 1, 1, 1], "attention_mask": [1, 1, 1, 0],
                     "assistant_masks": [true, false, true, true], "labels": null});
    assert_eq!(model.spell(row), ["hi yes [no] <pad>"]);
    assert_eq!(model.spell(json!({"input_ids": [6, 8], "labels": [6, 8], "completion_mask": [0, 0]})), ["[hi] [yes]"]);
    let short_mask = model.read(json!({"input_ids": [6, 8], "completion_mask": [1]}).to_string()).unwrap();
    assert_eq!(short_mask[0].1, [(vec![6, 8], vec![6])]);
}

#[test]
fn packed_rows_are_split_into_documents() {
    let model = Model::bare();
    for (column, values) in
        [("seq_lengths", json!([2, 2])), ("position_ids", json!([0, 1, 0, 1])), ("attention_mask", json!([1, 1, 2, 2]))]
    {
        assert_eq!(model.spell(json!({"input_ids": [6, 7, 8, 9], column: values})), ["[hi] [there]", "[yes] [no]"]);
    }
    let padded = json!({"input_ids": [0, 6, 7, 0], "attention_mask": [0, 1, 1, 0], "position_ids": [0, 0, 1, 0]});
    assert_eq!(model.spell(padded), ["<pad> [hi] [there] <pad>"]);
    model.refuses(json!({"input_ids": [6, 7], "seq_lengths": [1, 2]}).to_string(), "adds up to 3");
}

#[test]
fn every_form_of_a_pair_gives_both_sides() {
    for row in [
        json!({"prompt": "hi", "chosen": " yes", "rejected": " no"}),
        json!({"chosen": "hi yes", "rejected": "hi no"}),
        json!({"prompt_ids": [6], "chosen_ids": [8, 2], "rejected_ids": [9, 2]}),
        json!({"chosen_input_ids": [6, 8, 2], "chosen_labels": [-100, 8, 2],
               "rejected_input_ids": [6, 9, 2], "rejected_labels": [-100, 9, 2]}),
    ] {
        assert_eq!(Model::with_tokenizer().spell(row), ["hi [yes] [</s>]", "hi [no] [</s>]"]);
    }
    let chat = json!({"prompt": "hi", "chosen": turns(&["hi", "yes"]), "rejected": turns(&["hi", "no"])});
    assert_eq!(Model::with_tokenizer().spell(chat)[1], "<s> user hi </s> <s> assistant [no] [</s>]");
}

#[test]
fn text_gets_one_end_token() {
    for text in ["hi there", "hi there</s>"] {
        assert_eq!(Model::with_tokenizer().spell(json!({"text": text})), ["[hi] [there] [</s>]"]);
    }
}

#[test]
fn a_frameworks_supervise_all_spares_prompts() {
    let pair = || json!({"prompt": "hi", "completion": " yes"});
    let model = |source| Model::with_tokenizer().set("supervise", "all", source);
    assert_eq!(model(Source::Framework).spell(pair()), ["hi [yes] [</s>]"]);
    assert_eq!(model(Source::Config).spell(pair()), ["[hi] [yes] [</s>]"]);
    assert_eq!(model(Source::Framework).spell(json!({"messages": turns(&["hi"])})), ["[<s>] [user] [hi] [</s>]"]);
}

#[test]
fn the_assistants_turns_are_supervised() {
    let row = || json!({"messages": turns(&["yes", "yes", "hi", "bye"])});
    let first = "<s> user yes </s> <s> assistant [yes] [</s>] <s> user hi </s> <s> assistant";
    assert_eq!(Model::with_tokenizer().spell(row()), [format!("{first} [bye] [</s>]")]);

    let thinks_last = support::TEMPLATE
        .replace("{{ m.content", "{{ 'think ' if loop.last and m.role == 'assistant' else '' }}{{ m.content");
    assert_eq!(templated(&thinks_last).spell(row()), [format!("{first} [think] [bye] [</s>]")]);

    let share_gpt = json!({"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "no"}]});
    assert_eq!(Model::with_tokenizer().spell(share_gpt), ["<s> user hi </s> <s> assistant [no] [</s>]"]);
}

#[test]
fn generation_tags_decide_the_mask() {
    let model = templated("hi {%- generation %} {{ messages[0].content }}{% endgeneration -%} {{ eos_token }}");
    assert_eq!(model.spell(json!({"messages": turns(&["yes"])})), ["hi [yes] </s>"]);
}

#[test]
fn templates_behave_as_in_python() {
    let row = json!({"messages": turns(&["hi"]), "tools": r#"[{"z": "<é>", "a": [1e-7, true, null]}]"#});
    for (expression, expected) in [
        ("tools | tojson", r#"[{"z": "<é>", "a": [1e-07, true, null]}]"#),
        (
            "{'b': 'é', 'a': []} | tojson(indent=1, sort_keys=true, ensure_ascii=true)",
            "{\n \"a\": [],\n \"b\": \"\\u00e9\"\n}",
        ),
        ("tools[0].a[0] | string", "1e-07"),
        ("[none is iterable, 'a' is sequence] | tojson", "[false, true]"),
        ("strftime_now('%Y') | length | string", "4"),
    ] {
        templated(&format!("{{{{ raise_exception({expression}) }}}}"))
            .refuses(row.to_string(), &format!(": {expected} ("));
    }
}

#[test]
fn an_endless_template_is_stopped() {
    let model = templated("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}");
    model.refuses(json!({"messages": turns(&["hi"])}).to_string(), "past the limit");
}

#[test]
fn only_text_needs_a_tokenizer() {
    Model::bare().refuses("{\"text\": \"hi\"}", "no tokenizer.json");
    let damaged = Model::bare().file("tokenizer.json", "{");
    assert_eq!(damaged.spell(json!({"input_ids": [6]})), ["[hi]"]);
    damaged.refuses("{\"text\": \"hi\"}", "is not a tokenizer");
    Model::with_tokenizer().file("tokenizer_config.json", "{}").refuses("{\"messages\": []}", "no chat template");
}

#[test]
fn images_and_unknown_columns_give_no_sequence() {
    for row in [
        json!({"text": "hi", "image": "a.png"}),
        json!({"messages": [{"role": "user", "content": [{"type": "image"}]}]}),
        json!({"question": "hi"}),
        json!({"prompt": "hi", "completion": null}),
    ] {
        assert!(Model::with_tokenizer().spell(row).is_empty());
    }
    assert_eq!(Model::with_tokenizer().spell(json!({"text": "hi", "images": []})).len(), 1);
}

#[test]
fn special_tokens_come_from_the_tokenizer_and_the_configs() {
    let model = Model::with_tokenizer()
        .file("config.json", r#"{"bos_token_id": 7, "pad_token_id": 0}"#)
        .file("generation_config.json", r#"{"eos_token_id": [11, 2]}"#);
    let info = model.open("{}").unwrap().info();
    assert_eq!((info.bos, info.pad, info.eos), (Some(1), Some(0), vec![2, 11]));
}

#[test]
fn a_shown_row_marks_each_token() {
    let model = Model::with_tokenizer().set("max_length", 2, Source::CommandLine);
    let dataset = model.open("\n{\"input_ids\": [6, 8, 99], \"attention_mask\": [1, 1, 0]}").unwrap();
    let row = dataset.show(2).unwrap();
    let marks: Vec<_> =
        row.sequences[0].tokens.iter().map(|t| (t.text.as_deref(), t.supervised, t.attended, t.cut)).collect();
    assert_eq!(marks, [(Some("hi"), false, true, false), (Some("yes"), true, true, false), (None, false, false, true)]);
    assert!(dataset.show(1).unwrap_err().to_string().contains("no row 1"));
}

#[test]
fn a_tokenized_completion_follows_its_prompt() {
    for row in [
        json!({"prompt_ids": [6], "completion_ids": [8, 2], "label": true}),
        json!({"prompt_input_ids": [6], "completion_input_ids": [6, 8, 2], "completion_labels": [-100, 8, 2]}),
    ] {
        assert_eq!(Model::bare().spell(row), ["hi [yes] [</s>]"]);
    }
}

#[test]
fn columns_that_only_share_a_name_with_tokens_do_not_stop_the_read() {
    for (column, values) in [
        ("position_ids", json!([[0, 0], [0, 1]])),
        ("attention_mask", json!([[[1, 0], [1, 1]]])),
        ("labels", json!(["sport", "news"])),
        ("labels", json!([0.25, 1.0])),
    ] {
        assert_eq!(Model::bare().spell(json!({"input_ids": [6, 7], column: values})), ["[hi] [there]"]);
    }
}

#[test]
fn the_recipe_can_name_columns() {
    let named = |key, name: &str| Model::with_tokenizer().set(key, name, Source::Config);
    let model = named("prompt_column", "q").set("completion_column", "a", Source::Config);
    assert_eq!(model.spell(json!({"q": "hi", "a": " yes", "prompt": "bye"})), ["hi [yes] [</s>]"]);
    assert!(model.spell(json!({"prompt": "hi", "completion": " yes"})).is_empty());
    assert_eq!(model.spell(json!({"input_ids": [6]})), ["[hi]"]);
    assert_eq!(named("text_column", "body").spell(json!({"body": "hi", "text": "bye"})), ["[hi] [</s>]"]);
    assert_eq!(named("text_column", "body").spell(json!({"messages": turns(&["hi"])})).len(), 1);
    let answer = named("completion_column", "a").set("framework", "openrlhf", Source::Framework);
    assert_eq!(answer.spell(json!({"input": "hi", "a": " yes"})), ["hi [yes] [</s>]"]);
    let whole = named("prompt_column", "chat").set("framework", "openrlhf", Source::Framework);
    assert_eq!(whole.spell(json!({"chat": turns(&["hi", "no"])})), ["<s> user hi </s> <s> assistant [no] [</s>]"]);
}
