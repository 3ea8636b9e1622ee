//! Joins pieces into saves, and saves into runs in the order in which they were made.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use super::Contents;
use super::pieces::Piece;

/// What was saved at one moment: one file or folder, or several such as a GAN's two models.
pub(super) struct Moment<'a> {
    /// The first is the one to name.
    pub pieces: Vec<Piece<'a>>,
    series: Series,
    pub step: u64,
}

/// Whether they are files, and the words that their names share.
type Series = (bool, Vec<String>);
/// A way to tell from its contents how far a save had come. The last of the pair is the step to show.
type Measure = fn(&Contents) -> Option<(u64, u64)>;

const STEP: Measure = |it| it.step;
const EPOCH: Measure = |it| Some((0, it.epoch?));
/// It starts again with a fresh optimizer, so it only places a save that has no number.
const UPDATES: Measure = |it| Some((0, it.updates?));

impl Moment<'_> {
    fn number(&self) -> Option<u64> {
        self.pieces[0].count()
    }

    fn stored(&self, measure: Measure) -> Option<(u64, u64)> {
        self.pieces.iter().flat_map(Piece::own).find_map(|audited| measure(&audited.contents))
    }

    fn run(&self) -> Vec<String> {
        self.pieces[0].name.run(self.pieces[0].number.as_ref())
    }

    fn layouts(&self) -> impl Iterator<Item = u64> {
        self.pieces.iter().filter_map(Piece::layout)
    }
}

/// Each run's folder and its saves, earliest first.
pub(super) fn runs<'a>(pieces: Vec<Piece<'a>>) -> Vec<(&'a Path, Vec<Moment<'a>>)> {
    let mut folders: BTreeMap<&Path, Vec<Piece>> = BTreeMap::new();
    pieces.into_iter().for_each(|piece| folders.entry(piece.folder()).or_default().push(piece));
    let in_folder =
        |(folder, pieces)| by_run(moments(pieces)).into_iter().flat_map(order).map(move |run| (folder, run));
    folders.into_iter().flat_map(in_folder).collect()
}

fn moments(pieces: Vec<Piece>) -> Vec<Moment> {
    let mut alike: BTreeMap<_, Vec<Moment>> = BTreeMap::new();
    for piece in pieces {
        // kohya keeps the state of NAME.safetensors in the folder NAME-state.
        let series = (piece.is_file || piece.name.part() == ["state"], piece.name.series(piece.number.as_ref()));
        let moments = alike.entry((series.clone(), piece.count())).or_default();
        let has_room = |it: &&mut Moment| it.pieces.iter().all(|other| other.name.part() != piece.name.part());
        match moments.iter_mut().find(has_room) {
            Some(moment) => moment.pieces.push(piece),
            None => moments.push(Moment { pieces: vec![piece], series, step: 0 }),
        }
    }
    let mut moments: Vec<_> = alike.into_values().flatten().collect();
    for moment in &mut moments {
        let is_generator = |piece: &Piece| piece.name.model().is_some_and(|model| model.contains('g'));
        moment.pieces.sort_by_key(|it| (!it.name.part().is_empty(), !is_generator(it), it.name.model().is_none()));
    }
    moments
}

/// Saves with a number are one run by their names. One without joins them by its name and its weights' shapes.
fn by_run(moments: Vec<Moment>) -> Vec<Vec<Moment>> {
    let (numbered, others): (Vec<_>, Vec<_>) = moments.into_iter().partition(|moment| moment.number().is_some());
    let mut runs: BTreeMap<_, Vec<Moment>> = BTreeMap::new();
    numbered.into_iter().for_each(|moment| runs.entry(moment.run()).or_default().push(moment));
    let mut names: HashMap<u64, HashSet<Vec<String>>> = HashMap::new();
    for (name, run) in &runs {
        run.iter()
            .flat_map(Moment::layouts)
            .for_each(|layout| _ = names.entry(layout).or_default().insert(name.clone()));
    }

    let mut unnumbered: BTreeMap<_, Vec<Moment>> = BTreeMap::new();
    for moment in others {
        let (Some(layout), own_name) = (moment.layouts().next(), moment.run()) else { continue };
        let Piece { name, is_file, .. } = &moment.pieces[0];
        let joined = names.get(&layout).map(|names| {
            names.get(&own_name).or(names.iter().next().filter(|_| names.len() == 1 && own_name.is_empty()))
        });
        // `fold_1.pt` and `fold_2.pt` are two runs, whatever steps they hold.
        let is_apart = name.numbers().iter().any(|number| !name.may_count(number)) && !name.is_pick();
        match joined {
            _ if is_apart => {}
            Some(Some(name)) => runs.entry(name.clone()).or_default().push(moment),
            Some(None) => {}
            None if *is_file && moment.stored(STEP).is_some() => {
                unnumbered.entry((layout, None)).or_default().push(moment)
            }
            None => unnumbered.entry((layout, Some(own_name))).or_default().push(moment),
        }
    }
    runs.into_values().chain(unnumbered.into_values().filter(|run| run.len() > 1)).collect()
}

