//! How the run that made a save went on from it: its rows' order, its rates and its loss scale.

mod sampler;
mod schedule;

use ckpt_audit_replay::{Course, Scaler};
use ckpt_audit_sdk::text::grouped;
use ckpt_audit_sdk::{Source, Value};

use super::ReplayOptions;
use crate::subject::Subject;
pub use sampler::Sampler;

/// The steps beyond those asked for that judging a fix can take, a warm-up included.
const SPARE_STEPS: usize = 64;
/// The keys that are no longer left out once the schedule is followed, and once the order is.
const OF_SCHEDULE: [&str; 3] = ["lr_scheduler_type", "warmup_steps", "warmup_ratio"];
const OF_ORDER: [&str; 5] = ["num_processes", "nproc_per_node", "num_gpus", "multi_gpu", "world_size"];

/// A Trainer's files in a save.
#[derive(Clone, Copy)]
struct Files<'a> {
    arguments: &'a Value,
    state: &'a Value,
    scheduler: &'a Value,
}

#[derive(Default)]
pub struct Resumed {
    /// Its `processes` are set once the rows prove to be the run's.
    pub course: Course,
    pub sampler: Option<Sampler>,
    /// The number that the run logs its next step under.
    pub first_step: Option<u64>,
    /// How many steps lead to its next save, or to its end.
    pub steps_to_next_save: Option<u64>,
    pub notes: Vec<String>,
    follows_schedule: bool,
}

impl Resumed {
    pub fn new(subject: &Subject, options: &ReplayOptions) -> Self {
        let file =
            |name| subject.scanned.files.iter().find(|it| it.name() == name).map_or(&Value::Null, |it| &it.metadata);
        let files = Files {
            arguments: file("training_args.bin"),
            state: file("trainer_state.json"),
            scheduler: file("scheduler.pt"),
        };
        let (mut resumed, recipe) = (Self::default(), &subject.tables.recipe);
        resumed.course.scaler = subject.scanned.files.iter().find_map(|file| scaler(&file.metadata));
        let count = |key| files.state.get(key).as_u64();
        let Some((step, left)) =
            count("global_step").zip(count("max_steps")).map(|(step, all)| (step, all.saturating_sub(step)))
        else {
            return resumed;
        };
        if left == 0 {
            resumed.notes.push("the run ended at this save, so it has no next rows or rates to follow".to_owned());
            return resumed;
        } else if files.arguments.is_null() {
            resumed
                .notes
                .push("the save has no training_args.bin, so the run's order and rates are not known".to_owned());
            return resumed;
        }

        resumed.first_step = Some(step + 1);
        let saves_by_steps = word(files.arguments.get("save_strategy")) == "steps";
        resumed.steps_to_next_save = count("save_steps").filter(|_| saves_by_steps).map(|every| every.min(left));
        let updates = options.steps.get().min(left as usize).min(1 << 20) + SPARE_STEPS;
        (resumed.course.rates, resumed.follows_schedule) = match schedule::shares(files, updates) {
            Ok(shares) => (shares, true),
            Err(why) => {
                let held = schedule::saved_share(files);
                resumed
                    .notes
                    .push(format!("{why}, so the rate stays at {}", held.map_or("its peak", |_| "the saved one")));
                (Vec::from_iter(held), false)
            }
        };
        if options.steps.get() as u64 > left {
            resumed.notes.push(format!("the run itself was to end at step {}", grouped(step + left)));
        }
        let is_overridden = recipe
            .get("order")
            .is_some_and(|order| order.source == Source::CommandLine && order.value.as_str() != Some("shuffled"));
        if options.rows.is_none() && !is_overridden {
            match Sampler::new(files, recipe) {
                Ok(sampler) => resumed.sampler = Some(sampler),
                Err(why) => resumed.lose_order(&why),
            }
        }
        resumed
    }

    pub fn lose_order(&mut self, why: &str) {
        self.notes.push(format!("the run's own order of rows cannot be known: {why}"));
    }

    /// Says that the rows are those of the sampler.
    pub fn keep_order(&mut self) {
        self.course.processes = self.sampler.as_ref().map(Sampler::processes);
        let rates = if self.follows_schedule { ", at its schedule's rates" } else { "" };
        self.notes.push(format!(
            "the rows are those that the run took next{rates}, if --data is the whole of its training set"
        ));
    }

    /// Whether a config's key, by its spelling, is about something that is followed here.
    pub fn follows(&self, spelling: &str) -> bool {
        let name = spelling.rsplit('.').next().unwrap_or_default().trim_start_matches('-').replace('-', "_");
        self.follows_schedule && OF_SCHEDULE.contains(&&*name)
            || self.course.processes.is_some() && OF_ORDER.contains(&&*name)
    }
}

/// A text, or an enumeration's member as a pickle has it.
fn word(value: &Value) -> String {
    let mut last = String::new();
    value.walk(&mut |_, node| last = node.as_str().map_or(std::mem::take(&mut last), str::to_lowercase));
    last
}

/// PyTorch's `GradScaler`, or DeepSpeed's.
fn scaler(metadata: &Value) -> Option<Scaler> {
    let mut found = None;
    metadata.walk(&mut |_, node| {
        let count = |key| node.get(key).as_u64();
        let (scale, finite_steps, interval) = match () {
            _ if node.has("growth_factor") => (node.get("scale"), count("_growth_tracker"), count("growth_interval")),
            _ if node.has("scale_window") => (node.get("cur_scale"), None, None),
            _ => return,
        };
        let (finite_steps, growth_interval) = (finite_steps.unwrap_or(0), interval.unwrap_or(u64::MAX));
        // Gradients cannot be divided by a scale that has collapsed altogether.
        let scale = scale.as_f64().filter(|&scale| scale > 0.0 && (scale as f32).is_normal());
        found = found.or(scale.map(|scale| Scaler { scale, finite_steps, growth_interval }));
    });
    found
}
