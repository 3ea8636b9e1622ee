//! Reads a program's arguments, and tells the commands that train from those that do not.

use ckpt_audit_sdk::Source;

use super::text::Text;
use crate::syntax::branches::Branch;
use crate::syntax::purpose::Purpose;
use crate::syntax::{Document, Node};

/// Commands whose arguments are not those of a trainer.
const BYSTANDERS: &[&str] = &[
    "pip",
    "pip3",
    "cp",
    "mv",
    "rm",
    "ln",
    "ls",
    "git",
    "source",
    ".",
    "module",
    "cat",
    "tee",
    "wget",
    "curl",
    "grep",
    "sed",
    "awk",
    "tar",
    "rsync",
    "scp",
    "find",
    "touch",
    "chmod",
    "tail",
    "head",
    "which",
    "command",
    "apt",
    "apt-get",
    "nvidia-smi",
    "scontrol",
    "hf",
    "huggingface-cli",
    "wandb",
    "aws",
    "gsutil",
    "pkill",
    "kill",
    "let",
    "wait",
];
const SHELLS: &[&str] = &["bash", "sh", "zsh", "dash"];
/// Programs whose next word says what they do.
const WITH_SUBCOMMANDS: &[&str] = &[
    "trl",
    "swift",
    "megatron",
    "axolotl",
    "llamafactory-cli",
    "lmf",
    "tune",
    "litgpt",
    "xtuner",
    "vllm",
    "transformers",
    "transformers-cli",
    "optimum-cli",
];
const SUBCOMMANDS_THAT_TRAIN: &[&str] = &["pt", "reward", "run"];
/// Only a run that trains has these.
const TRAINING_FLAGS: &[&str] =
    &["do_train", "num_train_epochs", "epochs", "max_epochs", "warmup_steps", "warmup_ratio"];
const TRAINING_KEYS: &[&str] = &["lr", "optimizer", "grad_accum", "weight_decay"];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trains {
    No,
    Perhaps,
    Surely,
}

/// One run of a program.
pub(super) struct Launch {
    branch: Branch,
    program: String,
    trains: Trains,
    document: Document,
    /// The line and the flag, if it begins with one.
    pub stray: Option<(usize, String)>,
}

fn base_name(word: &str) -> &str {
    word.rsplit('/').next().unwrap_or_default()
}

fn is_flag(word: &str) -> bool {
    word.starts_with("--") && word.len() > 2
}

/// The script that a command such as `eval` or `srun bash -c` is given to run.
pub(super) fn script_in(words: &[Text], input: Option<Text>) -> Option<Text> {
    let spelled: Vec<_> = words.iter().map(Text::spelled).collect();
    let is_shell = |word: &String| SHELLS.contains(&base_name(word));
    let is_command_flag = |word: &String| word.starts_with('-') && !is_flag(word) && word.ends_with('c');
    let after = |at: usize| words.get(at + 1).cloned();
    match base_name(spelled.first()?) {
        "eval" => Some(Text::join(&words[1..])),
        name if BYSTANDERS.contains(&name) => None,
        "sbatch" if let Some(at) = spelled.iter().position(|word| word.starts_with("--wrap")) => {
            if spelled[at] == "--wrap" { after(at) } else { Some(Text(words[at].0.get("--wrap=".len()..)?.to_vec())) }
        }
        "sbatch" => input,
        "ssh" | "tmux" | "screen" | "pdsh" if !spelled.iter().any(is_shell) => {
            input.or_else(|| words.iter().rfind(|word| word.split_at_blanks().count() > 1).cloned())
        }
        _ => {
            let shell = spelled.iter().position(is_shell)?;
            let mut options = spelled.iter().enumerate().skip(shell + 1).take_while(|(_, word)| word.starts_with('-'));
            options.find(|(_, word)| is_command_flag(word)).map_or(input, |(at, _)| after(at))
        }
    }
}

/// Whether `words` are flags that change neither the recipe nor what the command does.
pub(super) fn hold_no_setting(words: &[Text]) -> bool {
    let spelled: Vec<_> = words.iter().map(Text::spelled).collect();
    let follows_flag = |at: usize| at > 0 && is_flag(&spelled[at - 1]);
    let is_plain = |(at, word): (usize, &String)| {
        if is_flag(word) { !word.starts_with("--do_") && !word.ends_with("_only") } else { follows_flag(at) }
    };
    let found = crate::keys::interpret(&read_arguments(words, &spelled, 0), "", Source::Config);
    spelled.iter().enumerate().all(is_plain)
        && found.layer.is_empty()
        && found.layer.unread.is_empty()
        && found.references.is_empty()
}

