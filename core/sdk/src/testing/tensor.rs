use crate::{Dtype, Origin, Role, Stats, Tensor};

/// A tensor that is made of values. It starts as a float32 weight of the subject, in `model.safetensors`.
#[derive(Clone, Debug)]
#[must_use]
pub struct TestTensor {
    pub(super) described: Tensor,
    pub(super) file: String,
    pub(super) parameter: Option<String>,
    values: Vec<f64>,
}

impl TestTensor {
    /// `values` are in row-major order, and repeat to fill the shape. With none, the tensor has no statistics, like
    /// one that could not be read.
    #[track_caller]
    pub fn new(name: &str, shape: impl Into<Vec<u64>>, values: impl IntoIterator<Item = impl Into<f64>>) -> Self {
        let (name, shape) = (name.to_owned(), shape.into());
        let described = Tensor { name, shape, dtype: Dtype::F32, role: Role::Weight, ..Tensor::default() };
        let values: Vec<_> = values.into_iter().map(Into::into).collect();
        assert!(values.len() as u64 <= described.numel(), "{} has more values than its shape holds", described.name);
        Self { described, file: "model.safetensors".to_owned(), parameter: None, values }
    }

    /// Casts it as PyTorch would. Under a float8, complex or quantized dtype the values stay as they are, and cannot be
    /// read as stored.
    pub fn dtype(mut self, dtype: Dtype) -> Self {
        self.described.dtype = dtype;
        self
    }

    /// Says what it is for.
    pub fn role(mut self, role: Role) -> Self {
        self.described.role = role;
        self
    }

    /// Says which model it belongs to.
    pub fn origin(mut self, origin: Origin) -> Self {
        self.described.origin = origin;
        self
    }

    /// Puts it in another file.
    pub fn file(mut self, path: &str) -> Self {
        self.file = path.to_owned();
        self
    }

    /// Makes it optimizer state of the parameter at this position.
    pub fn position(mut self, position: u64) -> Self {
        self.described.position = Some(position);
        self
    }

    /// Links optimizer state or a gradient to the tensor of this name.
    pub fn parameter(mut self, name: &str) -> Self {
        self.parameter = Some(name.to_owned());
        self
    }

    pub(super) fn stats(&self) -> Option<Stats> {
        let mut stats = Stats { min: f64::NAN, max: f64::NAN, ..Stats::default() };
        let (mut sum, mut squares) = (0.0, 0.0);
        for (value, _) in self.elements(0).ok()? {
            match value {
                f64::INFINITY => stats.pos_inf += 1,
                f64::NEG_INFINITY => stats.neg_inf += 1,
                _ if value.is_nan() => stats.nan += 1,
                _ => {
                    stats.finite += 1;
                    stats.zeros += u64::from(value == 0.0);
                    (stats.min, stats.max) = (stats.min.min(value), stats.max.max(value));
                    (sum, squares) = (sum + value, squares + value * value);
                }
            }
        }
        Some(Stats { mean: sum / stats.finite as f64, rms: (squares / stats.finite as f64).sqrt(), ..stats })
    }

    pub(super) fn read_floats(&self, first: u64, out: &mut [f32]) -> Result<(), String> {
        out.iter_mut().zip(self.elements(first)?).for_each(|(out, (value, _))| *out = value as f32);
        Ok(())
    }

    pub(super) fn read_stored(&self, first: u64, out: &mut [u8]) -> Result<(), String> {
        let dtype = self.described.dtype;
        for (out, (_, bits)) in out.chunks_mut(dtype.size()).zip(self.elements(first)?) {
            let bits = bits.ok_or_else(|| format!("a test tensor cannot be stored as {dtype}"))?;
            out.copy_from_slice(&bits.to_le_bytes()[..out.len()]);
        }
        Ok(())
    }

    fn elements(&self, first: u64) -> Result<impl Iterator<Item = (f64, Option<u64>)>, String> {
        let Tensor { name, dtype, .. } = &self.described;
        if self.values.is_empty() && self.described.numel() > 0 {
            return Err(format!("{name} has no values"));
        }
        let value = |at: u64| self.values[(at % self.values.len() as u64) as usize];
        Ok((first..self.described.numel()).map(move |at| cast(value(at), *dtype)))
    }
}

/// The value that `dtype` holds, and its bits.
fn cast(value: f64, dtype: Dtype) -> (f64, Option<u64>) {
    macro_rules! integer {
        ($type:ty) => {
            (value as $type as f64, value as $type as u64)
        };
    }
    let (held, bits) = match dtype {
        Dtype::F64 => (value, value.to_bits()),
        Dtype::F32 => (f64::from(value as f32), u64::from((value as f32).to_bits())),
        Dtype::F16 => narrow(value as f32, 5, 10),
        Dtype::BF16 => narrow(value as f32, 8, 7),
        Dtype::Bool => (f64::from(value != 0.0), u64::from(value != 0.0)),
        Dtype::U8 => integer!(u8),
        Dtype::I8 => integer!(i8),
        Dtype::U16 => integer!(u16),
        Dtype::I16 => integer!(i16),
        Dtype::U32 => integer!(u32),
        Dtype::I32 => integer!(i32),
        Dtype::U64 => integer!(u64),
        Dtype::I64 => integer!(i64),
        _ => return (value, None),
    };
    (held, Some(bits))
}

/// Rounds to the nearest even 16-bit float. The `half` crate would cost every plugin its build with no network.
fn narrow(value: f32, exponent_bits: u32, fraction_bits: u32) -> (f64, u64) {
    let (bias, infinity) = ((1 << (exponent_bits - 1)) - 1, ((1 << exponent_bits) - 1) << fraction_bits);
    if value.is_nan() {
        return (f64::NAN, infinity | 1 << (fraction_bits - 1));
    }
    let exponent = ((value.abs().to_bits() >> 23) as i32 - 127).max(1 - bias);
    let step = 2f64.powi(exponent - fraction_bits as i32);
    let steps = (f64::from(value.abs()) / step).round_ties_even();
    // The leading bit of `steps` carries into the exponent's field.
    let bits = (((exponent + bias - 1) as u64) << fraction_bits).saturating_add(steps as u64).min(infinity);
    let held = if bits == infinity { f64::INFINITY } else { steps * step };
    (held.copysign(value.into()), bits | u64::from(value.is_sign_negative()) << 15)
}
