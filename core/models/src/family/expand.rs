//! Lists the parameters of a class under a config.

use std::collections::HashMap;

use super::table::{Facts, Node, TermId};
use super::term::Scope;
use super::{Blueprint, dotted};
use crate::names::is_index;

/// Far more than any model has. A config can ask for any number of layers.
const MOST_NODES: usize = 1 << 19;

pub(crate) struct Expected {
    pub name: String,
    /// Whether the model has it. `None` if the config does not settle that.
    pub exists: Option<bool>,
    /// Whether loading can do without it.
    pub is_spare: bool,
    pub is_buffer: bool,
    /// With 0 for a size that is not known. `None` if not even its rank is.
    pub shape: Option<Vec<u64>>,
    /// What it may be tied to, and whether that is certain.
    pub tie: Option<(String, bool)>,
    facts: &'static Facts,
    sizes: &'static [Option<TermId>],
    scope: usize,
}

/// The parameters in the order of their registration, with those that the config leaves out.
pub(crate) struct Layout<'a> {
    pub parameters: Vec<Expected>,
    /// The length that the config gives each list of modules, by its name and dot, and the keys that give it.
    pub lists: HashMap<String, (u64, String)>,
    /// The nested models that the table does not describe, each with its dot.
    pub unknown: Vec<String>,
    /// Those that the model has for certain, and whose parameters are not certain.
    pub towers: Vec<String>,
    places: HashMap<String, usize>,
    scopes: Vec<Scope<'a>>,
    base_prefix: String,
    nodes_left: usize,
}

struct Place<'p> {
    /// Where the model that the node is in begins.
    model: &'p str,
    scope: usize,
    depth: usize,
    is_certain: bool,
}

impl<'a> Blueprint<'a> {
    /// `saved_length` gives the length of a list for which the config gives none. `None` if the model is absurdly large.
    pub fn layout(&self, saved_length: &dyn Fn(&str) -> u64) -> Option<Layout<'a>> {
        let mut layout = Layout {
            parameters: Vec::new(),
            lists: HashMap::new(),
            unknown: Vec::new(),
            towers: Vec::new(),
            places: HashMap::new(),
            scopes: Vec::new(),
            base_prefix: self.base_prefix(),
            nodes_left: MOST_NODES,
        };
        self.add_to(&mut layout, "", 0, true, saved_length)?;
        layout.places = layout.parameters.iter().enumerate().map(|(place, it)| (it.name.clone(), place)).collect();
        Some(layout)
    }

    fn add_to(
        &self,
        layout: &mut Layout<'a>,
        model: &str,
        depth: usize,
        is_certain: bool,
        saved_length: &dyn Fn(&str) -> u64,
    ) -> Option<()> {
        let (first, place) = (layout.parameters.len(), Place { model, scope: layout.scopes.len(), depth, is_certain });
        layout.scopes.push(self.scope.clone());
        for (base, nodes) in self.blocks() {
            self.add_nodes(layout, nodes, &format!("{model}{base}"), &mut Vec::new(), &place, saved_length)?;
        }
        for pattern in self.may_lack() {
            for parameter in &mut layout.parameters[first..] {
                parameter.is_spare |= pattern.is_match(&parameter.name).unwrap_or(false);
            }
        }
        Some(())
    }

    fn add_nodes(
        &self,
        layout: &mut Layout<'a>,
        nodes: &'static [Node],
        prefix: &str,
        indices: &mut Vec<u64>,
        place: &Place,
        saved_length: &dyn Fn(&str) -> u64,
    ) -> Option<()> {
        for node in nodes {
            layout.nodes_left = layout.nodes_left.checked_sub(1)?;
            match node {
                Node::Module(name, children) => {
                    self.add_nodes(layout, children, &dotted(prefix, name), indices, place, saved_length)?
                }
                Node::List(count, children) => {
                    let length = self.scope.size(*count, indices);
                    if let Some(length) = length.filter(|_| place.is_certain) {
                        layout.lists.insert(prefix.to_owned(), (length, self.scope.cite(*count)));
                    }
                    for index in 0..length.unwrap_or_else(|| saved_length(prefix)) {
                        indices.push(index);
                        self.add_nodes(layout, children, &format!("{prefix}{index}."), indices, place, saved_length)?;
                        indices.pop();
                    }
                }
                Node::Part(name, facts) => {
                    let exists = self.scope.holds(facts.condition, indices);
                    let Some(nested) = &facts.model else {
                        layout.parameters.push(self.expected(format!("{prefix}{name}"), facts, exists, indices, place));
                        continue;
                    };
                    let (model, is_certain) =
                        (dotted(prefix, name), place.is_certain && exists == Some(true) && nested.3);
                    let inner = self.nested(nested, place.depth);
                    if exists == Some(true) && place.is_certain && (inner.is_none() || !is_certain) {
                        layout.towers.push(model.clone());
                    }
                    match inner {
                        _ if exists == Some(false) => {}
                        Some(inner) => inner.add_to(layout, &model, place.depth + 1, is_certain, saved_length)?,
                        None => layout.unknown.push(model),
                    }
                }
            }
        }
        Some(())
    }

    fn expected(
        &self,
        name: String,
        facts: &'static Facts,
        exists: Option<bool>,
        indices: &[u64],
        place: &Place,
    ) -> Expected {
        let holds = |condition| self.scope.holds(condition, indices);
        let shape = facts.shapes.iter().find(|shape| holds(shape[0]) == Some(true)).map(|shape| &shape[1..]);
        let size =
            |term: &Option<TermId>| term.filter(|_| place.is_certain).and_then(|term| self.scope.size(term, indices));
        let mut ties = facts.ties.iter().map(|(condition, source)| (holds(*condition), source));
        let tie = ties.find(|(is_tied, _)| *is_tied != Some(false));
        Expected {
            // The vector that masks speech in training is meant to start anew: published fine-tunes lack it.
            is_spare: !place.is_certain || name.ends_with("masked_spec_embed"),
            name,
            exists: exists.filter(|_| place.is_certain),
            is_buffer: facts.buffer,
            shape: shape.map(|sizes| sizes.iter().map(|term| size(term).unwrap_or(0)).collect()),
            tie: tie.map(|(is_tied, source)| (format!("{}{source}", place.model), is_tied.is_some())),
            facts,
            sizes: shape.unwrap_or_default(),
            scope: place.scope,
        }
    }
}

