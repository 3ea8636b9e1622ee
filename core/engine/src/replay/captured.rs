//! Replays a captured step: the optimizer's part is redone, and the passes before it are reported as recorded.

use std::collections::HashMap;

use ckpt_audit_formats::captured::{self, GRADIENTS, OPTIMIZER, UPDATED, WEIGHTS};
use ckpt_audit_formats::{Checkpoint, StoredTensor, saved_optimizers};
use ckpt_audit_replay::recorded::{Recorded, Trained, is_replayed};
use ckpt_audit_replay::{Agreement, Error, Fault, Magnitude, Number, Phase, Run, SavedState, Source, Step, Stored};
use ckpt_audit_sdk::text::list;
use ckpt_audit_sdk::{Dtype, Severity, Value};
use serde::Serialize;

use super::states::{check_options, is_resumable, rate_of};
use super::{Engine, Replayed, Task, Untried, fidelity};
use crate::supplier::StoredTensors;

pub const RULE: &str = "nan-scan/first-non-finite";
const LEAD_UP: usize = 6;
/// Parts of the names of classes that keep just what Adam keeps, and step otherwise.
const RELATIVES: [&str; 4] = ["NAdam", "RAdam", "StableAdam", "AdamP"];

/// What is particular to the replay of a captured step.
#[derive(Debug, Default, Serialize)]
pub struct CapturedStep {
    /// The phases that were computed again.
    pub replayed: Vec<Phase>,
    /// `None` when PyTorch made no update, or when a setting was overridden.
    pub agreement: Option<Agreement>,
    /// What to change before capturing again, when the step broke before the optimizer.
    pub advice: Option<String>,
    /// The step's number, as the finding has it.
    pub step: Option<u64>,
}

