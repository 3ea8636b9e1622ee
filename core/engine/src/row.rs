//! One data row, token by token.

use ckpt_audit_data::{Dataset, ShownSequence, ShownToken};
use ckpt_audit_recipe::Given;
use ckpt_audit_store as store;
use serde::Serialize;

use crate::discover::discover;
use crate::load::{Opened, model_folders, open};
use crate::{Request, base};

#[derive(Debug, Serialize)]
pub struct RowView {
    pub row: u64,
    pub columns: Vec<String>,
    pub sequences: Vec<SequenceView>,
}

#[derive(Debug, Serialize)]
pub struct SequenceView {
    pub side: &'static str,
    pub tokens: Vec<TokenView>,
}

#[derive(Debug, Serialize)]
pub struct TokenView {
    pub id: i64,
    pub text: Option<String>,
    pub label: Option<i64>,
    /// Whether the loss counts it, after truncation and the shift.
    pub supervised: bool,
    pub attended: bool,
    pub cut: bool,
    /// In a span row: `start`, `end` or both.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub span: Vec<&'static str>,
}

/// The request's one path, if it has one, gives the tokenizer and the recipe. It need not hold weights.
pub fn show_row(request: &Request, number: u64) -> Result<RowView, String> {
    let path = request.data.as_ref().ok_or("showing a row needs --data")?;
    let model = match &request.paths[..] {
        [] => None,
        [only] => {
            let mut input = discover(&request.paths).remove(0);
            let first = open(&mut input).into_iter().next();
            let bare = || store::is_folder(only).then(|| Opened { folder: only.clone(), ..Opened::default() });
            Some(first.or_else(bare).ok_or_else(|| input.errors.join("; "))?)
        }
        _ => return Err("give one model with --row: its tokenizer reads the row".to_owned()),
    };
    let base = request.base.clone().or_else(|| base::named_by(model.as_ref()?));
    let folders = model.as_ref().map_or(Vec::from_iter(base.clone()), |model| model_folders(model, base.as_ref()));
    let given = Given::read(&request.configs, &request.settings).map_err(|error| error.to_string())?;
    let given = crate::locate::given_data(Some(path), given).given;
    let recipe = given.recipe_for(&model.iter().flat_map(|model| &model.files).collect::<Vec<_>>());
    RowView::of(&Dataset::open(path, &folders, &recipe).map_err(|error| error.to_string())?, number)
}

impl RowView {
    pub(crate) fn of(data: &Dataset, number: u64) -> Result<Self, String> {
        let shown = data.show(number).map_err(|error| error.to_string())?;
        let token = |ShownToken { id, text, label, supervised, attended, cut, span }| TokenView {
            id,
            text,
            label,
            supervised: supervised && !cut,
            attended,
            cut,
            span: ["start", "end"].into_iter().zip(span).filter_map(|(name, is_it)| is_it.then_some(name)).collect(),
        };
        let sequence = |shown: ShownSequence| SequenceView {
            side: shown.side.name(),
            tokens: shown.tokens.into_iter().map(token).collect(),
        };
        let sequences = shown.sequences.into_iter().map(sequence).collect();
        Ok(Self { row: shown.number, columns: shown.columns, sequences })
    }
}
