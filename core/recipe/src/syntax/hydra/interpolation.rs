//! OmegaConf's `${a.b}`. What cannot be resolved keeps its `$`.

use ckpt_audit_sdk::Value;

use super::child;
use crate::syntax::{COMPUTED, MAX_COPIED, Mistake, Node, too_large};

/// How many references one value may go through. A cycle ends here, unresolved.
const MAX_STEPS: usize = 16;

struct Resolver<'a> {
    whole: &'a Node,
    copied: usize,
}

pub(super) fn resolve(part: &mut Node, whole: &Node) -> Result<(), Mistake> {
    Resolver { whole, copied: 0 }.node(part, &mut Vec::new(), MAX_STEPS)
}

impl Resolver<'_> {
    fn node(&mut self, node: &mut Node, path: &mut Vec<String>, steps: usize) -> Result<(), Mistake> {
        for (key, child) in &mut node.children {
            path.push(key.clone());
            self.node(child, path, steps)?;
            path.pop();
        }
        match &mut node.value {
            Value::Text(text) if text == "???" => node.value = COMPUTED.into(),
            Value::Text(text) if text.contains("${") && steps > 0 => {
                *node = Node { line: node.line, ..self.text(text, node.line, path, steps - 1)? };
            }
            Value::List(items) => {
                for item in items.iter_mut().filter(|item| item.as_str().is_some_and(|text| text.contains("${"))) {
                    let mut leaf = Node::leaf(node.line, item.clone());
                    self.node(&mut leaf, path, steps)?;
                    *item = leaf.into_value();
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn text(&mut self, text: &str, line: usize, path: &[String], steps: usize) -> Result<Node, Mistake> {
        let (mut resolved, mut rest) = (String::new(), text);
        // The innermost first, as in `${rates.${size}}`.
        while let Some((before, after)) = rest.split_once('}') {
            resolved += before;
            rest = after;
            self.copied += resolved.len();
            if self.copied > MAX_COPIED {
                return Err(too_large(line));
            }
            let Some(start) = resolved.rfind("${") else {
                resolved.push('}');
                continue;
            };
            match self.reference(resolved[start + 2..].trim(), line, path, steps)? {
                Some(whole) if start == 0 && rest.is_empty() => return Ok(whole),
                Some(part) if !part.value.to_string().contains('$') => {
                    resolved.replace_range(start.., &part.value.to_string())
                }
                _ => return Ok(Node::leaf(line, text)),
            }
        }
        Ok(Node::leaf(line, resolved + rest))
    }

    fn reference(&mut self, name: &str, line: usize, from: &[String], steps: usize) -> Result<Option<Node>, Mistake> {
        let (name, default) = name.split_once(',').map_or((name, None), |(name, default)| (name, Some(default)));
        let default = default.map(|default| Node::leaf(line, default.trim().trim_matches(['"', '\''])));
        let name = match name.split_once(':') {
            None => name,
            Some(("oc.select", name)) => name.trim(),
            Some(("oc.env" | "env", _)) => return Ok(default),
            Some(_) => return Ok(None),
        };
        let keys = name.trim_start_matches('.');
        let ups = name.len() - keys.len();
        let mut path = from[..if ups == 0 { 0 } else { from.len().saturating_sub(ups) }].to_vec();
        path.extend(keys.split(['.', '[', ']']).filter(|key| !key.is_empty()).map(str::to_owned));
        let mut found = self.whole;
        for (depth, key) in path.iter().enumerate() {
            let item = key.parse().ok().and_then(|index: usize| found.value.items().get(index));
            found = match (child(found, key), item) {
                (Some(child), _) => child,
                (None, Some(item)) if depth + 1 == path.len() => return Ok(Some(Node::leaf(line, item.clone()))),
                _ => return Ok(default),
            };
        }
        let mut copy = found.copy(line, &mut self.copied)?;
        self.node(&mut copy, &mut path, steps)?;
        move_to(&mut copy, line);
        Ok(Some(copy))
    }
}

/// A copy may come from another file, whose lines would be wrong here.
fn move_to(node: &mut Node, line: usize) {
    node.line = line;
    node.children.iter_mut().for_each(|(_, child)| move_to(child, line));
}
