"""Builds a model on the meta device from a config of symbols, and says what it is made of."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import symbols
import torch
from symbols import Site, Test, Tracer
from terms import Term
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _BaseAutoModelClass

FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full)
# Buffers that training changes. Any other is made again from the config.
LEARNED_BUFFERS = ("running_", "e_score_correction_bias")
# What a key that is null by default is tried with, by its declared type.
SAMPLES = {"list[int]": [0], "list[str]": ["other"], "bool": True, "int": 8, "float": 0.5, "str": "other"}


@dataclass
class Key:
    """An attribute of a config, under its dotted name."""

    name: str
    # The other side of "is it null?", in a list, if the constructor lets it stand.
    other: list[Any] = field(default_factory=list)
    # Whether it is what config.json says, and this value if that says nothing.
    is_obeyed: bool = True
    has_default: bool = False

    def __deepcopy__(self, _: object) -> "Key":
        return self


@dataclass
class Part:
    """A parameter, or a model that a section of the config chooses. A `*` in its name stands for an index."""

    counts: tuple[Term, ...]
    # The lengths of the loops that were not folded, which its name depends on.
    lengths: frozenset[Term]
    shape: tuple[Term, ...] = ()
    size: tuple[int, ...] = ()
    is_optional: bool = False
    is_buffer: bool = False
    tied_to: str | None = None
    section: str | None = None
    auto_class: str | None = None


@dataclass
class Build:
    tracer: Tracer
    model: PreTrainedModel
    parts: dict[str, Part]


def mark_keys(config: PreTrainedConfig, prefix: str = "") -> dict[str, tuple[Key, Any]]:
    """Makes the config give symbols, and returns each key with its value."""
    fields = {entry.name: entry for entry in dataclasses.fields(config)}
    found: dict[str, tuple[Key, Any]] = {}
    own = {}

    def obeys(name: str, value: Any) -> bool | None:
        try:
            return bool(getattr(type(config)(**{name: value}), name) == value)
        except Exception:
            return None

    for name, value in [*vars(config).items(), ("num_labels", config.num_labels)]:
        if isinstance(value, PreTrainedConfig):
            found |= mark_keys(value, f"{prefix}{name}.")
        elif not name.startswith("_") and name not in ("id2label", "label2id", "dtype", "model_type"):
            key, declared = Key(prefix + name), str(fields[name].type) if name in fields else ""
            key.has_default = name in fields and fields[name].default == value
            if value is None:
                key.other = [sample for kind, sample in SAMPLES.items() if kind in declared][:1]
            elif isinstance(value, bool):
                key.is_obeyed = obeys(name, not value) is not False
            elif "None" in declared and key.has_default and obeys(name, None):
                key.other = [None]
            own[name], found[key.name] = key, (key, value)
    vars(config).update(_keys=own, _section=prefix.rstrip("."), _is_changed=False)
    return found


def instrument() -> None:
    """Patches PyTorch and transformers for the rest of the process."""
    get, put = PreTrainedConfig.__getattribute__, PreTrainedConfig.__setattr__

    def traced_get(config: PreTrainedConfig, name: str) -> Any:
        try:
            value = get(config, name)
        except AttributeError:
            # A model may ask for a key that its config does not declare, and config.json may give it.
            section = vars(config).get("_section")
            if section is None or name.startswith("_") or symbols.caller() is None:
                raise
            undeclared = f"{section}.{name}".lstrip(".")
            if symbols.tracer.decide(("null", undeclared), True, is_switch=True):
                raise
            return symbols.symbol(undeclared, SAMPLES["int"])
        key = get(config, "__dict__").get("_keys", {}).get(get(config, "attribute_map").get(name, name))
        if key is None or sys._getframe(1).f_globals["__name__"].endswith(("configuration_utils", "dataclasses")):
            return value
        is_null = value is None
        if key.other and symbols.tracer.decide(("null", key.name), is_null, is_switch=True) != is_null:
            value = key.other[0]
        return symbols.symbol(key.name, value)

    def traced_put(config: PreTrainedConfig, name: str, value: Any) -> None:
        keys, own = vars(config).get("_keys", {}), config.attribute_map.get(name, name)
        if own not in keys:
            return put(config, name, value)
        rest = {other: key for other, key in keys.items() if other != own}
        vars(config).update({own: value}, _keys=rest, _is_changed=True)
        return None

    new_parameter, new_module = nn.Parameter.__new__, nn.Module.__init__
    from_config = _BaseAutoModelClass.from_config.__func__
    autos = [it for it in vars(modeling_auto).values() if isinstance(it, type) and issubclass(it, _BaseAutoModelClass)]

    def traced_parameter(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        parameter = new_parameter(cls, data, requires_grad)
        parameter.dims, parameter.is_muted = getattr(data, "dims", None), symbols.tracer.is_muted
        return parameter

    def traced_module(module: nn.Module, *arguments: Any, **keywords: Any) -> None:
        new_module(module, *arguments, **keywords)
        symbols.tracer.modules += 1
        if symbols.tracer.modules > symbols.tracer.most_modules:
            raise OverflowError("too many modules")
        vars(module)["_turns"] = tuple(symbols.tracer.turns)

    def traced_from_config(cls: type, config: PreTrainedConfig, **keywords: Any) -> Any:
        tracer, was_muted = symbols.tracer, symbols.tracer.is_muted
        is_plain = not vars(config).get("_is_changed") and set(keywords) <= {"attn_implementation", "dtype"}
        # A model that is built from the same config is a part of this one, and is traced with it.
        tracer.is_muted = was_muted or bool(vars(config).get("_section"))
        # The model around a backbone asks it for its stages.
        was_brief, tracer.is_brief = tracer.is_brief, tracer.is_muted and cls.__name__ != "AutoBackbone"
        try:
            model = from_config(cls, config, **keywords)
        except (ImportError, ValueError):
            if not tracer.is_brief:
                raise
            model = nn.Module()
            model.config = config
        finally:
            is_nested, tracer.is_muted, tracer.is_brief = tracer.is_muted, was_muted, was_brief
        if is_nested:
            names = set(model.state_dict()) if is_plain else None
            vars(model)["_nested"] = (vars(config).get("_section"), cls.__name__, names)
        return model

    patches: list[tuple[Any, str, Any]] = [
        (PreTrainedConfig, "__getattribute__", traced_get),
        (nn.Parameter, "__new__", traced_parameter),
        (nn.Module, "__init__", traced_module),
        *((auto, "from_config", classmethod(traced_from_config)) for auto in autos),
        # These only take time.
        (PreTrainedConfig, "__repr__", object.__repr__),
        (PreTrainedModel, "can_generate", classmethod(lambda _: False)),
        (PreTrainedModel, "init_weights", lambda _: None),
        (PreTrainedModel, "_check_and_adjust_attn_implementation", lambda *_, **__: "eager"),
        (PreTrainedModel, "_check_and_adjust_experts_implementation", lambda *_, **__: "eager"),
    ]
    layers = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.modules.conv._ConvNd)
    for owner, name, patch in [*patches, *((layer, "reset_parameters", lambda _: None) for layer in layers)]:
        setattr(owner, name, patch)
    PUTS.extend([put, traced_put])


PUTS: list[Any] = []


class Sizes(TorchFunctionMode):
    """Puts tensors on the meta device, and keeps the symbols that they were sized with."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            dims = None
            if function in FACTORIES and args:
                dims = args[0] if isinstance(args[0], list | tuple) else args
            elif getattr(function, "__name__", "").strip("_") in ("mul", "rmul", "div", "truediv", "add", "log", "to"):
                dims = next((getattr(it, "dims", None) for it in args if isinstance(it, torch.Tensor)), None)
            if dims is not None and len(dims) == result.dim():
                vars(result)["dims"] = tuple(dims)
        return result