/// Orders saves by what is stored in them. A series that stores nothing is a run of its own, in the order of its numbers.
fn order(moments: Vec<Moment>) -> Vec<Vec<Moment>> {
    let has_unnumbered = moments.iter().any(|moment| moment.number().is_none());
    let measures = [Some(STEP), Some(EPOCH), has_unnumbered.then_some(UPDATES)];
    let chosen =
        measures.into_iter().enumerate().find_map(|(at, it)| Some((at == 0, it.filter(|&it| tells(it, &moments))?)));
    let (is_step, measure) = chosen.unwrap_or((false, |_| None));

    let mut all_series: BTreeMap<_, Vec<Moment>> = BTreeMap::new();
    moments
        .into_iter()
        .for_each(|it| all_series.entry((it.number().is_none(), it.series.clone())).or_default().push(it));
    let (mut runs, mut placed) = (Vec::new(), Vec::new());
    for mut series in all_series.into_values() {
        series.sort_by_key(Moment::number);
        if series.iter().any(|moment| moment.stored(measure).is_some()) {
            placed.extend(place(series, measure));
        } else if series[0].number().is_some() {
            series.iter_mut().for_each(|moment| moment.step = moment.number().unwrap_or(0));
            runs.push(series);
        }
    }
    // Of two copies, the numbered one stays as it is while the run goes on.
    placed.sort_by_key(|(position, moment)| (*position, moment.number()));
    let mut placed: Vec<_> = placed.into_iter().map(|(_, moment)| moment).collect();
    if !is_step && placed.iter().all(|it| it.number().is_some()) && placed.is_sorted_by_key(Moment::number) {
        placed.iter_mut().for_each(|moment| moment.step = moment.number().unwrap_or(0));
    }
    runs.extend(Some(placed).filter(|run| run.len() > 1 || run.first().is_some_and(|only| only.number().is_some())));
    runs
}

/// Whether saves have this measure, and it is no constant such as the number of steps that were planned.
fn tells(measure: Measure, moments: &[Moment]) -> bool {
    let mut numbers = HashMap::new();
    let stored = || moments.iter().filter_map(|moment| Some((moment, moment.stored(measure)?)));
    let is_distinct = |(moment, stored): (&Moment, _)| {
        *numbers.entry((moment.series.clone(), stored)).or_insert(moment.number()) == moment.number()
    };
    let has_numbered = moments.iter().any(|moment| moment.number().is_some());
    stored().any(|(moment, _)| moment.number().is_some() == has_numbered) && stored().all(is_distinct)
}

/// Gives each save of a series its position. One that is too damaged to say follows the one numbered before it.
fn place(series: Vec<Moment>, measure: Measure) -> Vec<((u64, u64), Moment)> {
    let is_numbered_by_it =
        series.iter().all(|it| it.stored(measure).is_none_or(|(_, step)| Some(step) == it.number()));
    let mut last = (0, 0);
    let mut placed = Vec::new();
    for mut moment in series {
        (last, moment.step) = match (moment.stored(measure), moment.number()) {
            (Some(stored), _) => (stored, stored.1),
            (None, Some(number)) if is_numbered_by_it => ((last.0, number), number),
            (None, Some(number)) => (last, number),
            (None, None) => continue,
        };
        placed.push((last, moment));
    }
    placed
}
