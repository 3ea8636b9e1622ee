//! Puts saved tensors into a class's parameters as `from_pretrained` does, and says what becomes of each.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};

use ckpt_audit_sdk::text::grouped;
use ckpt_audit_sdk::{Fit, Loading, Model, Parameter, Role, Stray, Tensor};

use crate::family::{Blueprint, Conversion, Expected, Layout, Renamed, Renamer};
use crate::names::{self, is_index, tails, template};
use crate::structure;
use crate::weights::Weights;

/// How many parts of a key may be a prefix that a training loop's own wrapper added.
const MOST_PREFIXES: usize = 3;

pub(crate) fn model(weights: &Weights) -> Model {
    let mut model = by_table(weights).unwrap_or_else(|| structure::model(weights));
    (model.origin, model.config) = (weights.config_file.origin, weights.config_file.index);
    if !weights.is_whole {
        let is_absent =
            |parameter: &&mut Parameter| matches!(parameter.loading, Loading::Missing | Loading::OtherCount);
        model.parameters.iter_mut().filter(is_absent).for_each(|parameter| parameter.loading = Loading::Optional);
    }
    model
}

fn by_table(weights: &Weights) -> Option<Model> {
    let named = Blueprint::named_by(weights.config);
    let is_stock = named.is_some() && !weights.may_have_own_code();
    let named = named.filter(|class| !is_saved_for_use_without_head(class, weights));
    let blueprint = named.or_else(|| Blueprint::auto(weights.config, "AutoModel")).filter(|_| !weights.is_foreign)?;
    let loaded = Loaded::new(&blueprint, weights)?;
    let mut model = Model::default();
    model.parameters = loaded.parameters();
    (model.class, model.strays) = (blueprint.name.to_owned(), loaded.strays(&blueprint, &model.parameters));

    // A class of the model's own may load what transformers' has no place for, in place of what it misses.
    let is_wanting = |parameter: &Parameter| matches!(parameter.loading, Loading::Missing | Loading::OtherShape);
    let is_unexplained = |(tensor, stray): (&Tensor, &Stray)| {
        tensor.role == Role::Weight && stray.fit != Fit::LeftOut && names::wrapper(tensor.key()).is_none()
    };
    let is_another = model.parameters.iter().any(is_wanting) && loaded.left().zip(&model.strays).any(is_unexplained);
    (is_stock || !is_another).then_some(model)
}

/// Embedding models are saved and loaded bare, and many keep the config of the model that they were made from.
fn is_saved_for_use_without_head(class: &Blueprint, weights: &Weights) -> bool {
    let is_pretraining = ["ForMaskedLM", "ForPreTraining"].iter().any(|task| class.name.ends_with(task));
    let base = class.base_prefix();
    (is_pretraining || weights.is_for_embeddings) && !weights.tensors.iter().any(|it| it.key().contains(&base))
}

/// A tensor in a parameter.
#[derive(Clone, Copy)]
pub(crate) struct Piece<'t> {
    pub tensor: &'t Tensor,
    pub conversion: Option<Conversion>,
    /// Whether it is split over several.
    pub is_shared: bool,
}

pub(crate) struct Loaded<'a, 't> {
    pub layout: Layout<'a>,
    /// Those of each of the layout's parameters.
    pub pieces: Vec<Vec<Piece<'t>>>,
    /// The tensors that found no place, each with the name that it was given.
    left: Vec<(&'t Tensor, String)>,
    is_quantized: bool,
}

impl<'a, 't> Loaded<'a, 't> {
    pub fn new(blueprint: &Blueprint<'a>, weights: &Weights<'t>) -> Option<Self> {
        let keys = weights.tensors.iter().map(|tensor| (tensor.key(), *tensor));
        Self::among(blueprint, keys.collect(), &[], weights.is_quantized())
    }

