//! PaddleNLP's UIE: its rows, its recipe and its replay.

use serde_json::{Value, json};

use crate::harness::{Scratch, audit, sample};

const RUN: &str = "@uie/model --config @uie/train.sh";

#[test]
fn raw_rows_train_as_the_rows_that_paddlenlp_makes_of_them() {
    let steps = |data: &str| {
        let ran = audit(&format!("replay {RUN} --data @uie/{data} --steps 2"));
        ran.finds(&[]).report()["baseline"]["steps"].clone()
    };
    let raw = steps("train.txt");
    assert!(raw[1]["loss"].is_f64() && raw[1]["grad_norm"].as_f64() > Some(0.0));
    assert_eq!(raw, steps("tokenized.jsonl"));
}

#[test]
fn a_saved_run_resumes_with_the_step_that_paddle_took_next() {
    let wanted: [f64; 2] = serde_json::from_slice(&std::fs::read(sample("uie/next-losses.json")).unwrap()).unwrap();
    let ran = audit("replay @uie/after-two-steps --data @uie/tokenized.jsonl --set lr=1e-2");
    let run = &ran.says("saved at step 2").report()["baseline"];
    for (got, wanted) in [&run["steps"][0]["loss"], &run["loss_after"]].into_iter().zip(wanted) {
        assert!((got.as_f64().unwrap() / wanted - 1.0).abs() < 2e-5, "{got}, not {wanted}");
    }
}

#[test]
fn the_model_alone_brings_the_defaults_of_its_script() {
    let settings = &audit("replay @uie/model --data @uie/tokenized.jsonl").report()["baseline"]["settings"];
    let wanted = json!({"loss": "span", "lr": 5e-5, "weight_decay": 0.01, "max_grad_norm": null, "batch_size": 8});
    for (key, value) in wanted.as_object().unwrap() {
        assert_eq!(&settings[key], value, "{key}");
    }
}

#[test]
fn the_device_is_suspected_only_when_every_row_is_finite() {
    let text = |steps| Scratch::new().run(&format!("replay {RUN} --data @uie/train.txt --steps {steps}"));
    text(1).says("other rows").spares("Every row");
    text(2).says("Every row replays finite");
}

#[test]
fn offsets_in_bytes_are_found_with_or_without_a_tokenizer() {
    let wanted = ["error label-mask/bad-span"];
    audit(&format!("{RUN} --data @uie/byte-offsets.txt")).finds(&wanted).says("only in bytes of UTF-8");
    let scratch = Scratch::new();
    scratch.copy("uie/model", "model").write("model/sentencepiece.bpe.model", "pieces");
    scratch.json("model --data @uie/byte-offsets.txt").finds(&wanted).says("only the spans were checked");
    scratch.run("replay model --data @uie/train.txt").fails("vocab.txt");
}

#[test]
fn a_long_content_is_cut_before_a_span_that_would_be_split() {
    let scratch = Scratch::new();
    let spans = json!([{"start": 0, "end": 2}, {"start": 6, "end": 8}, {"start": 10, "end": 12}]);
    let row = json!({"content": "周一，火车从南京开往苏州。", "prompt": "城市", "result_list": spans});
    let ran = scratch.write("a.txt", row.to_string()).json("inspect @uie/model --data a.txt --set max_length=12");
    let spell = |token: &Value| {
        let [open, close] = [("start", "<"), ("end", ">")].map(|(end, mark)| {
            if token["span"].as_array().is_some_and(|span| span.contains(&json!(end))) { mark } else { "" }
        });
        format!("{open}{}{close}", token["text"].as_str().unwrap())
    };
    let windows: Vec<String> =
        ran.list("sequences").iter().map(|it| it["tokens"].as_array().unwrap().iter().map(spell).collect()).collect();
    assert_eq!(windows, ["[CLS]城市[SEP]<周一>，火车从[SEP]", "[CLS]城市[SEP]<南京>开往<苏州>。[SEP]"]);
}

#[test]
fn rows_and_models_of_the_other_kind_are_refused() {
    audit("@uie/model --data @kto/train.jsonl").finds(&["error label-mask/bad-fields"]).says("`result_list`");
    audit("replay @uie/model --data @kto/train.jsonl").fails("row 1 does not fit the loss");
    audit("replay @tiny-llama --data @uie/tokenized.jsonl").fails("no head of llama for loss=span");
}
