//! YAML, with anchors and merge keys. Scalars stay text: a setting's key says what type it has.

use std::collections::{HashMap, HashSet};

use granit_parser::{Event, Parser};

use super::{MAX_DEPTH, Mistake, Node};

/// A sequence or mapping that has not ended. A mapping's items are keys and values in turn.
struct Open {
    line: usize,
    anchor: usize,
    items: Vec<Node>,
}

pub(super) fn parse(text: &str) -> Result<Node, Mistake> {
    let mut root = Node::default();
    let mut open: Vec<Open> = Vec::new();
    let mut anchors: HashMap<usize, Node> = HashMap::new();
    let mut copied = 0;
    for event in Parser::new_from_str(text) {
        let (event, span) =
            event.map_err(|error| (error.marker().line(), format!("this is not valid YAML: {}", error.info())))?;
        let line = span.start.line();
        let (node, anchor) = match event {
            Event::Scalar { value: text, anchor_id: anchor, .. } => (Node::leaf(line, text.as_ref()), anchor),
            Event::Alias { anchor_id: anchor, .. } => {
                (anchors.get(&anchor).map_or(Ok(Node::default()), |node| node.copy(line, &mut copied))?, 0)
            }
            Event::SequenceStart { .. } | Event::MappingStart { .. } if open.len() >= MAX_DEPTH => {
                return Err((line, format!("it nests past the limit of {MAX_DEPTH} levels")));
            }
            Event::SequenceStart { anchor_id: anchor, .. } | Event::MappingStart { anchor_id: anchor, .. } => {
                open.push(Open { line, anchor, items: Vec::new() });
                continue;
            }
            Event::SequenceEnd { .. } if let Some(Open { line, anchor, items }) = open.pop() => {
                let is_merged =
                    open.last().is_some_and(|parent| parent.items.len() % 2 == 1 && is_merge(parent.items.last()));
                // Of the mappings in `<<: [*a, *b]`, the first wins.
                match is_merged {
                    true => {
                        (Node::section(line, items.into_iter().rev().flat_map(|item| item.children).collect()), anchor)
                    }
                    false => (Node::list(line, items), anchor),
                }
            }
            Event::MappingEnd { .. } if let Some(Open { line, anchor, items }) = open.pop() => {
                (mapping(line, items), anchor)
            }
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, node.copy(line, &mut copied)?);
        }
        match open.last_mut() {
            Some(parent) => parent.items.push(node),
            None => root.children.extend(node.children),
        }
    }
    Ok(root)
}

fn is_merge(key: Option<&Node>) -> bool {
    key.is_some_and(|key| key.value.as_str() == Some("<<"))
}

fn mapping(line: usize, items: Vec<Node>) -> Node {
    let (mut merged, mut own) = (Vec::new(), Vec::new());
    let mut items = items.into_iter();
    while let (Some(key), Some(value)) = (items.next(), items.next()) {
        match is_merge(Some(&key)) {
            true => merged.extend(value.children),
            false => own.push((key.value.to_string(), Node { line: key.line, ..value })),
        }
    }
    // A merged key is replaced whole by a later one.
    let mut seen: HashSet<_> = own.iter().map(|(key, _)| key.clone()).collect();
    let mut children: Vec<_> = merged.into_iter().rev().filter(|(key, _)| seen.insert(key.clone())).collect();
    children.reverse();
    children.extend(own);
    Node::section(line, children)
}
