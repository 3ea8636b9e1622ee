//! What the name of a program or a function says that it does.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Trains,
    Other,
}

/// Words that begin so.
const TRAINING: &[&str] = &["train", "finetun", "pretrain", "posttrain"];
const OTHER: &[&str] = &[
    "eval",
    "infer",
    "predict",
    "generat",
    "merge",
    "export",
    "convert",
    "preprocess",
    "prepar",
    "download",
    "upload",
    "tokeniz",
    "quantiz",
    "benchmark",
    "validat",
    "visuali",
    "analy",
    "consolidat",
    "deploy",
    "extract",
];
/// Whole words.
const OTHER_WORDS: &[&str] = &[
    "test",
    "tests",
    "pytest",
    "serve",
    "server",
    "demo",
    "webui",
    "webchat",
    "plot",
    "push",
    "score",
    "bench",
    "vllm",
    "sglang",
    "rollout",
    "audit",
    "tensorboard",
];
/// These also name what is being evaluated or merged, as in `sft_eval.py`, so any other word outranks them.
const METHODS: &[&str] =
    &["fit", "tune", "tuning", "sft", "dpo", "kto", "ppo", "grpo", "orpo", "cpo", "rloo", "gkd", "rlhf"];

/// The words of `runEval_v2`, in lower case.
pub(super) fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (c, before) in name.chars().zip(" ".chars().chain(name.chars())) {
        spaced.extend((c.is_uppercase() && before.is_lowercase()).then_some(' '));
        spaced.push(if c.is_ascii_alphabetic() { c.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

/// Whether a function only scores a model. Such code branches a great deal, and sets nothing that trains.
pub(super) fn only_evaluates(name: &str) -> bool {
    let has = |stems: &[&str]| words(name).iter().any(|word| stems.iter().any(|stem| word.starts_with(stem)));
    has(&["eval"]) && !has(TRAINING) && !has(&["arg", "config", "main"])
}

impl Purpose {
    /// The first verb decides, so `train_and_eval` trains and `prepare_train_data` does not.
    pub fn of(name: &str) -> Option<Self> {
        let words = words(name);
        let verb = words.iter().find_map(|word| {
            let begins = |stems: &[&str]| stems.iter().any(|stem| word.starts_with(stem));
            match word.as_str() {
                "pretrained" | "trained" | "finetuned" | "trainable" => None,
                _ if begins(TRAINING) => Some(Self::Trains),
                word => (begins(OTHER) || OTHER_WORDS.contains(&word)).then_some(Self::Other),
            }
        });
        verb.or(words.iter().any(|word| METHODS.contains(&word.as_str())).then_some(Self::Trains))
    }
}
