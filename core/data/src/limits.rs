//! What keeps memory and time bounded, whatever the file holds.

/// How much of a file is parsed at once.
pub const CHUNK_BYTES: usize = 2 << 20;
/// How many parsed chunks may wait for the visitor.
pub const CHUNKS_AHEAD: usize = 2;
/// How many rows are parsed at once. A tiny row takes far more memory than its text.
pub const CHUNK_ROWS: usize = 16_384;
/// The size of one row.
pub const ROW_BYTES: usize = 64 << 20;
/// The values in one row of JSON, outside its token columns.
pub const ROW_VALUES: usize = 4 << 20;
/// The text that is tokenized as one sequence.
pub const TEXT_BYTES: usize = 32 << 20;
/// The tokens of a row that is shown one by one.
pub const SHOWN_TOKENS: usize = 1 << 18;
/// Instructions for one rendering of a chat template. Real ones take a few hundred a message.
pub const TEMPLATE_FUEL: u64 = 5_000_000;
/// The tokens of one UIE row, once its windows are padded.
pub const SPAN_TOKENS: usize = 1 << 20;
