//! What `torch.save` and `pickle.dump` write.

mod archive;
mod legacy;
mod numpy;
mod storage;
mod tensors;
mod tree;

pub(crate) use archive::read_archive;
pub(crate) use legacy::read_pickles;

use std::io::BufRead;

use crate::pickle::{self, Budget, Pickle};
use crate::{Checkpoint, Fault};

/// Parses one pickle and gives its length. Its globals are observed even when it is broken.
fn unpickle(
    input: &mut dyn BufRead,
    available: u64,
    budget: &mut Budget,
    checkpoint: &mut Checkpoint,
) -> Result<(Pickle, u64), Fault> {
    let (pickle, length) = pickle::parse(input, available, budget);
    pickle::observe_globals(&pickle, &mut checkpoint.observations);
    Ok((pickle, length?))
}
