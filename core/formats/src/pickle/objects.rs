//! The objects of a pickle, of which an optimizer's state can have ten million.

use std::ops::{Index, IndexMut};

use super::{Id, Object};

const BLOCK: usize = 1 << 14;

/// In blocks, since one growing vector would need three times their memory each time it moved.
#[derive(Debug, Default)]
pub(crate) struct Objects(Vec<Vec<Object>>);

impl Objects {
    pub fn add(&mut self, object: Object) -> Id {
        match self.0.last_mut().filter(|block| block.len() < BLOCK) {
            Some(block) => block.push(object),
            None => self.0.push(vec![object]),
        }
        (self.len() - 1) as Id
    }

    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * BLOCK + last.len())
    }

    pub fn iter(&self) -> impl Iterator<Item = &Object> {
        self.0.iter().flatten()
    }
}

impl Index<Id> for Objects {
    type Output = Object;

    fn index(&self, id: Id) -> &Object {
        &self.0[id as usize / BLOCK][id as usize % BLOCK]
    }
}

impl IndexMut<Id> for Objects {
    fn index_mut(&mut self, id: Id) -> &mut Object {
        &mut self.0[id as usize / BLOCK][id as usize % BLOCK]
    }
}