impl Task<'_> {
    pub(super) fn run_captured(&self, manifest: &Value, replayed: &mut Replayed) -> Result<(), String> {
        let (label, options) = (self.subject.label.display(), self.options);
        if let Some(file) = self.subject.files().find(|file| file.is_damaged()) {
            let path = file.path.display();
            return Err(format!("{path}: the step cannot be replayed without all of it; capture again"));
        } else if options.steps.get() > 1 || options.rows.is_some() {
            return Err(format!(
                "{label}: a captured step holds the gradients of one batch; leave out --steps and --rows"
            ));
        } else if options.engine != Engine::Auto {
            return Err(format!("{label}: a captured step holds no model to run, so leave out --engine"));
        }
        match self.has_trials(manifest) {
            true => self.run_trials(manifest, replayed),
            false => self.run_recorded(manifest, replayed, true),
        }?;
        let number = ["logged_step", "step_number"].iter().find_map(|key| manifest.get(key).as_u64());
        replayed.captured.iter_mut().for_each(|captured| captured.step = number);
        Ok(())
    }

    /// Redoes the update from the recorded gradients.
    pub(super) fn run_recorded(&self, manifest: &Value, replayed: &mut Replayed, judges: bool) -> Result<(), String> {
        let Self { subject, .. } = *self;
        let in_step = |cause: &str| format!("{}: {cause}", subject.label.display());
        let updated =
            captured::lists(manifest, UPDATED).then(|| ckpt_audit_formats::open(&subject.label.join(UPDATED)));
        if let Some(fault) = updated.iter().flat_map(|file| &file.observations).find(|seen| seen.kind.is_failure()) {
            return Err(in_step(&format!("{UPDATED}: {}; capture again", fault.detail)));
        }
        let files: Vec<_> = subject.files().chain(&updated).collect();
        let tensors = StoredTensors::new(files.iter().copied());
        let table = Table::new(&files);

        let optimizer = manifest.get("optimizer");
        let state_file = files.iter().find(|file| file.name() == OPTIMIZER);
        let saved = state_file.and_then(|file| saved_optimizers(&file.metadata).into_iter().next());
        let groups = saved.as_ref().map_or(&[][..], |saved| saved.groups);
        let weights = table.trained(groups, optimizer, &tensors).map_err(|cause| in_step(&cause))?;
        let (losses, frozen) = (manifest.get("losses").items(), manifest.get("frozen"));
        let peak_rates: Vec<_> = groups.iter().map(rate_of).collect();
        let recorded = Recorded {
            weights: &weights,
            groups,
            peak_rates: &peak_rates,
            recipe: &subject.tables.recipe,
            observed: manifest.get("recipe"),
            loss: losses.iter().filter_map(Value::as_f64).reduce(|a, b| a + b).map_or(Number::UNKNOWN, Number),
            gradient_scale: optimizer.get("gradient_scale").as_f64().unwrap_or(1.0),
            norm_before_clipping: optimizer.get("norm_before_clipping").as_f64(),
            was_on_cpu: manifest.get("devices").to_string() == "cpu",
            frozen: (frozen.get("tensors").as_u64().unwrap_or(0) as usize, frozen.get("bytes").as_u64().unwrap_or(0)),
            source: &tensors,
            places: self.places,
            progress: &|at| self.progress.stage(&format!("{}: {}", at.run, at.task), at.done as u64, at.total as u64),
        };
        let explain = |error| if let Error::Read(cause) = error { cause } else { in_step(&error.to_string()) };

        let has_gradients = weights.iter().any(|weight| weight.gradient.is_some());
        let (mut run, mut step) = match recorded_fault(replayed, manifest) {
            Some((fault, advice)) if fault.phase != Phase::Optimizer || manifest.has("ruined") => {
                let norm = || has_gradients.then(|| recorded.norm().ok()).flatten();
                let grad_norm = recorded.norm_before_clipping.or_else(norm).map_or(Number::UNKNOWN, Number);
                let steps = vec![Step { loss: recorded.loss, grad_norm, ..Step::default() }];
                let run = Run { steps, first_non_finite: Some(fault), ..recorded.unreplayed() };
                (run, CapturedStep { advice: Some(advice), ..CapturedStep::default() })
            }
            _ if !has_gradients => return Err(in_step(why_no_gradients(optimizer))),
            fault => {
                let recipe = &subject.tables.recipe;
                fidelity::check_resolved(recipe, is_replayed)?;
                saved
                    .iter()
                    .try_for_each(|saved| match is_resumable(saved, recipe)? {
                        true => saved.groups.iter().try_for_each(|it| check_options(it, saved.kind(), &["maximize"])),
                        false => Ok(()),
                    })
                    .map_err(|why| in_step(&why))?;
                let class = optimizer.get("class").as_str().unwrap_or_default();
                let is_chosen =
                    recipe.get("optimizer").is_some_and(|it| it.source == ckpt_audit_sdk::Source::CommandLine);
                if !is_chosen && RELATIVES.iter().any(|relative| class.contains(relative)) {
                    return Err(in_step(&format!("replay does not implement {class}; try --set optimizer=adamw")));
                }
                let (mut run, agreement) = recorded.baseline().map_err(explain)?;
                let unexplained = fault.filter(|_| agreement.is_some()).map(|(fault, _)| fault);
                run.first_non_finite = run.first_non_finite.or(unexplained);
                (run, CapturedStep { replayed: vec![Phase::Optimizer], agreement, ..CapturedStep::default() })
            }
        };
        add_recorded(&mut run, manifest);
        if !step.replayed.is_empty()
            && let Some(class) = optimizer.get("class").as_str().filter(|class| !class.starts_with("torch.optim."))
        {
            run.notes.push(format!("the optimizer is {class}; replay computes what PyTorch's own would"));
            replayed.caveats.left_out.push(format!("the code of {class}"));
        }

        let change = self.change();
        let phase = run.first_non_finite.as_ref().map(|fault| fault.phase);
        let is_unexplained = step.agreement.is_some_and(|it| it.non_finite_recorded > 0 && it.non_finite_replayed == 0);
        let obstacle = match phase {
            _ if !judges => Some(""),
            _ if manifest.has("ruined") => Some("the weights from before the update were not kept"),
            Some(Phase::Optimizer) if is_unexplained => {
                Some("replay does not reproduce the fault; make the change and capture again")
            }
            Some(Phase::Optimizer) | None
                if change.0.is_empty() || change.0.iter().any(|(key, _)| is_replayed(key)) =>
            {
                None
            }
            Some(Phase::Optimizer) | None => Some("it acts before the optimizer; try it with ckpt_audit.replay"),
            Some(_) => {
                step.advice.get_or_insert_with(|| "find what made it, then capture again".to_owned());
                Some("the step broke before the optimizer; try it with ckpt_audit.replay")
            }
        };
        let run = replayed.baseline.insert(run).clone();
        replayed.captured = Some(step);
        match obstacle {
            Some(_) if change.0.is_empty() || !judges => {}
            Some(reason) => replayed.untried.push(Untried { change, reason: reason.to_owned() }),
            None if !change.0.is_empty() => replayed.fixes.push(recorded.judge(&run, change).map_err(explain)?),
            None if phase.is_some() => replayed.take(recorded.search(&run, &replayed.suggested()).map_err(explain)?),
            None => {}
        }
        for fix in &mut replayed.fixes {
            let untested: Vec<_> = fix.change.0.iter().map(|(key, _)| key).filter(|key| !is_replayed(key)).collect();
            let note = format!("the verdict does not cover what acts before the optimizer: {}", list(&untested, 8));
            fix.run.notes.extend((!untested.is_empty()).then_some(note));
        }
        Ok(())
    }
}

