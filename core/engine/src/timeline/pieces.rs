//! Finds the files and folders that are saves, or parts of one.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use ckpt_audit_store as store;

use super::names::Name;
use crate::Audited;
use crate::discover::{is_byproduct, name, state_kind};

/// A file or folder, with the checkpoints that were found in it.
pub(super) struct Piece<'a> {
    pub path: &'a Path,
    pub is_file: bool,
    pub name: Name,
    /// Where in its name the number is that orders it.
    pub number: Option<Range<usize>>,
    pub checkpoints: Vec<&'a Audited>,
}

impl<'a> Piece<'a> {
    pub fn folder(&self) -> &'a Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    pub fn digits(&self) -> Option<&str> {
        Some(self.name.text(self.number.as_ref()?))
    }

    pub fn count(&self) -> Option<u64> {
        self.digits()?.parse().ok()
    }

    /// Whether a file or folder inside it is only kept there, like predictions and merged models.
    pub fn is_extra(&self, path: &Path) -> bool {
        path.ancestors().take_while(|it| *it != self.path && it.starts_with(self.path)).any(is_byproduct)
    }

    /// Its checkpoints, without the extras.
    pub fn own(&self) -> impl Iterator<Item = &'a Audited> {
        self.checkpoints.iter().copied().filter(|audited| !self.is_extra(Path::new(&audited.path)))
    }

    pub fn layout(&self) -> Option<u64> {
        self.own().filter_map(|audited| audited.contents.layout).reduce(u64::wrapping_add)
    }
}

/// `given` are the paths that the user named. A number in a folder above them, as in `model-2024/run`, says nothing.
pub(super) fn find<'a>(given: &[PathBuf], checkpoints: &[&'a Audited]) -> Vec<Piece<'a>> {
    let given: HashSet<&Path> = given.iter().map(PathBuf::as_path).collect();
    let around = |audited: &'a Audited| {
        let path = Path::new(&audited.path);
        let is_given = |it: &&Path| it.ancestors().any(|outer| given.contains(outer));
        let folder = path.parent().filter(|folder| given.contains(path) && store::is_file(path) && !is_given(folder));
        path.ancestors().take_while(is_given).chain(folder).collect::<Vec<_>>()
    };
    let mut all = BTreeMap::new();
    for (audited, path) in checkpoints.iter().flat_map(|&it| around(it).into_iter().map(move |path| (it, path))) {
        let new = || {
            let is_file = store::is_file(path);
            let name = Name::new(&name(path), is_file);
            Piece { path, is_file, number: name.counted(), name, checkpoints: Vec::new() }
        };
        all.entry(path).or_insert_with(new).checkpoints.push(audited);
    }
    let files = checkpoints.iter().flat_map(|audited| &audited.contents.files).map(|file| file.path.as_path());
    let states: HashSet<_> = files.filter_map(|file| Some((file.parent()?, state_kind(file)?))).collect();
    number_siblings(&mut all, &states);

    let mut saves: BTreeMap<&Path, Vec<&Audited>> = BTreeMap::new();
    for &audited in checkpoints {
        let pieces: Vec<_> = around(audited).into_iter().map(|path| &all[path]).collect();
        if let Some(save) = save_among(&pieces, &states) {
            saves.entry(save).or_default().push(audited);
        }
    }
    saves.into_iter().filter_map(|(path, checkpoints)| Some(Piece { checkpoints, ..all.remove(path)? })).collect()
}

type States<'a> = HashSet<(&'a Path, &'static str)>;

/// Of the pieces around a checkpoint, innermost first: the numbered one that a trainer keeps its state in, or else the
/// first that is numbered, or else one that its own contents may place.
fn save_among<'a>(pieces: &[&Piece<'a>], states: &States) -> Option<&'a Path> {
    let named = || pieces.iter().filter(|piece| !is_byproduct(piece.path));
    let numbered = || named().filter(|piece| piece.number.is_some());
    let has_state =
        |piece: &&&Piece| ["rng_state", "random_states"].iter().any(|kind| states.contains(&(piece.path, kind)));
    let Some(save) = numbered().find(has_state).or_else(|| numbered().next()) else {
        let file = pieces.first().filter(|piece| piece.is_file && !is_byproduct(piece.path));
        let pick = named().take(2).find(|piece| piece.name.is_pick());
        return pick.or(file).map(|piece| piece.path);
    };
    // `checkpoint-100/global_step100` is one save.
    let outer = numbered().skip_while(|piece| piece.path != save.path);
    outer.take_while(|piece| piece.count() == save.count()).last().map(|piece| piece.path)
}

/// Orders names that are alike by the number in which they differ.
fn number_siblings(all: &mut BTreeMap<&Path, Piece>, states: &States) {
    let mut alike: HashMap<_, Vec<&mut Piece>> = HashMap::new();
    // accelerate numbers the models within one save.
    for piece in all.values_mut().filter(|piece| !states.contains(&(piece.folder(), "random_states"))) {
        let pattern = (piece.folder(), piece.is_file, piece.name.series(None), piece.name.numbers().len());
        alike.entry(pattern).or_default().push(piece);
    }
    for mut siblings in alike.into_values().filter(|siblings| are_one_model(siblings)) {
        let numbers: Vec<_> = siblings.iter().map(|piece| piece.name.numbers()).collect();
        let column = |at: usize| -> Vec<u64> {
            siblings.iter().zip(&numbers).filter_map(|(piece, its)| piece.name.text(&its[at]).parse().ok()).collect()
        };
        let varies = |&at: &usize| column(at).windows(2).any(|pair| pair[0] != pair[1]);
        let varying: Vec<_> = (0..numbers[0].len()).filter(varies).collect();
        // An epoch and a step rise together.
        let rise_together = |a: usize, b: usize| {
            let mut pairs: Vec<_> = column(a).into_iter().zip(column(b)).collect();
            pairs.sort_unstable();
            pairs.is_sorted_by_key(|pair| pair.1)
        };
        let Some(&finest) = varying.iter().max_by_key(|&&at| column(at).into_iter().max()) else { continue };
        let is_count = |&at: &usize| siblings[0].name.may_count(&numbers[0][at]) && rise_together(finest, at);
        if varying.iter().all(is_count) && (varying.len() == 1 || siblings[0].number.is_none()) {
            siblings.iter_mut().zip(&numbers).for_each(|(piece, its)| piece.number = Some(its[finest].clone()));
        }
    }
}

/// `resnet18.pth` and `resnet50.pth` are not.
fn are_one_model(siblings: &[&mut Piece]) -> bool {
    let layouts: Vec<_> = siblings.iter().filter_map(|piece| Some((piece.name.part(), piece.layout()?))).collect();
    let parts: HashSet<_> = layouts.iter().map(|(part, _)| part).collect();
    parts.len() == layouts.len() || layouts.iter().collect::<HashSet<_>>().len() < layouts.len()
}
