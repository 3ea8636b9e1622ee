//! Rows as compact bytes, one after another.

use std::ops::ControlFlow;

use ckpt_audit_data::Tokens;
use ckpt_audit_sdk::{Row, Side, Value};

/// The fields of a `Sequence`, in their order.
type Sequence = (Side, Vec<i64>, Vec<i64>, Option<Vec<i64>>, Option<usize>);

pub(crate) fn write(row: &Row, out: &mut Vec<u8>) {
    *out = postcard::to_extend(row, std::mem::take(out)).expect("a vector takes any row");
}

/// Says whether `visit` stopped it, or gives `None` if the bytes are no rows.
pub(crate) fn read(mut bytes: &[u8], visit: &mut dyn FnMut(&Row) -> ControlFlow<()>) -> Option<ControlFlow<()>> {
    while !bytes.is_empty() {
        let ((number, sequences, fields), rest): ((u64, Vec<Sequence>, Value), _) =
            postcard::take_from_bytes(bytes).ok()?;
        let own = |(side, ids, labels, attention, answer)| Tokens { side, ids, labels, attention, marks: None, answer };
        let tokens: Vec<_> = sequences.into_iter().map(own).collect();
        if visit(&Row::new(number, &Vec::from_iter(tokens.iter().map(Tokens::as_sequence)), &fields)).is_break() {
            return Some(ControlFlow::Break(()));
        }
        bytes = rest;
    }
    Some(ControlFlow::Continue(()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_back_as_they_were() {
        let ids = vec![0, 127, 128, -1, i64::MAX, i64::MIN];
        let tokens = [
            Tokens {
                side: Side::Chosen,
                ids,
                labels: vec![0, -100, 5],
                attention: Some(vec![1, 0]),
                marks: None,
                answer: Some(2),
            },
            Tokens::new(Side::Rejected, Vec::new(), vec![7]),
        ];
        let sequences: Vec<_> = tokens.iter().map(Tokens::as_sequence).collect();
        let list = Value::List(vec![Value::Null, true.into(), Value::Int(-3), (-0.5).into(), "é".into()]);
        let fields = Value::map([("a", list), ("", Value::Map(Vec::new()))]);
        let rows = [Row::new(1, &sequences, &fields), Row::new(u64::MAX, &[], &Value::Null)];
        let (mut bytes, mut seen) = (Vec::new(), Vec::new());
        rows.iter().for_each(|row| write(row, &mut bytes));
        let outcome = read(&bytes, &mut |row| {
            seen.push(format!("{row:?}"));
            ControlFlow::Continue(())
        });
        assert_eq!((outcome, seen), (Some(ControlFlow::Continue(())), rows.map(|row| format!("{row:?}")).to_vec()));
    }
}
