//! Fits parameter groups onto a list of parameters by shape. Results have one entry for each slot of each group:
//! its place in the list, where that is certain. `None` means that the groups do not fit at all.

use std::collections::HashMap;

/// The shape of one parameter of a group, if its state shows it.
pub(crate) type Slot = Option<Vec<u64>>;

/// Settling one group can settle another. Real optimizers need two or three rounds.
const ROUNDS: usize = 8;

/// A slot is certain when the earliest and the latest way to lay its group along the list agree on it.
pub(crate) fn in_order(groups: &[Vec<Slot>], shapes: &[&[u64]]) -> Option<Vec<Option<usize>>> {
    let mut places: Vec<Vec<Option<usize>>> = groups.iter().map(|group| vec![None; group.len()]).collect();
    let mut owners: Vec<Option<usize>> = vec![None; shapes.len()];
    for _ in 0..ROUNDS {
        let before = owners.clone();
        for (group, slots) in groups.iter().enumerate() {
            let fits = |slot: &Slot, place: usize| {
                owners[place].is_none_or(|owner| owner == group)
                    && slot.as_ref().is_none_or(|shape| shape == shapes[place])
            };
            let earliest = lay(slots.iter(), 0..shapes.len(), fits)?;
            let latest = lay(slots.iter().rev(), (0..shapes.len()).rev(), fits)?;
            for (slot, (first, last)) in earliest.into_iter().zip(latest.into_iter().rev()).enumerate() {
                if first == last {
                    (places[group][slot], owners[first]) = (Some(first), Some(group));
                }
            }
        }
        if owners == before {
            break;
        }
    }
    Some(places.concat())
}

fn lay<'a>(
    slots: impl Iterator<Item = &'a Slot>,
    mut places: impl Iterator<Item = usize>,
    fits: impl Fn(&Slot, usize) -> bool,
) -> Option<Vec<usize>> {
    slots.map(|slot| places.find(|&place| fits(slot, place))).collect()
}

/// With no order to go by, only a shape that one parameter has is certain.
pub(crate) fn by_unique_shape(groups: &[Vec<Slot>], shapes: &[&[u64]]) -> Option<Vec<Option<usize>>> {
    let mut having: HashMap<&[u64], (Vec<usize>, usize)> = HashMap::new();
    shapes.iter().enumerate().for_each(|(place, shape)| having.entry(shape).or_default().0.push(place));
    let mut places = Vec::new();
    for slot in groups.iter().flatten() {
        places.push(match slot {
            None => None,
            Some(shape) => {
                let (candidates, claims) = having.get_mut(&shape[..]).filter(|(all, claims)| *claims < all.len())?;
                *claims += 1;
                (candidates.len() == 1).then(|| candidates[0])
            }
        });
    }
    Some(places)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: [&[u64]; 5] = [&[4, 4], &[4], &[4, 4], &[4], &[2, 4]];

    fn group(places: &[usize]) -> Vec<Slot> {
        places.iter().map(|&place| Some(MODEL[place].to_vec())).collect()
    }

    #[test]
    fn decayed_and_undecayed_groups_are_both_named() {
        let places = in_order(&[group(&[0, 2, 4]), group(&[1, 3])], &MODEL);
        assert_eq!(places, Some([0, 2, 4, 1, 3].map(Some).to_vec()));
    }

    #[test]
    fn a_frozen_twin_leaves_its_shape_unnamed() {
        assert_eq!(in_order(&[group(&[2, 3, 4])], &MODEL), Some(vec![None, None, Some(4)]));
    }

    #[test]
    fn state_of_another_model_does_not_fit() {
        let groups = [vec![Some(vec![8, 4]), Some(vec![2, 4])]];
        assert_eq!((in_order(&groups, &MODEL), by_unique_shape(&groups, &MODEL)), (None, None));
    }

    #[test]
    fn without_order_only_unique_shapes_are_named() {
        assert_eq!(by_unique_shape(&[group(&[4, 0, 2])], &MODEL), Some(vec![Some(4), None, None]));
    }
}