    /// `others` are further names in the model, which show how long its lists are.
    pub fn among(
        blueprint: &Blueprint<'a>,
        mut keys: Vec<(&str, &'t Tensor)>,
        others: &[&str],
        is_quantized: bool,
    ) -> Option<Self> {
        keys.sort_by_key(|(key, _)| *key);
        let rules = blueprint.rules();
        let mut renamer = Renamer::new(&rules);
        let renamed: Vec<_> = keys.iter().map(|(key, _)| renamer.rename(key)).collect();
        let all_names = || renamed.iter().flat_map(|it| &it.names).map(String::as_str).chain(others.iter().copied());
        let layout = layout_among(blueprint, all_names)?;
        let mut loaded =
            Self { pieces: vec![Vec::new(); layout.parameters.len()], layout, left: Vec::new(), is_quantized };
        for ((key, tensor), mut renamed) in keys.into_iter().zip(renamed) {
            let is_code = is_quantized && matches!(tensor.role, Role::Weight | Role::PackedBits);
            let as_weights = weights_of_codes(key).filter(|_| is_code);
            let is_taken = loaded.take(tensor, &renamed)
                || loaded.layout.place(key).is_some() && loaded.take(tensor, &unchanged(key))
                || as_weights.into_iter().flatten().any(|weight| loaded.take(tensor, &renamer.rename(&weight)));
            if !is_taken {
                loaded.left.push((tensor, renamed.names.swap_remove(0)));
            }
        }
        Some(loaded)
    }

    fn take(&mut self, tensor: &'t Tensor, Renamed { names, conversion }: &Renamed) -> bool {
        let places: Vec<_> = names.iter().filter_map(|name| self.layout.find(name)).collect();
        let piece = Piece { tensor, conversion: *conversion, is_shared: names.len() > 1 };
        places.iter().for_each(|&place| self.pieces[place].push(piece));
        !places.is_empty()
    }

    pub fn left(&self) -> impl Iterator<Item = &'t Tensor> {
        self.left.iter().map(|(tensor, _)| *tensor)
    }

    /// The one tensor that a parameter is, or is tied to.
    pub fn tensor(&self, place: usize) -> Option<&'t Tensor> {
        let source = || self.layout.place(&self.layout.parameters[place].tie.as_ref()?.0);
        match self.pieces[if self.pieces[place].is_empty() { source()? } else { place }][..] {
            [Piece { tensor, conversion: None, .. }] => Some(tensor),
            _ => None,
        }
    }

    /// Those that the config does not leave out.
    pub fn parameters(&self) -> Vec<Parameter> {
        let layout = &self.layout;
        let all = || layout.parameters.iter().zip(&self.pieces).filter(|(expected, _)| expected.exists != Some(false));
        let saved = || all().filter(|(_, pieces)| !pieces.is_empty()).map(|(expected, _)| expected);
        let owner = |expected: &'_ Expected| expected.tie.as_ref().map_or(&expected.name, |(source, _)| source).clone();
        let supplied: HashSet<_> = saved().map(owner).collect();
        let witnessed: HashSet<_> = saved().filter(|it| it.exists.is_none()).filter_map(|it| layout.fate(it)).collect();
        let places: HashMap<_, _> = all().enumerate().map(|(place, (expected, _))| (&expected.name, place)).collect();
        // A quantizer may take a module's fused parameters apart, under names of its own.
        let modules_left = self.left.iter().filter(|_| self.is_quantized).flat_map(|(_, name)| layout.spellings(name));
        let recast: HashSet<_> = modules_left.flat_map(|name| modules_around(&name)).collect();

        let describe = |(expected, pieces): (&Expected, &Vec<Piece>)| {
            let (module, leaf) = expected.name.rsplit_once('.').unwrap_or_default();
            let is_recast =
                recast.contains(module) && (!matches!(leaf, "weight" | "bias") || module.ends_with("router"));
            let is_needed =
                expected.exists.is_some() || layout.fate(expected).is_some_and(|it| witnessed.contains(&it));
            let tied_to = expected.tie.as_ref().map(|(source, is_certain)| (places.get(source), *is_certain));
            let mut parameter = Parameter::default();
            (parameter.loading, parameter.detail) = match () {
                _ if !pieces.is_empty() => self.misfit(expected, pieces).unwrap_or((Loading::Saved, String::new())),
                _ if supplied.contains(&owner(expected)) => (Loading::Tied, String::new()),
                _ if !is_needed || expected.is_spare || is_recast || tied_to.is_some() => Default::default(),
                _ if Layout::is_untied(expected) => (Loading::Missing, "tie_word_embeddings = False".to_owned()),
                _ => (Loading::Missing, String::new()),
            };
            (parameter.name, parameter.shape) = (expected.name.clone(), expected.shape.clone().unwrap_or_default());
            parameter.tensors = pieces.iter().map(|piece| piece.tensor.index).collect();
            parameter.tied_to = tied_to.and_then(|(place, is_certain)| place.copied().filter(|_| is_certain));
            parameter
        };
        let is_lost = |tower: &&String| {
            self.left().all(|tensor| tensor.role == Role::Buffer) && !saved().any(|it| it.name.starts_with(*tower))
        };
        let lost = layout.towers.iter().filter(is_lost).map(|tower| {
            let mut parameter = Parameter::default();
            (parameter.name, parameter.loading) = (format!("{tower}*"), Loading::Missing);
            parameter
        });
        all().map(describe).chain(lost).collect()
    }