def build(model_class: type[PreTrainedModel], config: PreTrainedConfig, tracer: Tracer) -> Build:
    symbols.tracer = tracer
    tracer.choices = [
        list(table)
        for name, table in vars(sys.modules[model_class.__module__]).items()
        if type(table) is dict and name != "__builtins__" and table and all(map(is_module_class, table.values()))
    ]
    # `add_pooling_layer` and its like are the caller's choice, which no file records.
    options = {
        name: tracer.decide(("option", name), option.default, is_switch=True)
        for name, option in inspect.signature(model_class.__init__).parameters.items()
        if isinstance(option.default, bool)
    }
    config = copy.deepcopy(config)
    for section in sections(config):
        # A strict dataclass has a `__setattr__` of its own.
        type(section).__setattr__ = PUTS[1]
    with torch.device("meta"), Sizes():
        model = model_class(config, **options)
    ties = ties_of(model)
    tracer.is_muted = True
    parts = dict(walk(model, "", "", Part((), frozenset()), ties, {}))
    return Build(tracer, model, parts)


def trace_builtins() -> None:
    """Gives the models' files that have been imported the builtins that keep symbols."""
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.models.") and ".modeling_" in name and ".auto." not in name:
            vars(module).update(symbols.BUILTINS)


def sections(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from sections(value)


def is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def ties_of(model: nn.Module, prefix: str = "") -> dict[str, str]:
    ties = {}
    if isinstance(model, PreTrainedModel):
        ties = {prefix + name: prefix + to for name, to in model.get_expanded_tied_weights_keys().items()}
    for name, child in model.named_children():
        if "_nested" not in vars(child):
            ties |= ties_of(child, f"{prefix}{name}.")
    return ties


def own_turns(module: nn.Module, parent: nn.Module) -> list[symbols.Turn]:
    return [turn for turn in vars(module).get("_turns", ()) if turn not in vars(parent).get("_turns", ())]


def walk(
    module: nn.Module, path: str, name: str, around: Part, ties: dict[str, str], seen: dict[int, str]
) -> Iterator[tuple[str, Part]]:
    """The parts of a module at `path`, in the order of their registration."""
    if nested := vars(module).get("_nested"):
        section, auto_class, names = nested
        is_optional = names != set(module.state_dict())
        yield name[:-1], dataclasses.replace(around, section=section, auto_class=auto_class, is_optional=is_optional)
        return
    statistics = {leaf: buffer for leaf, buffer in module._buffers.items() if leaf.startswith(LEARNED_BUFFERS)}
    for leaf, tensor in (module._parameters | statistics).items():
        if tensor is not None:
            dims = getattr(tensor, "dims", None) or [None] * tensor.dim()
            first = seen.setdefault(id(tensor), name + leaf)
            is_frozen = leaf not in statistics and not tensor.requires_grad
            is_activation = type(module).__module__.endswith(("activations", "activation")) and len(dims) < 2
            yield (
                name + leaf,
                dataclasses.replace(
                    around,
                    shape=tuple(None if dim is None else symbols.parts(dim)[0] for dim in dims),
                    size=tuple(tensor.shape),
                    is_optional=is_frozen or is_activation or getattr(tensor, "is_muted", False),
                    is_buffer=leaf in statistics,
                    tied_to=ties.get(path + leaf, None if first == name + leaf else first),
                ),
            )
    children = {key: child for key, child in module._modules.items() if child is not None}
    turns = [turn for child in children.values() for turn in own_turns(child, module)]
    is_list = all(key.isdigit() for key in children)
    # A list may be as long as another, of rates say, that a loop has filled.
    alike = {term for term, length in symbols.tracer.lengths if is_list and not turns and length == len(children)}
    for key, child in children.items():
        own = own_turns(child, module)
        folded = [turn for turn in own if turn.site in symbols.tracer.folded]
        is_folded = is_list and len(children) == 1 and len(folded) == 1
        if folded and not is_folded and is_list:
            raise ValueError(f"a folded loop does not fill {path}")
        fixed = [turn for turn in (turns if is_list else own) if turn.site not in symbols.tracer.folded]
        lengths = around.lengths | {("==", turn.count, turn.passes) for turn in fixed}
        lengths |= {("==", term, len(children)) for term in alike}
        inner = Part(around.counts + ((folded[0].count,) if is_folded else ()), lengths)
        yield from walk(child, f"{path}{key}.", f"{name}{'*' if is_folded else key}.", inner, ties, seen)


def foldable(model: nn.Module) -> frozenset[Site]:
    """The loops of which each pass makes one element of a list of modules, and nothing else."""
    good: set[Site] = set()
    bad: set[Site] = set()

    def visit(module: nn.Module, outer: nn.Module) -> None:
        children = [(key, child) for key, child in module._modules.items() if child is not None]
        for key, child in children:
            own = [turn for turn in own_turns(child, module) if turn not in vars(outer).get("_turns", ())]
            is_element = len(own) == 1 and key == str(own[0].index) and own[0].passes == len(children)
            (good if is_element else bad).update(turn.site for turn in own)
            visit(child, module)

    visit(model, model)
    return frozenset(good - bad)


def tests_of(build: Build) -> dict[Test, bool]:
    """The outcome of each test, or of its first use."""
    return {test: next(iter(outcomes.values())) for test, outcomes in build.tracer.outcomes.items()}