/// Every tensor by its file and name, numbered as [`StoredTensors`] numbers them.
struct Table<'a> {
    by_name: HashMap<(String, &'a str), Stored>,
}

impl<'a> Table<'a> {
    fn new(files: &[&'a Checkpoint]) -> Self {
        let all = || files.iter().flat_map(|file| file.tensors.iter().map(|tensor| (file.name(), tensor)));
        let entry = |(id, (file, tensor)): (usize, (String, &'a StoredTensor))| {
            ((file, tensor.name.as_str()), Stored { id, dtype: tensor.dtype, shape: tensor.shape.clone(), first: 0 })
        };
        Self { by_name: all().enumerate().map(entry).collect() }
    }

    fn get(&self, file: &str, name: &str) -> Option<Stored> {
        self.by_name.get(&(file.to_owned(), name)).cloned()
    }

    fn trained(&self, groups: &[Value], optimizer: &Value, source: &dyn Source) -> Result<Vec<Trained>, String> {
        let mut weights = Vec::new();
        for (group, options) in groups.iter().enumerate() {
            for (position, name) in options.get("params").items().iter().zip(options.get("param_names").items()) {
                let name = name.to_string();
                // The step that a callback keeps for its batch alone has no weights.
                let Some(before) = self.get(WEIGHTS, &name) else { continue };
                let gradient = self.get(GRADIENTS, &format!("gradients/{name}"));
                if gradient.as_ref().is_some_and(|gradient| gradient.shape != before.shape) {
                    return Err(format!("the gradient of {name} does not have its shape; capture again"));
                }
                let of_state = |key: &str| self.get(OPTIMIZER, &format!("state/{position}/{key}"));
                let moment = |key: &str| of_state(key).filter(|moment| moment.shape == before.shape);
                let mut step = [0.0];
                if let Some(stored) = of_state("step").filter(|stored| stored.shape.iter().all(|&size| size == 1)) {
                    source.floats(stored.id, 0, &mut step)?;
                }
                let state = SavedState {
                    tensors: SavedState::KEYS
                        .into_iter()
                        .filter_map(|key| Some((key, moment(key)?)))
                        .chain(moment("state1").map(|it| ("exp_avg", it)))
                        .collect(),
                    step: step[0] as u64,
                    ..SavedState::default()
                };
                let non_finite_after = optimizer.get("non_finite_after").get(&name).as_u64().unwrap_or(0);
                weights.push(Trained {
                    after: self.get(UPDATED, &name),
                    name,
                    group,
                    before,
                    gradient,
                    state,
                    non_finite_after,
                });
            }
        }
        Ok(weights)
    }
}

/// Where the rule found that the step broke, and what it advises.
pub fn recorded_fault(replayed: &Replayed, manifest: &Value) -> Option<(Fault, String)> {
    let finding = replayed.report.findings.iter().find(|it| it.rule == RULE && it.severity > Severity::Note)?;
    let evidence = &finding.evidence.0;
    let phase = Phase::named(evidence.get("phase").as_str()?)?;
    let calls = manifest.get("calls").items();
    let before = calls.get(..evidence.get("call").as_u64().unwrap_or(0) as usize).unwrap_or_default();
    let mut lead_up: Vec<_> =
        before.iter().rev().filter_map(magnitude).filter(|seen| seen.phase == phase).take(LEAD_UP).collect();
    lead_up.reverse();
    let (site, cause) = (evidence.get("site").to_string(), evidence.get("cause").to_string());
    let rows = evidence.get("rows").items().iter().filter_map(Value::as_u64).collect();
    let [op, source] = ["op", "source"].map(|key| evidence.get(key).as_str().map(str::to_owned));
    Some((
        Fault { step: 0, phase, site, cause, rows, are_rows_to_blame: false, lead_up, op, source },
        finding.fix.clone(),
    ))
}

/// A call's greatest output or, backward, the greatest gradient that it was given. Masks are left out.
fn magnitude(call: &Value) -> Option<Magnitude> {
    let (phase, what, side) = match call.get("phase").as_str()? {
        "forward" => (Phase::Forward, "output", "outputs"),
        _ => (Phase::Backward, "gradient", "inputs"),
    };
    let of_tensor = |tensor: &Value| {
        let (least, most) = (tensor.get("min").as_f64()?, tensor.get("max").as_f64()?);
        let (dtype, largest) = match Dtype::parse(tensor.get("dtype").as_str()?)? {
            Dtype::F16 => ("float16", 65504.0),
            Dtype::BF16 => ("bfloat16", f64::from(f32::MAX)),
            _ => ("float32", f64::from(f32::MAX)),
        };
        let is_clean = ["nan", "pos_inf", "neg_inf"].iter().all(|key| tensor.get(key).as_u64() == Some(0));
        let peak = most.abs().max(least.abs());
        (is_clean && least > -0.99 * largest).then_some((peak, dtype, peak / largest))
    };
    let (peak, dtype, share) =
        call.get(side).items().iter().filter_map(of_tensor).max_by(|a, b| a.0.total_cmp(&b.0))?;
    let site = call.get("module").as_str().filter(|module| !module.is_empty())?.to_owned();
    Some(Magnitude { site, what, phase, peak: Number(peak), dtype, share_of_range: Number(share) })
}

/// Adds each module's highest magnitudes, and the loss scale.
pub fn add_recorded(run: &mut Run, manifest: &Value) {
    let mut places = HashMap::new();
    for seen in manifest.get("calls").items().iter().filter_map(magnitude) {
        match *places.entry((seen.phase as u8, seen.site.clone())).or_insert(run.ranges.len()) {
            place if place == run.ranges.len() => run.ranges.push(seen),
            place if seen.peak.0 > run.ranges[place].peak.0 => run.ranges[place] = seen,
            _ => {}
        }
    }
    let highest = |phase| {
        run.ranges
            .iter()
            .filter(|seen| seen.phase == phase)
            .rev()
            .max_by(|a, b| a.share_of_range.0.total_cmp(&b.share_of_range.0))
    };
    run.closest_to_overflow = [Phase::Forward, Phase::Backward].into_iter().filter_map(highest).cloned().collect();
    run.closest_to_overflow.sort_by(|a, b| b.share_of_range.0.total_cmp(&a.share_of_range.0));
    run.steps.iter_mut().for_each(|step| step.loss_scale = manifest.get("scaler").get("scale").as_f64().map(Number));
}

fn why_no_gradients(optimizer: &Value) -> &'static str {
    match optimizer.get("outcome").as_str() {
        Some("skipped") => "the loss scaler skipped this step, so there is no update to replay; capture a later one",
        Some(_) => {
            "it holds no gradients, so there is no update to replay; capture a backward pass and the optimizer's step"
        }
        None => {
            "it was captured with no optimizer, so there is no update to replay; `audit` without `replay` checks it"
        }
    }
}
