"""Writes table.jsonl from the installed transformers and PEFT: one line a family, sorted by `model_type`.

    python generate.py [--check] [MODEL_TYPE ...]

With model types, only their lines are written again. `--check` writes nothing, and fails if a line would change.
"""

import argparse
import gc
import importlib
import json
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import builds
import transformers
from configs import config_of
from learn import ALWAYS, Condition, Entry, Learner, conjunction
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as LORA_TARGETS
from terms import Term, joined, keys, leaves
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, model_type_to_module_name

TABLE = Path(__file__).with_name("table.jsonl")
# The auto classes that a nested model or an adapter's `task_type` may name.
AUTO_CLASSES = {
    "AutoModel": "MODEL",
    "AutoBackbone": "MODEL_FOR_BACKBONE",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING",
}
NO_MODEL = "Config|Tokenizer|Process|Extractor|PreTrainedModel"
KINDS = {
    loading.WeightRenaming: "rename",
    loading.PrefixChange: "rename",
    loading.GroupWeightRename: "group",
    loading.WeightConverter: "convert",
}


class Pool(list[Any]):
    """Holds once what a family's classes repeat."""

    def place(self, item: Any) -> int:
        if item not in self:
            self.append(item)
        return self.index(item)


class Family:
    def __init__(self, model_type: str) -> None:
        self.model_type = model_type
        self.config = config_of(model_type)
        self.keys = builds.mark_keys(self.config)
        self.terms, self.blocks, self.rules = Pool(), Pool(), Pool()

    def classes(self) -> list[type[PreTrainedModel]]:
        package = importlib.import_module(type(self.config).__module__.rpartition(".")[0])
        named = set(self.auto().values())
        own = [name for name in package.__all__ if name in named or not re.search(NO_MODEL, name)]
        found = [getattr(package, name) for name in sorted(own)]
        found = [it for it in found if isinstance(it, type) and issubclass(it, PreTrainedModel)]
        bare = self.auto().get("AutoModel")
        # A family with no code of its own runs on another's classes.
        tables = [table for name, table in vars(modeling_auto).items() if re.fullmatch("MODEL.*_NAMES", name)]
        mapped = {table[self.model_type] for table in tables if isinstance(table.get(self.model_type), str)}
        borrowed = [] if found else [getattr(transformers, name) for name in sorted(mapped)]
        return borrowed + [it for it in found if it.config_class is type(self.config) or it.__name__ == bare]

    def auto(self) -> dict[str, str]:
        mappings = {auto: getattr(modeling_auto, f"{table}_MAPPING_NAMES") for auto, table in AUTO_CLASSES.items()}
        found = {auto: names[self.model_type] for auto, names in mappings.items() if self.model_type in names}
        return {auto: name if isinstance(name, str) else name[0] for auto, name in found.items()}

    def describe(self) -> dict[str, Any] | None:
        values = {name: value for name, (_, value) in self.keys.items()}
        learner = Learner(self.config, values, {name for name, (key, _) in self.keys.items() if not key.is_obeyed})
        classes = {}
        for model_class in self.classes():
            try:
                classes[model_class.__name__] = self.describe_class(*learner.learn(model_class))
            except Exception as error:
                print(f"{model_class.__name__}: left out: {error!r:.150}", file=sys.stderr)
        used = {key for term in self.terms for key in keys(term)}
        texts = [leaf[1] for term in self.terms for leaf in leaves(term) if isinstance(leaf, tuple)]
        for value in map(values.get, used):
            texts += value if isinstance(value, list | tuple) else [value]
        aliases: dict[str, list[str]] = {}
        for section in builds.sections(self.config):
            prefix = vars(section)["_section"] + "." if section is not self.config else ""
            for alias, name in section.attribute_map.items():
                if prefix + name in used:
                    aliases.setdefault(prefix + name, []).append(alias)
        targets = LORA_TARGETS.get(self.model_type)
        family = {
            "type": self.model_type,
            "auto": {auto: name for auto, name in self.auto().items() if name in classes},
            "lora_targets": [targets] if isinstance(targets, str) else targets,
            "defaults": {
                key: values.get(key) for key in sorted(used) if key not in values or self.keys[key][0].has_default
            },
            "aliases": aliases,
            "words": sorted({text for text in texts if isinstance(text, str)}),
            "terms": self.terms,
            "rules": self.rules,
            "blocks": self.blocks,
            "classes": classes,
        }
        return present(family) if classes else None

    def describe_class(self, model: PreTrainedModel, entries: list[Entry]) -> dict[str, Any]:
        base = model.base_model_prefix
        nested = [entry.name for entry in entries if entry.part.section]
        renames = list(self.renames(model, nested))
        blocks: list[tuple[bool, str, list[Any]]] = []
        for entry in entries:
            is_in_base = bool(base) and entry.name.startswith(f"{base}.")
            name = entry.name.removeprefix(f"{base}.") if is_in_base else entry.name
            if not blocks or blocks[-1][:2] != (is_in_base, name.split(".")[0]):
                blocks.append((is_in_base, name.split(".")[0], []))
            blocks[-1][2].append(self.describe_entry(name, entry))
        return present(
            {
                "base": base,
                # A negative number is a block under the base model's prefix.
                "blocks": [(-1 if inside else 1) * (self.blocks.place(tree(block)) + 1) for inside, _, block in blocks],
                "renames": renames,
                "may_lack": sorted(
                    {*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ())}
                ),
            }
        )

    def describe_entry(self, name: str, entry: Entry) -> tuple[list[str], list[int], dict[str, Any]]:
        def term(term: Term) -> int:
            return self.terms.place(term)

        def condition(condition: Condition) -> int | None:
            if condition == ALWAYS:
                return None
            return term(joined("or", list(map(conjunction, condition))))

        part = entry.part
        shapes = [[condition(when), *map(term, shape)] for when, shape in entry.shapes if not part.section]
        described = {
            "if": condition(entry.when),
            "shapes": shapes,
            "ties": [[condition(when), source] for when, source in entry.ties],
            "buffer": part.is_buffer,
            "model": part.section and [part.section, part.auto_class, self.section_type(part), not part.is_optional],
        }
        return name.split("."), list(map(term, part.counts)), present(described)

    def section_type(self, part: builds.Part) -> str:
        return next(str(it.model_type) for it in builds.sections(self.config) if vars(it)["_section"] == part.section)

    def renames(self, model: PreTrainedModel, nested: list[str]) -> Iterator[list[Any]]:
        """Each list of rules, after the module that it is confined to. A nested model brings its own."""
        by_scope: dict[str, list[Any]] = {}
        modules = dict(model.named_modules())
        for rule in get_model_conversion_mapping(model, add_legacy=False):
            scope = ""
            if rule.scope_prefix is not None:
                in_base = f"{model.base_model_prefix}.{rule.scope_prefix}".rstrip(".")
                scope = in_base if in_base in modules else rule.scope_prefix
            if not any(f"{scope}.".startswith(f"{name}.") for name in nested):
                by_scope.setdefault(scope, []).append(describe_rule(rule))
        return ([scope, self.rules.place(rules)] for scope, rules in by_scope.items())