impl Launch {
    pub fn of(words: &[Text], branch: &Branch) -> Option<Self> {
        // Quotes often wrap a whole list of flags.
        let wraps_flags = |word: &Text| {
            word.split_at_blanks()
                .next()
                .is_some_and(|first| is_flag(&first.spelled()) && !first.spelled().contains('='))
        };
        let split = |word: &Text| if wraps_flags(word) { word.split_at_blanks().collect() } else { vec![word.clone()] };
        let words: Vec<_> = words.iter().flat_map(split).collect();
        let spelled: Vec<_> = words.iter().map(Text::spelled).collect();
        let first = spelled.first().filter(|first| !BYSTANDERS.contains(&base_name(first)))?;
        let (at, program) = find_program(&words, &spelled);
        let document = read_arguments(&words, &spelled, at);
        let stray = is_flag(first).then(|| (words[0].line(), first.clone()));
        let trains = if stray.is_some() { Trains::No } else { judge(&program, &document) };
        Some(Self { branch: branch.clone(), program, trains, document, stray })
    }

    /// The commands that train. One that only may is left out if a surer one can run with it.
    pub fn training(launches: &[Self]) -> Vec<Document> {
        let sure: Vec<_> = launches.iter().filter(|launch| launch.trains == Trains::Surely).collect();
        let counts = |launch: &&Self| match launch.trains {
            Trains::Surely => true,
            Trains::No => false,
            Trains::Perhaps => {
                sure.iter().all(|sure| sure.branch.excludes(&launch.branch))
                    || sure.iter().any(|sure| sure.program == launch.program)
            }
        };
        launches.iter().filter(counts).map(|launch| launch.document.clone()).collect()
    }

    /// A file of nothing but flags, as one command.
    pub fn strays(launches: &[Self]) -> Document {
        let strays = launches.iter().filter(|launch| launch.stray.is_some());
        let flags = strays.flat_map(|launch| launch.document.root.children.clone());
        Document { root: Node::section(0, flags.collect()), programs: Vec::new() }
    }
}

/// The place of the word after which the arguments are the program's and not a launcher's, and the program's name.
fn find_program(words: &[Text], spelled: &[String]) -> (usize, String) {
    let plain = |at: usize| spelled.get(at).filter(|word| !word.starts_with('-') && !word.contains(['=', '/', '.']));
    let is_script = |word: &str| [".py", ".sh", ".sbatch", ".slurm"].iter().any(|end| word.ends_with(end));
    for (at, word) in spelled.iter().enumerate().filter(|(_, word)| !word.contains('=')) {
        let is_module = at > 0 && matches!(spelled[at - 1].as_str(), "-m" | "--module") && !word.starts_with('-');
        if is_module && ["torch.distributed", "accelerate.", "deepspeed."].iter().any(|it| word.starts_with(it)) {
            continue;
        }
        if WITH_SUBCOMMANDS.contains(&base_name(word))
            && let Some(subcommand) = plain(at + 1)
        {
            return (
                at + 1,
                match subcommand.as_str() {
                    "run" => format!(
                        "{} train",
                        spelled[at + 1..]
                            .iter()
                            .find(|it| Purpose::of(it).is_some() && !it.contains(['=', '/']))
                            .unwrap_or(subcommand)
                    ),
                    _ if SUBCOMMANDS_THAT_TRAIN.contains(&subcommand.as_str()) => "train".to_owned(),
                    "chat" | "api" | "app" | "sample" | "env" | "fetch" | "ls" | "cp" => "demo".to_owned(),
                    _ => subcommand.clone(),
                },
            );
        }
        if is_module || is_script(word) {
            let name = if is_module { word.rsplit('.').next().unwrap_or_default() } else { base_name(word) };
            let subcommand = plain(at + 1).filter(|word| Purpose::of(word).is_some() && !word.contains(['_', '-']));
            let folder = word.rsplit(['/', '.']).nth(1 + usize::from(!is_module)).unwrap_or_default();
            let is_folder_telling = Purpose::of(name).is_none()
                && Purpose::of(folder) == Some(Purpose::Other)
                && !folder.starts_with("test");
            return (
                at,
                subcommand.cloned().unwrap_or_else(|| if is_folder_telling { word.clone() } else { name.to_owned() }),
            );
        }
    }
    // `torchrun $LAUNCH_ARGS $SCRIPT --lr 1`
    let is_named = |at: &usize| {
        let name = spelled[*at].to_lowercase();
        words[*at].as_unknown().is_some()
            && (name.contains("script") || name.contains("entry"))
            && !words[*at].is_list()
    };
    let second = (spelled[0].starts_with("python") && words.get(1).is_some_and(|it| it.known().is_none())).then_some(1);
    let at = (0..words.len()).find(is_named).or(second).unwrap_or_default();
    (at, base_name(&spelled[at]).to_owned())
}

