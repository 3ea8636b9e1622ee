"""Terms over a model's config, in the form in which the table holds them.

A term is a number, a dotted key of the config, a loop's index (`#0` is the outermost), `None` for what is not known,
or a tuple of an operator and its operands. `("?", n)` is not known either, and is the same wherever it stands.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Term = Any

OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "<": operator.lt,
    "<=": operator.le,
    "in": lambda item, items: item in items,
    "at": operator.getitem,
    "len": len,
    "int": int,
    "not": operator.not_,
    "and": lambda *terms: all(terms),
}


def evaluate(term: Term, config: Mapping[str, Any], indices: Sequence[int]) -> Any:
    """The term's value, or `None`. `config` is flat, with dotted keys."""
    try:
        if isinstance(term, str):
            return indices[int(term[1:])] if term.startswith("#") else config.get(term)
        if not isinstance(term, tuple):
            return term
        if term[0] == "text":
            return term[1]
        if term[0] == "null":
            return config.get(term[1]) is None
        operands = [evaluate(operand, config, indices) for operand in term[1:]]
        return None if any(operand is None for operand in operands) else OPERATORS[term[0]](*operands)
    except (LookupError, TypeError, ZeroDivisionError):
        return None


def joined(operator: str, terms: list[Term]) -> Term:
    terms = list(dict.fromkeys(terms))
    return terms[0] if len(terms) == 1 else (operator, *terms) if terms else 1


def leaves(term: Term) -> Iterator[Term]:
    """Its numbers, keys, indices and texts."""
    if isinstance(term, tuple) and term[0] != "text":
        for operand in term[1:]:
            yield from leaves(operand)
    else:
        yield term


def keys(term: Term) -> set[str]:
    return {leaf for leaf in leaves(term) if isinstance(leaf, str) and not leaf.startswith("#")}


def without_numbers(term: Term) -> Term:
    if isinstance(term, tuple):
        return tuple(map(without_numbers, term))
    return 0 if isinstance(term, int | float) else term
