use crate::harness::{Ran, Scratch, audit};
use crate::support::{dict, tensor};

#[test]
fn fail_on_sets_the_bar() {
    let scratch = Scratch::new();
    scratch.pth("a.pth", &dict([("fc.weight", tensor(&[2], &[1e9]))]));
    assert_eq!(
        [
            scratch.run("a.pth").code,
            scratch.run("a.pth --fail-on warning").code,
            scratch.run("inspect @broken.pth").code
        ],
        [0, 1, 0]
    );
}

#[test]
fn text_from_a_file_stays_text() {
    let scratch = Scratch::new();
    scratch.safetensors("a.safetensors", &[("\x1b[2J\n\u{9b}\u{202e}w", tensor(&[1], &[f32::NAN]))]);
    for line in ["a.safetensors", "inspect a.safetensors", "a.safetensors --format json"] {
        scratch.run(line).says("[2J\\n").spares("\x1b").spares("\u{9b}").spares("\u{202e}");
    }
}

#[test]
fn tables_fit_the_width() {
    Ran::of(Scratch::new().command("@broken.pth").env("COLUMNS", "0")).says("1 NaN value in model/3.weight");
    for line in ["@half-adamw/checkpoint-3", "inspect @healthy-run", "plugins", "explain fp16-adam"] {
        let ran = Ran::of(Scratch::new().command(line).env("COLUMNS", "72"));
        assert!(
            ran.stdout.lines().count() > 5 && ran.stdout.lines().all(|line| line.chars().count() <= 72),
            "{}",
            ran.stdout
        );
    }
}

#[test]
fn mistakes_get_a_way_forward() {
    audit("explain non-finit").fails("did you mean nan-scan/non-finite");
    audit("@healthy.pth --set learning_rate=1").fails("did you mean lr");
    audit("@healthy.pth --set dtype=int4").fails("float16, bfloat16");
    audit("@healthy.pth --device cuda:99").fails("--device cpu");
    audit("@healthy.pth --no-builtin").fails("no plugin is loaded");
    audit("@lora-run --base absent").fails("the base model absent");
    audit("@tiny-llama --data absent.jsonl").fails("absent.jsonl");
    audit("").fails("give a checkpoint");
}

#[test]
fn a_row_is_shown_with_its_mask() {
    let tokens = |line: &str| audit(line).list("sequences")[0]["tokens"].as_array().unwrap().clone();
    let shown = tokens("inspect @tiny-llama --data @train.jsonl --row 2 --set max_length=14");
    let supervised: String =
        shown.iter().filter(|token| token["supervised"] == true).map(|token| token["text"].as_str().unwrap()).collect();
    assert_eq!(supervised, " The cup is blue");
    assert_eq!(tokens("inspect --data @train.jsonl --row 2").len(), 16);
    audit("inspect --data @train.jsonl --row 99").fails("99");
}

#[test]
fn bash_completes_commands_and_formats() {
    let scratch = Scratch::new();
    scratch.write("audit.bash", scratch.run("completions bash").stdout);
    let complete = |words: &str, typed: &str, before: &str| {
        let script = format!(
            "source \"$0\"; COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _audit audit {typed} {before}; echo \"${{COMPREPLY[*]}}\""
        );
        Ran::of(std::process::Command::new("bash").args(["-c", &script]).arg(scratch.path("audit.bash"))).stdout
    };
    assert_eq!(complete("audit rep", "rep", "audit"), "replay\n");
    assert_eq!(complete("audit --format j", "j", "--format"), "json junit\n");
    scratch.run("completions zsh").says("#compdef audit");
    scratch.run("completions fish").says("complete -c audit");
}