    fn misfit(&self, expected: &Expected, pieces: &[Piece]) -> Option<(Loading, String)> {
        let Piece { tensor, conversion, is_shared } = pieces[0];
        let shape = expected.shape.as_deref().unwrap_or_default();
        // What ZeRO-3 did not gather is empty, and codes are packed in their own ways.
        let has_shapes = pieces.iter().all(|Piece { tensor, .. }| {
            tensor.numel() > 0
                && tensor.role != Role::PackedBits
                && (!self.is_quantized || tensor.key().ends_with(".weight"))
        });
        let Some(Conversion { sources, stacks, .. }) = conversion else {
            expected.shape.as_ref().filter(|_| has_shapes)?;
            if shape.len() != tensor.shape.len() {
                return Some((
                    Loading::OtherShape,
                    format!("{} dimensions, but the shape is {:?}", shape.len(), tensor.shape),
                ));
            }
            let axis = (0..shape.len()).find(|&axis| shape[axis] != 0 && shape[axis] != tensor.shape[axis])?;
            let (keys, found) = (self.layout.cite(expected, axis), tensor.shape[axis]);
            let size = if keys.ends_with(&format!(" = {}", shape[axis])) {
                String::new()
            } else {
                format!(", for a size of {}", shape[axis])
            };
            return Some((Loading::OtherShape, format!("{keys}{size}, but the size is {found}")));
        };
        let mut counts = vec![0u64; sources];
        pieces.iter().filter_map(|piece| piece.conversion).for_each(|it| counts[it.source.min(sources - 1)] += 1);
        let experts = shape.first().filter(|&&experts| stacks && !is_shared && experts > 0);
        let wanted = experts.copied().or(counts.iter().copied().max())?;
        if let Some(found) = counts.iter().find(|&&count| count != wanted) {
            let detail = match experts {
                Some(_) => format!("{}, but {found} experts are saved whole", self.layout.cite(expected, 0)),
                None => format!("a weight that is joined from {sources} kinds of tensor, but one kind is lacking"),
            };
            return Some((Loading::OtherCount, detail));
        }
        let size = shape.iter().try_fold(1u64, |size, &length| size.checked_mul(length))?;
        let found = pieces.iter().fold(0u64, |found, piece| found.saturating_add(piece.tensor.numel()));
        (stacks && has_shapes && !is_shared && !shape.is_empty() && size > 0 && size != found).then(|| {
            let keys: Vec<_> = (0..shape.len()).map(|axis| self.layout.cite(expected, axis)).collect();
            let detail = format!("{}, for {} values, but there are {}", keys.join(", "), grouped(size), grouped(found));
            (Loading::OtherShape, detail)
        })
    }

    /// One for each tensor that is left.
    fn strays(&self, blueprint: &Blueprint, parameters: &[Parameter]) -> Vec<Stray> {
        let is_vacant = |parameter: &&Parameter| parameter.tensors.is_empty();
        let has_missing = parameters.iter().any(|parameter| parameter.loading == Loading::Missing);
        let vacant: HashSet<_> = parameters.iter().filter(is_vacant).map(|parameter| parameter.name.as_str()).collect();
        let rules = if has_missing { blueprint.rules() } else { Vec::new() };
        let mut renamer = Renamer::new(&rules);
        let mut fills_a_gap = |key: &str| {
            let places = renamer.rename(key).names.into_iter().filter_map(|name| self.layout.find(&name));
            places.into_iter().any(|place| vacant.contains(self.layout.parameters[place].name.as_str()))
        };
        let surplus = self.surplus_layers();
        let explain = |(tensor, name): &(&Tensor, String)| {
            let key = tensor.key();
            let mut wrapped = || {
                let by_known = names::wrapper(key).filter(|_| fills_a_gap(tensor.plain_key()));
                let mut inner = tails(key).skip(1).take(MOST_PREFIXES);
                by_known.or_else(|| {
                    inner.find(|inner| fills_a_gap(inner)).map(|inner| key[..key.len() - inner.len()].to_owned())
                })
            };
            let left_out = || {
                let weight = self.layout.find(&format!("{}.weight", name.strip_suffix(".bias")?))?;
                let is_used = self.layout.parameters[weight].exists.is_some() && tensor.role == Role::Weight;
                self.layout.left_out_by(name).filter(|_| is_used && !tensor.is_all_zero())
            };
            let mut stray = Stray::default();
            (stray.tensor, stray.fit) = (tensor.index, Fit::NoPlace);
            if let Some(keys) = surplus.get(&tensor.index).cloned().or_else(left_out) {
                (stray.fit, stray.detail) = (Fit::LeftOut, keys);
            } else if let Some(wrapper) = has_missing.then(&mut wrapped).flatten() {
                (stray.fit, stray.detail) = (Fit::Wrapped, wrapper);
            }
            stray
        };
        self.left.iter().map(explain).collect()
    }

