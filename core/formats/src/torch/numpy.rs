//! NumPy arrays and scalars inside a pickle.

use std::sync::Arc;

use ckpt_audit_sdk::{Dtype, Value};

use crate::pickle::{Id, Object, Pickle};

pub(super) struct Array {
    pub dtype: Dtype,
    pub big_endian: bool,
    pub shape: Vec<u64>,
    pub fortran_order: bool,
    /// The object that holds its bytes.
    pub data: Id,
}

/// The last part of a function's name, if it is NumPy's: version 2 renamed `numpy.core` to `numpy._core`.
fn function(pickle: &Pickle, id: Id) -> Option<(&str, &[Id])> {
    let (name, args) = pickle.call(id)?;
    Some((name.strip_prefix("numpy.")?.rsplit('.').next()?, args))
}

/// An array of numbers. Arrays of strings and records are left to be read as any other instance.
pub(super) fn array(pickle: &Pickle, id: Id) -> Option<Array> {
    let (shape, dtype, fortran_order, data) = match function(pickle, id)? {
        ("_reconstruct", _) => {
            let [.., shape, dtype, fortran, data] = pickle.list(pickle.instance(id)?.state?) else { return None };
            (shape, dtype, matches!(pickle.get(*fortran), Object::Bool(true) | Object::Int(1)), data)
        }
        ("_frombuffer", [data, dtype, shape, order, ..]) => (shape, dtype, pickle.text(*order)? == "F", data),
        _ => return None,
    };
    let (dtype, big_endian) = element_type(pickle, *dtype)?;
    Some(Array { dtype, big_endian, shape: pickle.sizes(*shape)?, fortran_order, data: *data })
}

/// The items of an array of Python objects, and whether it is one item with no dimension.
pub(super) fn objects(pickle: &Pickle, id: Id) -> Option<(&[Id], bool)> {
    let ("_reconstruct", _) = function(pickle, id)? else { return None };
    let [.., shape, _dtype, _fortran, items] = pickle.list(pickle.instance(id)?.state?) else { return None };
    let Object::List(items) = pickle.get(*items) else { return None };
    Some((items, items.len() == 1 && pickle.list(*shape).is_empty()))
}

pub(super) fn scalar(pickle: &Pickle, id: Id) -> Option<Value> {
    let ("scalar", [dtype, data]) = function(pickle, id)? else { return None };
    let (dtype, big_endian) = element_type(pickle, *dtype).filter(|(dtype, _)| !dtype.is_complex())?;
    let stored: Arc<[u8]> = pickle.few_bytes(*data).filter(|bytes| bytes.len() == dtype.size())?;
    let push = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
    let bits = if big_endian { stored.iter().fold(0, push) } else { stored.iter().rfold(0, push) };
    let unused = 64 - 8 * dtype.size();
    Some(match dtype {
        Dtype::Bool => Value::Bool(bits != 0),
        Dtype::F16 => Value::Float(half::f16::from_bits(bits as u16).into()),
        Dtype::F32 => Value::Float(f32::from_bits(bits as u32).into()),
        Dtype::F64 => Value::Float(f64::from_bits(bits)),
        Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64 => Value::Int((bits << unused) as i64 >> unused),
        _ => bits.into(),
    })
}

fn element_type(pickle: &Pickle, id: Id) -> Option<(Dtype, bool)> {
    let ("dtype", [code, ..]) = function(pickle, id)? else { return None };
    let dtype = crate::npy::dtype_of(pickle.text(*code)?)?;
    let order = pickle.instance(id)?.state.and_then(|state| pickle.text(*pickle.list(state).get(1)?));
    Some((dtype, order == Some(">")))
}
