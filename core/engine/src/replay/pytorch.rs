//! Replays a model's files in a Python process. The binary reads every file, and Python gets rows and tensors from it.

use std::collections::HashMap;
use std::path::Path;

use ckpt_audit_nan_scan::origin::Operation;
use ckpt_audit_replay::pytorch::{Data, InPyTorch, Request};
use ckpt_audit_replay::{Error, Row, Run, Source, Stored, Weight};
use ckpt_audit_sdk::{Dtype, Setting, Value};
use ckpt_audit_store as store;
use serde_json::{Value as Message, json};

use super::course::Resumed;
use super::model::Model;
use super::{Engine, Replayed, Task, fidelity};
use crate::Json;
use crate::python::Link;

/// How many values of a tensor are sent at a time.
const PIECE: usize = 1 << 20;

pub struct Files<'a> {
    pub model: &'a Model<'a>,
    /// The keys of the configs that native replay does not implement.
    pub unimplemented: &'a [Setting],
    /// Under the user's settings, and under the fix that was asked about.
    pub rows: [&'a [Row]; 2],
    pub resumed: &'a Resumed,
}

/// A Python process that has been told of the model.
pub struct Session<'a> {
    task: &'a Task<'a>,
    model: &'a Model<'a>,
    link: Link,
    tensors: HashMap<usize, Stored>,
    /// The versions of its libraries.
    pub versions: String,
}

impl<'a> Session<'a> {
    pub fn open(task: &'a Task<'a>, files: &Files<'a>) -> Result<Self, String> {
        task.progress.stage("starting PyTorch", 0, 1);
        let (model, link) = (files.model, Link::start(task.options.python.as_deref())?);
        let mut session = Self { task, model, link, tensors: HashMap::new(), versions: String::new() };
        let weights = session.describe(&model.subject.weights);
        let adapter = model
            .subject
            .adapter
            .as_ref()
            .map(|it| json!({"config": Json(it.config.clone()), "weights": session.describe(&it.weights)}));
        let keys: Vec<_> = files
            .unimplemented
            .iter()
            .map(|it| json!([it.key, Json(it.value.clone()), fidelity::named([it])]))
            .collect();
        let folder = model.config_path.parent().filter(|it| *it != Path::new("")).unwrap_or(".".as_ref());
        let is_on_disk = !store::is_url(folder);
        if !is_on_disk && model.subject.config.has("auto_map") && task.options.trusts_remote_code {
            return Err(format!("{}: a model's own code is run only from disk; download its folder", folder.display()));
        }
        let is_as_saved = |weight: &Weight| {
            let file = Path::new(&task.subject.tables.files[task.subject.tables.tensors[weight.stored.id].file].path);
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            file.parent() == model.config_path.parent() && name.starts_with("model") && name.ends_with(".safetensors")
        };
        let answer = session.ask(&json!({
            "config": Json(model.subject.config.clone()),
            "folder": is_on_disk.then(|| folder.to_string_lossy()),
            "is_as_saved": is_on_disk && model.subject.weights.iter().all(is_as_saved),
            "weights": weights,
            "adapter": adapter,
            "keys": keys,
            "pad": task.subject.tables.data.as_ref().and_then(|data| data.pad),
            "device": task.pytorch_device.to_string(),
            "trusts_remote_code": task.options.trusts_remote_code,
        }))?;
        session.versions = answer.get("versions").to_string();
        answer.get("refusal").as_str().map_or(Ok(session), |why| Err(why.to_owned()))
    }

    /// `more` is added to the request.
    pub fn run(&mut self, request: Request, more: &Message) -> ckpt_audit_replay::Result<Value> {
        let steps: Vec<Vec<Vec<_>>> = (request.steps.iter())
            .map(|step| step.iter().map(|rows| rows.iter().map(|row| of_row(row)).collect()).collect())
            .collect();
        let [settings, in_float32] = request.settings;
        let name = if request.change.0.is_empty() { "baseline".to_owned() } else { request.change.to_string() };
        self.task.progress.stage(&format!("{name}: in PyTorch"), 0, 1);
        let reference = request.reference.map(|_| in_float32);
        let (shares, asked) = (request.shares, request.asked);
        let message = json!({"settings": settings, "reference": reference, "steps": steps, "shares": shares, "asked": asked, "sketch": more});
        self.ask(&message).map_err(Error::Device)
    }