    /// The tensors of layers past the config's last, with the keys that end the list. A layer that has modules of its
    /// own is something else, such as one that predicts further tokens.
    fn surplus_layers(&self) -> HashMap<usize, String> {
        let mut layers = HashMap::<_, Vec<_>>::new();
        for (tensor, name) in self.left.iter().filter(|(tensor, _)| tensor.role == Role::Weight) {
            let beyond = |name: String| {
                let (list, index) = indices(&name)
                    .find(|(list, index)| self.layout.lists.get(*list).is_some_and(|it| *index >= it.0))?;
                Some(((list.to_owned(), index), template(&name)))
            };
            if let Some((layer, template)) = self.layout.spellings(name).find_map(beyond) {
                layers.entry(layer).or_default().push((tensor.index, template));
            }
        }
        let known: HashSet<_> =
            self.layout.parameters.iter().filter(|_| !layers.is_empty()).map(|it| template(&it.name)).collect();
        layers.retain(|_, tensors| tensors.iter().all(|(_, template)| known.contains(template)));
        let with_keys = layers.into_iter().flat_map(|((list, _), tensors)| {
            let keys = &self.layout.lists[&list].1;
            tensors.into_iter().map(move |(tensor, _)| (tensor, keys.clone()))
        });
        with_keys.collect()
    }
}

/// The layout, in which a list whose length the config does not give is as long as these names show.
pub(crate) fn layout_among<'a, 'n, Names: Iterator<Item = &'n str>>(
    blueprint: &Blueprint<'a>,
    names: impl Fn() -> Names,
) -> Option<Layout<'a>> {
    let (lengths, base) = (OnceCell::new(), blueprint.base_prefix());
    blueprint.layout(&|list| {
        let lengths = lengths.get_or_init(|| {
            let mut lengths = HashMap::<_, u64>::new();
            for (list, index) in names().flat_map(indices) {
                let length = lengths.entry(list.strip_prefix(&base).unwrap_or(list)).or_default();
                *length = index.saturating_add(1).max(*length);
            }
            lengths
        });
        lengths.get(list.strip_prefix(&base).unwrap_or(list)).copied().unwrap_or(0)
    })
}

/// Each index in a name, after the part of the name that comes before it.
pub(crate) fn indices(name: &str) -> impl Iterator<Item = (&str, u64)> {
    tails(name).filter_map(move |tail| {
        let part = tail.split('.').next().filter(|part| is_index(part))?;
        Some((&name[..name.len() - tail.len()], part.parse().ok()?))
    })
}

fn modules_around(name: &str) -> Vec<String> {
    name.match_indices('.').map(|(at, _)| name[..at].to_owned()).collect()
}

fn unchanged(key: &str) -> Renamed {
    Renamed { names: vec![key.to_owned()], conversion: None }
}

/// The weights that a quantizer's codes may stand for: `fc.qweight`, `fc.weight._data` and `experts.up_blocks`.
fn weights_of_codes(key: &str) -> Option<[String; 3]> {
    let (module, leaf) =
        key.rsplit_once('.').filter(|(_, leaf)| !["bias", "zero", "scale"].iter().any(|it| leaf.contains(it)))?;
    let fused = leaf.rsplit_once('_').map_or(leaf, |(fused, _)| fused);
    Some([format!("{module}.weight"), module.to_owned(), format!("{module}.{fused}")])
}
