//! Which settings of a launch script or config count.

mod python;
mod shell;
mod yaml;

use ckpt_audit_recipe::Given;
use ckpt_audit_sdk::Source;

use crate::harness::Scratch;

const HALF_ADAM: &str = "error dtype-mismatch/fp16-adam";
const BRANCHES: &str = "if [ \"$GPU\" = V100 ]; then\n DTYPE=float16\nelse\n DTYPE=float32\nfi\n\
                        python train.py --torch_dtype \"$DTYPE\" --optim adamw_torch";

/// The values that a config can give `key`, the likeliest first: `?` where it is unresolved and `-` where it is not set.
fn values_in(scratch: &Scratch, name: &str, key: &str) -> String {
    let given = Given::read(&[scratch.path(name)], &[]).unwrap_or_else(|error| panic!("{error}"));
    let mut values = Vec::new();
    for recipe in [given.recipe_for(&[])].into_iter().chain(given.other_recipes_for(&[])) {
        let value = match recipe.get(key).filter(|setting| setting.source == Source::Config) {
            _ if recipe.unresolved.iter().any(|setting| setting.key == key) => "?".to_owned(),
            setting => setting.map_or("-".to_owned(), |setting| setting.value.to_string()),
        };
        if !values.contains(&value) {
            values.push(value);
        }
    }
    values.join(" ")
}

/// Checks each text for the values that it gives `key`.
#[track_caller]
fn gives(name: &str, key: &str, cases: &[(impl AsRef<str>, &str)]) {
    let scratch = Scratch::new();
    let wrong = cases.iter().filter_map(|(text, wanted)| {
        let found = values_in(scratch.write(name, text.as_ref()), name, key);
        (found != *wanted).then(|| format!("{}\n=> {found}, and not {wanted}\n\n", text.as_ref()))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn a_fault_in_any_branch_is_reported_once_with_its_line() {
    let scratch = Scratch::new();
    scratch.write("a.sh", format!("[ -d out ] && N=1 || N=2\n{BRANCHES} --max_grad_norm $N"));
    let ran = scratch.json("@tiny-llama --config a.sh");
    assert_eq!(ran.finds(&[HALF_ADAM]).says("a.sh:7").list("checkpoints").len(), 1);
    scratch.json("@tiny-llama --config a.sh --set dtype=float32").finds(&[]);
}

#[test]
fn replay_does_not_choose_a_branch() {
    let scratch = Scratch::new();
    let replay = "replay @tiny-llama --config a.sh --data @train.jsonl --steps 1";
    scratch.write("a.sh", BRANCHES).run(replay).fails("dtype can be float16 (a.sh:6, --torch_dtype), float32");
    assert_eq!(scratch.run(&format!("{replay} --set dtype=float32")).code, 0);
    scratch.write("a.sh", "for noise in 5 0; do python train.py --lr 1e-5 --neftune_noise_alpha $noise; done");
    scratch.run(replay).fails("neftune_noise_alpha");
}

#[test]
fn an_unresolved_value_fails_a_required_check() {
    let scratch = Scratch::new();
    let check = "@tiny-llama --config a.sh --require dtype-mismatch";
    for arguments in ["--torch_dtype $DTYPE", "$ARGS", "\"$@\""] {
        scratch.write("a.sh", format!("python train.py --optim adamw_torch {arguments}"));
        scratch.run(check).fails("a.sh:1");
    }
    scratch.write("a.sh", "python train.py --optim adamw_torch --torch_dtype ${DTYPE:-float32}");
    scratch.json(check).finds(&[]);
}

#[test]
fn further_arguments_hide_no_fault_that_the_script_has_without_them() {
    let scratch = Scratch::new();
    for more in ["$ARGS", "\"$@\""] {
        scratch.write("a.sh", format!("python train.py --torch_dtype float16 --num_train_epochs 1 {more}"));
        scratch.json("@tiny-llama --config a.sh").finds(&[HALF_ADAM]);
        scratch.write("a.sh", format!("python train.py --torch_dtype float32 --num_train_epochs 1 {more}"));
        scratch.json("@tiny-llama --config a.sh").finds(&[]);
    }
    let check = "@tiny-llama --config a.sh --require dtype-mismatch";
    scratch.json(check).finds(&[]);
    scratch.write("a.sh", "python train.py --torch_dtype float32 --num_train_epochs 1 $ARGS");
    scratch.run(check).fails("a.sh:1");
    scratch.json(&format!("{check} --set dtype=float32")).finds(&[]);
    scratch.run(&format!("{check} --set dtype=float32 --data @train.jsonl --require label-mask")).fails("a.sh:1");
}

#[test]
fn past_the_bound_a_fault_is_still_found_and_the_rest_is_said() {
    let scratch = Scratch::new();
    let sweep = "for d in float32 float16; do for n in {1..9}; do for w in {1..9}; do\n\
                 python train.py --torch_dtype $d --max_grad_norm $n --weight_decay 0.$w --optim adamw_torch\n\
                 done; done; done";
    scratch.write("a.sh", sweep).json("@tiny-llama --config a.sh").finds(&[HALF_ADAM]).says("not every combination");
    assert!(
        values_in(&scratch, "a.sh", "dtype").ends_with('?')
            || values_in(&scratch, "a.sh", "weight_decay").ends_with('?')
    );
}

#[test]
fn each_save_and_each_branch_is_judged_with_its_own_reading_of_the_data() {
    let scratch = Scratch::new();
    let rules = |line: &str| -> Vec<String> {
        let findings = scratch.json(line).list("findings");
        let of_data = findings.iter().filter(|it| it["rule"].as_str().unwrap().starts_with("label-mask"));
        of_data.map(|it| format!("{} {} {}", it["checkpoint"], it["rule"], it["message"])).collect()
    };
    scratch.write("rows.jsonl", "{\"input_ids\": [1, 5, 6, 2], \"labels\": [-100, -100, -100, -100]}\n".repeat(3));
    ["a", "b", "c"].into_iter().for_each(|name| _ = scratch.copy("tiny-llama", name));
    scratch.edit_json("c/config.json", "eos_token_id", 7);
    let apart = ["a", "b", "c"].map(|name| rules(&format!("{name} --data rows.jsonl"))).concat();
    assert!(apart.len() >= 3);
    assert_eq!(rules("a b c --data rows.jsonl"), apart);

    scratch.write("text.jsonl", "{\"prompt\": \"a b c d e f\", \"completion\": \"g\"}\n");
    scratch.write("a.sh", "for n in 99 2; do python train.py --max_length $n; done");
    assert!(rules("a --data text.jsonl --config a.sh").concat().contains("no-supervised-tokens"));
}