    fn ask(&mut self, message: &Message) -> Result<Value, String> {
        self.link.send(message)?;
        loop {
            let answer = self.link.receive()?;
            let Some(id) = answer.get("read").as_u64() else { return Ok(answer) };
            let stored = self.tensors.get(&(id as usize)).ok_or("Python asked for a tensor that is not there")?;
            let count = stored.shape.iter().product::<u64>() as usize;
            for first in (0..count).step_by(PIECE) {
                let mut values = vec![0.0; PIECE.min(count - first)];
                self.model.floats(stored.id, first as u64, &mut values)?;
                self.link.send_bytes(&values.iter().flat_map(|it| it.to_ne_bytes()).collect::<Vec<_>>())?;
            }
        }
    }

    fn describe(&mut self, weights: &[Weight]) -> Vec<Message> {
        let tables = &self.task.subject.tables;
        let mut offer = |stored: &Stored| {
            self.tensors.insert(stored.id, stored.clone());
            json!({"id": stored.id, "dtype": stored.dtype.name(), "shape": stored.shape})
        };
        let describe = |Weight { name, stored, state, .. }: &Weight| {
            json!({
                "name": name,
                "plain_name": tables.tensors[stored.id].plain_key(),
                "tensor": offer(stored),
                "first_moment": state.get("exp_avg").or(state.get("momentum_buffer")).map(&mut offer),
                "second_moment": state.get("exp_avg_sq").map(&mut offer),
                "step": state.step,
                "decays": state.decays,
                "rate_share": state.rate_share,
                "is_left_out": state.is_left_out,
            })
        };
        weights
            .iter()
            .filter(|it| it.stored.dtype.is_half() || matches!(it.stored.dtype, Dtype::F32 | Dtype::F64))
            .map(describe)
            .collect()
    }
}

fn of_row(row: &Row) -> Message {
    let sequences = row.sequences.iter().map(|it| {
        let marks = it
            .marks
            .as_ref()
            .map(|marks| json!({"starts": marks.starts, "ends": marks.ends, "positions": marks.positions}));
        let side = format!("{:?}", it.side).to_lowercase();
        json!({
            "side": side, "ids": it.input_ids, "labels": it.labels, "mask": it.attention_mask, "types": it.types,
            "marks": marks,
        })
    });
    json!({"number": row.number, "sequences": sequences.collect::<Vec<_>>(), "label": row.label, "target": row.target})
}

/// Puts the fault in the words that a live step's gets, and gives the advice.
pub fn explain_fault(run: &mut Run, answer: &Value) -> Option<String> {
    let mut origin = answer.get("fault").get("origin").clone();
    // These rows are lines of the data file, which the report names by itself.
    if let Value::Map(entries) = &mut origin {
        entries.retain(|(key, _)| key != "row_count");
    }
    let (fault, operation) = run.first_non_finite.as_mut().zip(Operation::of(&origin))?;
    (fault.cause, fault.site) = (operation.cause(), operation.site().to_owned());
    Some(operation.advice())
}

impl Task<'_> {
    /// `because` is why the native engine does not run it.
    pub(super) fn run_in_pytorch(
        &self,
        files: &Files,
        because: Option<&str>,
        replayed: &mut Replayed,
    ) -> Result<(), String> {
        let mut session = Session::open(self, files)?;
        let (versions, change, steps) = (session.versions.clone(), self.change(), self.options.steps);
        let explain = |error| match error {
            Error::Refused(why) | Error::Device(why) if because.is_some() => why,
            error => self.explain(files.model, self.data.unwrap_or(&self.subject.label), error),
        };
        let mut runner = |request: Request| session.run(request, &Message::Null);
        let mut job = InPyTorch::from_files(
            &self.subject.tables.recipe,
            Data { rows: files.rows[0], course: &files.resumed.course, steps },
            &mut runner,
        );
        let (mut baseline, mut answer) = job.baseline().map_err(explain)?;
        let warmed = fidelity::with_warmup(&self.subject.tables.recipe, &baseline, &replayed.caveats);
        if let Some(recipe) = &warmed {
            job.use_recipe(recipe);
            (baseline, answer) = job.baseline().map_err(explain)?;
            baseline.notes.push(fidelity::WARMED.to_owned());
        }
        replayed.advice = explain_fault(&mut baseline, &answer);
        replayed.engine = Some(Engine::Torch);
        let because =
            because.and_then(|why| why.split(';').next()).map(|why| format!("the native engine refused: {why}"));
        baseline.notes.splice(..0, [format!("by the PyTorch engine ({versions})")].into_iter().chain(because));
        let baseline = self.take_baseline(baseline, files, replayed);

        if change.0.is_empty() {
            let search = job.search(&baseline, &replayed.suggested()).map_err(explain)?;
            replayed.take(search);
        } else {
            job.use_rows(files.rows[1]);
            replayed.fixes.push(job.judge(&baseline, change).map_err(explain)?);
        }
        Ok(())
    }
}