impl Layout<'_> {
    /// The place of the parameter with exactly this name, unless the config leaves it out.
    pub fn place(&self, name: &str) -> Option<usize> {
        self.places.get(name).copied().filter(|&place| self.parameters[place].exists != Some(false))
    }

    /// The names that loading tries for a key: a model with a head takes the keys of one without, and the reverse.
    pub fn spellings(&self, name: &str) -> impl Iterator<Item = String> {
        let stripped = name.strip_prefix(&self.base_prefix).map(str::to_owned);
        stripped.into_iter().chain([format!("{}{name}", self.base_prefix), name.to_owned()])
    }

    pub fn find(&self, name: &str) -> Option<usize> {
        self.spellings(name).find_map(|name| self.place(&name))
    }

    /// The keys that leave out the parameter of this name.
    pub fn left_out_by(&self, name: &str) -> Option<String> {
        let parameter = &self.parameters[self.spellings(name).find_map(|name| self.places.get(&name).copied())?];
        Some(self.scopes[parameter.scope].cite(parameter.facts.condition?))
    }

    /// The keys that give one size of a parameter.
    pub fn cite(&self, parameter: &Expected, axis: usize) -> String {
        parameter.sizes[axis].map(|term| self.scopes[parameter.scope].cite(term)).unwrap_or_default()
    }

    /// Parameters of one layer that hang on the same unsettled condition are all there, or none is.
    pub fn fate<'p>(&self, parameter: &'p Expected) -> Option<(usize, TermId, &'p str)> {
        let condition = parameter.facts.condition.filter(|&term| self.scopes[parameter.scope].is_nameable(term))?;
        let after_index = |(at, _): (usize, _)| is_index(parameter.name[..at].rsplit('.').next()?).then_some(at);
        let layer = parameter.name.rmatch_indices('.').find_map(after_index).or(parameter.name.rfind('.'));
        Some((parameter.scope, condition, &parameter.name[..layer.unwrap_or(0)]))
    }

    /// Whether the config could tie it, and says not to.
    pub fn is_untied(parameter: &Expected) -> bool {
        parameter.tie.is_none() && !parameter.facts.ties.is_empty()
    }
}