def describe_rule(rule: loading.WeightTransform) -> list[Any]:
    operations = {type(operation).__name__ for operation in getattr(rule, "operations", ())}
    kind = "stack" if "MergeModulelist" in operations else KINDS[type(rule)]
    return [kind, rule.source_patterns, rule.target_patterns]


def tree(entries: list[tuple[list[str], list[int], dict[str, Any]]]) -> list[Any]:
    """`[name, facts]` for a part, `[name, [children]]` for a module and `[count, [children]]` for a list."""
    groups: list[list[tuple[list[str], list[int], dict[str, Any]]]] = []
    for entry in entries:
        if not groups or groups[-1][0][0][0] != entry[0][0] or len(entry[0]) == 1 or len(groups[-1][0][0]) == 1:
            groups.append([])
        groups[-1].append(entry)
    nodes: list[Any] = []
    for group in groups:
        (head, *rest), counts, facts = group[0]
        if not rest:
            nodes.append([head, facts])
        elif head == "*":
            nodes.append([counts[0], tree([(path[1:], counts[1:], facts) for path, counts, facts in group])])
        else:
            nodes.append([head, tree([(path[1:], counts, facts) for path, counts, facts in group])])
    return nodes


def present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value or type(value) is int}


def line_of(model_type: str) -> str | None:
    # Otherwise every collection walks all that has been imported.
    gc.collect()
    gc.freeze()
    try:
        if model_type == "legacy":
            family = {
                "type": model_type,
                "rules": [list(map(describe_rule, get_checkpoint_conversion_mapping("legacy")))],
            }
        else:
            importlib.import_module(f"transformers.models.{model_type_to_module_name(model_type)}")
            family = Family(model_type).describe() or {}
    except Exception as error:
        print(f"{model_type}: left out: {error!r:.150}", file=sys.stderr)
        return None
    return json.dumps(family, separators=(",", ":"), allow_nan=False) if family else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("model_types", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    builds.instrument()
    old = {json.loads(line)["type"]: line for line in TABLE.read_text().splitlines()}
    new = {name: line_of(name) for name in arguments.model_types or ["legacy", *CONFIG_MAPPING.keys()]}
    if not arguments.check:
        lines = (old if arguments.model_types else {}) | new
        TABLE.write_text("".join(f"{line}\n" for _, line in sorted(lines.items()) if line))
    elif stale := [name for name, line in new.items() if old.get(name) != line]:
        sys.exit(f"{TABLE} is out of date for {', '.join(stale)}; run {__file__}")


if __name__ == "__main__":
    main()
