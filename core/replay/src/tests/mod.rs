//! Whole steps, against what PyTorch did (`fixtures/record.py`) and on faults planted in the same tiny models.

mod devices;
mod diagnosis;
mod fixture;
mod pytorch;
mod refusals;
#[path = "../../../../tests/gpu/stand-in/mod.rs"]
mod stand_in;
mod verdicts;