fn judge(program: &str, document: &Document) -> Trains {
    let entries = document.root.children.iter().map(|(key, node)| {
        let name = key.rsplit('.').next().unwrap_or_default().trim_start_matches(['-', '+']).replace('-', "_");
        (name, node.value.to_string().to_lowercase())
    });
    let entries: Vec<_> = entries.collect();
    let switch =
        |wanted: &str| entries.iter().rfind(|(name, _)| name == wanted).map(|(_, it)| it != "false" && it != "0");
    let key_of = |name: &String| crate::keys::recipe_key_of(name);
    let has_training_flags = entries.iter().any(|(name, _)| {
        TRAINING_FLAGS.contains(&name.as_str()) || key_of(name).is_some_and(|key| TRAINING_KEYS.contains(&key))
    });
    let is_on = |names: &[&str]| names.iter().any(|name| switch(name) == Some(true));
    let only_evaluates = is_on(&["eval_only", "evaluate", "test_only", "predict_only", "help", "version"])
        || is_on(&["do_eval", "do_predict", "do_test"]) && !has_training_flags;
    match (switch("do_train"), Purpose::of(program)) {
        (Some(true), _) => Trains::Surely,
        (Some(false), _) => Trains::No,
        _ if only_evaluates => Trains::No,
        (_, Some(Purpose::Other)) if has_training_flags => Trains::Perhaps,
        (_, Some(Purpose::Other)) => Trains::No,
        // What another script runs is not seen, so it outranks nothing.
        (_, Some(Purpose::Trains)) if program.ends_with(".py") || !program.contains('.') => Trains::Surely,
        _ if has_training_flags => Trains::Surely,
        _ if entries.is_empty() && document.programs.len() < 2 => Trains::No,
        _ => Trains::Perhaps,
    }
}

/// The program is the word at `program`.
fn read_arguments(words: &[Text], spelled: &[String], program: usize) -> Document {
    let is_key = |text: &str| {
        let is_part =
            |part: &str| !part.is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "_+/@".contains(c));
        text.split('.').all(is_part)
    };
    let is_short_flag = |word: &str| word.strip_prefix('-').is_some_and(|rest| rest.starts_with(char::is_alphabetic));
    let is_override = |word: &str| word.split_once('=').is_some_and(|(key, _)| is_key(key));
    let mut document = Document::default();
    let mut at = 0;
    while let Some(word) = spelled.get(at) {
        let (here, line) = (at, words[at].line());
        at += 1;
        let (key, value) = match word.split_once('=') {
            // The environment, as in `env A=1 python train.py`.
            Some(_) if here < program && !is_flag(word) => continue,
            Some((key, value)) if is_flag(word) || is_key(key) => (key, Node::leaf(line, value)),
            _ if is_flag(word) => {
                // `--optim_args a=1` takes what would otherwise be an override, or more flags.
                let takes_pairs = ["args", "options", "config"].iter().any(|end| word.ends_with(end));
                let takes_list = word.contains("betas") || word.contains("target") || word.contains("modules");
                let is_value = |next: &usize| {
                    let (text, is_first) = (&spelled[*next], *next == here + 1);
                    let is_more_flags = words[*next].is_list() && !(is_first && takes_pairs)
                        || words[*next].as_unknown().is_some() && !is_first && !takes_list;
                    let is_own = !is_override(text) || is_first && takes_pairs && !word.contains("cfg");
                    *next != program && !is_flag(text) && !is_short_flag(text) && is_own && !is_more_flags
                };
                let values = &spelled[at..at + (at..words.len()).take_while(is_value).count()];
                at += values.len();
                let value = match values {
                    [] => Node::leaf(line, true),
                    [only] => Node::leaf(line, only.as_str()),
                    _ => Node::list(line, values.iter().map(|value| Node::leaf(0, value.as_str()))),
                };
                (word.as_str(), value)
            }
            // VideoChat2 and detectron take overrides as `optimizer.lr 2e-5`.
            _ if here > program
                && is_setting(word)
                && let Some(value) = spelled.get(at) =>
            {
                at += 1;
                (word.as_str(), Node::leaf(line, value.as_str()))
            }
            _ if words[here].as_unknown().is_some()
                && (here > program && !is_short_flag(&spelled[here - 1]) || words.len() == 1) =>
            {
                document.root.children.push(Node::unresolved_list(line, word));
                continue;
            }
            _ => {
                document.programs.push((line, word.clone()));
                continue;
            }
        };
        document.root.children.push(match key.strip_prefix("--no_").or(key.strip_prefix("--no-")) {
            Some(negated) => (format!("--{negated}"), Node::leaf(line, false)),
            None => (key.to_owned(), value),
        });
    }
    document
}

fn is_setting(word: &str) -> bool {
    let name = word.rsplit('.').next().unwrap_or_default();
    !word.contains('/') && (crate::keys::recipe_key_of(name).is_some() || matches!(name, "fp16" | "bf16" | "use_lora"))
}
