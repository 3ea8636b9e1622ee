//! Where a view's values lie in its memory.

/// The most dimensions that an operand of a formula has.
const RANK: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub shape: Vec<usize>,
    /// In values, as is the offset.
    pub strides: Vec<usize>,
    pub offset: usize,
}

impl Layout {
    pub fn contiguous(shape: &[usize], offset: usize) -> Self {
        let strides = (1..=shape.len()).map(|after| shape[after..].iter().product()).collect();
        Self { shape: shape.to_vec(), strides, offset }
    }

    pub fn is_contiguous(&self) -> bool {
        let mut count = 1;
        self.shape.iter().zip(&self.strides).rev().all(|(&size, &stride)| {
            let is_next = size == 1 || stride == count;
            count *= size;
            is_next
        })
    }

    /// Its strides when it is repeated to fill `shape`, as NumPy broadcasts.
    fn strides_within(&self, shape: &[usize]) -> [usize; RANK] {
        assert!(self.shape.len() <= shape.len() && shape.len() <= RANK, "{:?} in {shape:?}", self.shape);
        let mut strides = [0; RANK];
        let own = self.shape.iter().zip(&self.strides).rev();
        for ((stride, &whole), (&size, &own)) in strides.iter_mut().rev().zip(shape.iter().rev()).zip(own) {
            assert!(size == whole || size == 1, "{:?} does not fit {shape:?}", self.shape);
            *stride = if size == 1 { 0 } else { own };
        }
        strides
    }
}

/// A way through several views at once, in rows that are as long as all of them allow.
pub(crate) struct Walk {
    /// The last is the length of a row.
    pub sizes: [usize; RANK],
    pub strides: Vec<[usize; RANK]>,
}

impl Walk {
    /// With `keeps_rows`, a row is the last dimension of `shape`. A view that is `None` gets strides of 0.
    pub fn new<'a>(shape: &[usize], views: impl Iterator<Item = Option<&'a Layout>>, keeps_rows: bool) -> Self {
        let given: Vec<_> = views.map(|view| view.map_or([0; RANK], |view| view.strides_within(shape))).collect();
        let mut walk = Self { sizes: [1; RANK], strides: vec![[0; RANK]; given.len()] };
        let mut at = RANK - 1;
        for (dimension, &size) in (0..RANK).rev().zip(shape.iter().rev()) {
            let both = || given.iter().zip(&walk.strides);
            let continues = both().all(|(given, own)| given[dimension] == own[at] * walk.sizes[at]);
            if size > 1 && walk.sizes[at] > 1 && continues {
                walk.sizes[at] *= size;
            } else if size > 1 {
                at -= usize::from(walk.sizes[at] > 1);
                walk.sizes[at] = size;
                walk.strides.iter_mut().zip(&given).for_each(|(own, given)| own[at] = given[dimension]);
            }
            at -= usize::from(keeps_rows && dimension == RANK - 1);
        }
        walk
    }

    pub fn width(&self) -> usize {
        self.sizes[RANK - 1]
    }

    pub fn rows(&self) -> usize {
        self.sizes[..RANK - 1].iter().product()
    }

    /// How far each view's values lie apart within a row.
    pub fn step(&self, view: usize) -> usize {
        self.strides[view][RANK - 1]
    }

    /// Where a row starts in a view, from the view's own start.
    pub fn start(&self, view: usize, row: usize) -> usize {
        let ([_, middle, inner, _], strides) = (self.sizes, self.strides[view]);
        row / inner / middle * strides[0] + row / inner % middle * strides[1] + row % inner * strides[2]
    }
}
