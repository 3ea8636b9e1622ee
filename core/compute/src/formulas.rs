//! Formulas of general use.

use crate::{Formula, Library, formula};

formula! { pub Same {} (x) -> [Each] { [x] } }
formula! { pub Constant { value: f32 } (x) -> [Each] { [x.constant(value)] } }
formula! { pub Sum {} (a, b) -> [Each] { [a + b] } }
formula! { pub Difference {} (a, b) -> [Each] { [a - b] } }
formula! { pub Product {} (a, b) -> [Each] { [a * b] } }
formula! { pub Scale { by: f32 } (x) -> [Each] { [x * by] } }
formula! { pub RowSums {} (x) -> [RowSum] { [x] } }
formula! { pub RowMaxima {} (x) -> [RowMax] { [x] } }
formula! { pub RowDots {} (a, b) -> [RowSum] { [a * b] } }
formula! {
    /// A softmax's numerators and denominator, given each row's maximum. The subtraction brings back a NaN that the
    /// maximum dropped.
    pub Exponentials {} (x, largest) -> [Each, RowSum] { [(x - largest).exp(); 2] }
}
formula! {
    /// The sums that two vectors' norms and cosine are made of, after both are multiplied by `by`.
    pub Dots { by: f32 } (a, b) -> [Total, Total, Total] {
        let (a, b) = (a * by, b * by);
        [a * a, b * b, a * b]
    }
}

pub(crate) fn library() -> Library {
    let programs = vec![
        Same {}.program(),
        Constant { value: 0.3 }.program(),
        Sum {}.program(),
        Difference {}.program(),
        Product {}.program(),
        Scale { by: 0.3 }.program(),
        RowSums {}.program(),
        RowMaxima {}.program(),
        RowDots {}.program(),
        Exponentials {}.program(),
        Dots { by: 0.3 }.program(),
    ];
    Library { programs, ptx: include_str!("cuda/kernels/formulas.ptx") }
}
