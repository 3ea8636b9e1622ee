//! Whole steps, against what PyTorch did (`fixtures/record.py`) and on faults planted in the same tiny models.

mod course;
mod devices;
mod diagnosis;
mod families;
mod fixture;
mod pytorch;
mod refusals;
#[path = "../../../../tests/gpu/stand-in/mod.rs"]
mod stand_in;
mod verdicts;
