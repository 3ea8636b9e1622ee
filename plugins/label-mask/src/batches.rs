//! Whether rows of one kind can fill a micro-batch by themselves.

use ckpt_audit_sdk::{RuleOption, Severity, text};

use crate::setup::Setup;

pub const LIKELY: RuleOption<f64> =
    RuleOption::new("share", "The chance of such a batch in a shuffled epoch from which it is an error", 0.5);

/// Follows the rows in file order, each of which is of the kind or not.
#[derive(Default)]
pub struct Batches {
    rows: u64,
    pub of_kind: u64,
    /// How many rows of the kind begin the file, and how many end it so far.
    leading: u64,
    trailing: u64,
    /// The number of the row that begins the current batch.
    batch_start: u64,
    first_filled: Option<u64>,
}

/// How a micro-batch comes to hold only rows of the kind.
#[derive(Clone, Copy)]
pub enum Filled {
    Never,
    /// In file order: the batch that begins at this row.
    At(u64),
    /// The short batch that ends an epoch, which begins at this row. Some loaders drop or fill it.
    LastAt(u64),
    /// When shuffled: the probability in one epoch.
    Chance(f64),
}

impl Batches {
    pub fn add(&mut self, size: u64, number: u64, is_of_kind: bool) {
        if self.rows.is_multiple_of(size) {
            self.batch_start = number;
        }
        self.leading += u64::from(is_of_kind && self.leading == self.rows);
        self.rows += 1;
        self.of_kind += u64::from(is_of_kind);
        self.trailing = if is_of_kind { self.trailing + 1 } else { 0 };
        if self.rows.is_multiple_of(size) && self.trailing >= size {
            self.first_filled.get_or_insert(self.batch_start);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    pub fn is_all(&self) -> bool {
        self.rows > 0 && self.of_kind == self.rows
    }

    pub fn filled(&self, setup: &Setup, size: u64) -> Filled {
        let rest = self.rows % size;
        if setup.recipe.is("order", "shuffled") && size > 1 {
            return match self.chance(size) {
                0.0 => Filled::Never,
                chance => Filled::Chance(chance),
            };
        }
        match self.first_filled {
            Some(row) => Filled::At(row),
            None if rest == 0 || self.trailing < rest => Filled::Never,
            None if rest + self.leading >= size => Filled::At(self.batch_start),
            None => Filled::LastAt(self.batch_start),
        }
    }

    /// Takes an epoch's full batches as independent draws, which is close unless the file is tiny.
    fn chance(&self, size: u64) -> f64 {
        if self.of_kind < size {
            return 0.0;
        }
        let one: f64 = (0..size).map(|drawn| (self.of_kind - drawn) as f64 / (self.rows - drawn) as f64).product();
        -((self.rows / size) as f64 * (-one).ln_1p()).exp_m1()
    }
}

impl Filled {
    pub fn probability(self) -> f64 {
        match self {
            Self::Never => 0.0,
            Self::At(_) => 1.0,
            Self::LastAt(_) => 0.25,
            Self::Chance(chance) => chance,
        }
    }

    pub fn severity(self, likely: f64) -> Severity {
        match self {
            Self::At(_) => Severity::Error,
            Self::Chance(chance) if chance >= likely => Severity::Error,
            _ => Severity::Warning,
        }
    }

    /// The `batch`, a micro-batch or a step, as the subject of a sentence.
    pub fn describe(self, batch: &str) -> String {
        match self {
            Self::Never => format!("no {batch}"),
            Self::At(row) => format!("the {batch} that starts at row {row}"),
            Self::LastAt(row) => format!("the epoch's short last {batch} (from row {row}), unless it is dropped,"),
            Self::Chance(chance) => format!("some shuffled {batch} ({} likely in an epoch)", text::percent(chance)),
        }
    }
}
