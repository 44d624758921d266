"""The `config.json` of saved weights, and what it takes over from an earlier one.

Each module becomes a target by name. It keeps its schemes for activations if its codes have the
same format as before, and the scales that they read are among the tensors. `kv_cache_scheme` and
groups without weights are likewise kept with their scales, an entry of `ignore` if it cannot match
a quantised module, and `moe_sparsity_config` always.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jax_ops._checkpoints import config
from jax_ops._checkpoints.files import SAVE, module_of
from jax_ops._checkpoints.leaves import Leaf
from jax_ops._checkpoints.schemes import LAYOUTS, Storage
from jax_ops._checkpoints.storing import Stored, format_of, store
from jax_ops._errors import ArgumentError, UnsupportedError
from jax_ops._kernels.formats import E4M3, E8M0, FORMATS
from jax_ops._ops.quantized_array import QuantizedArray

Section = dict[str, Any]
_SIDES = {"input_activations": "input", "output_activations": "output"}
_SCALE_DTYPES = {E8M0: "torch.uint8", E4M3: "torch.float8_e4m3fn"}
# The files do not say which modules are tables, whose input is indices and must not be quantised.
_TABLE = re.compile(r"(?i)emb|^(wte|wpe|shared)$")
# transformers reads the weights from the file that `transformers_weights` names.
_STALE = (*config.KEYS, "transformers_weights")


def describe(leaves: Mapping[str, Leaf], model: Mapping[str, Any]) -> tuple[list[Stored], str]:
    """How each weight is stored, and the text of the `model`'s config.json, which says so."""
    earlier = _Earlier(model, leaves)
    weights: list[Stored] = []
    groups: dict[str, Section] = {}
    for name, q in leaves.items():
        if isinstance(q, QuantizedArray):
            form = format_of(name, q)
            stated = [scheme for scheme in earlier.schemes_of(name) if scheme[0].form == form]
            activations = earlier.activations_of(name, stated[0][1]) if stated else {}
            blocks = [storage.block for storage, _ in stated]
            weights.append(store(name, q, blocks, "input_activations" in activations))
            group = _group(weights[-1], activations)
            group = groups.setdefault(repr(group), {"targets": [], **group})
            group["targets"].append(config.names_of(name)[0])
    rest = _without_stale(model)
    if isinstance(rest.get("text_config"), Mapping):
        rest["text_config"] = _without_stale(rest["text_config"])
    if groups or earlier.groups_without_weights or "kv_cache_scheme" in earlier.sections:
        rest[config.KEYS[0]] = _section(list(groups.values()), earlier, leaves, model)
    try:
        return weights, json.dumps(rest, indent=2) + "\n"
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{SAVE}: config must hold only what JSON can: {error}.") from None


def _without_stale(model: Mapping[str, Any]) -> Section:
    return {key: value for key, value in model.items() if key not in _STALE}


def _group(weight: Stored, activations: Section) -> Section:
    """A group of the config, but for its targets."""
    form, is_packed, (rows, columns), has_offset = weight.storage
    kind = "int" if form.is_integer else "float"
    arguments: Section = {"num_bits": weight.bits, "type": kind, "symmetric": not has_offset}
    if columns is None:
        arguments["strategy"] = "channel" if rows else "tensor"
    elif weight.is_in_whole_groups:
        strategy = "tensor_group" if form.has_two_levels else "group"
        arguments |= {"strategy": strategy, "group_size": columns}
    else:
        arguments |= {"strategy": "block", "block_structure": [rows, columns]}
    if form.scale in _SCALE_DTYPES:
        arguments["scale_dtype"] = _SCALE_DTYPES[form.scale]
    layouts = (name for name, own in LAYOUTS[kind, weight.bits].items() if FORMATS[own] == form)
    layout = next(name for name in layouts if ("pack-" in name) == is_packed)
    return {"format": layout, "weights": arguments | {"dynamic": False}, **activations}


def _section(
    groups: list[Section], earlier: "_Earlier", leaves: Mapping[str, Leaf], model: Mapping[str, Any]
) -> Section:
    targets = {target for group in groups for target in group["targets"]}
    ignored = {entry for entry in earlier.ignored if not _may_match(entry, targets)}
    if not earlier.groups_without_weights:
        # An engine may want every linear layer to be either a target or ignored.
        matrices = (name for name, x in leaves.items() if name.endswith(".weight") and x.ndim == 2)
        tied = ["lm_head"] if model.get("tie_word_embeddings") else []
        ignored |= {*map(module_of, matrices), *tied} - targets
    layouts = {group["format"] for group in groups} or {"dense"}
    # Of two groups with the same target, the later counts.
    groups = [*earlier.groups_without_weights, *groups]
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
        "ignore": sorted(ignored),
        **earlier.sections,
    }


def _may_match(entry: str, modules: Collection[str]) -> bool:
    if entry.startswith("re:"):
        return any(re.match(entry[3:], module) for module in modules)
    return entry in modules or bool(config.CLASS.fullmatch(entry))


def _needs(arguments: Mapping[str, Any], side: str) -> list[str]:
    """The tensors of a module that a scheme for its activations reads."""
    dynamic = arguments.get("dynamic")
    outer = ["global_scale"] * (arguments.get("strategy") == "tensor_group" and dynamic is not True)
    inner = [] if dynamic else ["scale", *["zero_point"] * (arguments.get("symmetric") is False)]
    return [f"{side}_{part}" for part in (*outer, *inner)]


class _Earlier:
    """What the quantization_config that came with the tensors says, and is still true of them."""

    def __init__(self, model: Mapping[str, Any], leaves: Mapping[str, Leaf]) -> None:
        self.leaves, self.modules = leaves, set(map(module_of, leaves))
        self.targets: dict[str, list[Storage]] = {}
        self.activations: dict[str, Section] = {}
        self.groups_without_weights: list[Section] = []
        self.sections: Section = {}
        self.ignored: list[str] = []
        try:
            stated = config.section(model)
            if not (has_transforms := config.has_transforms(stated)):
                self._read(stated)
        except config.MALFORMED as error:
            raise ArgumentError(
                f"{SAVE}: the quantization_config of config is not as compressed-tensors writes "
                f"it ({type(error).__name__}: {error}). Pass a config without it."
            ) from None
        if has_transforms:
            raise UnsupportedError(
                f"{SAVE}: config has a transform_config, which cannot be saved. If the tensors "
                "need no transforms, pass a config without it."
            )

    def _read(self, stated: Section) -> None:
        try:
            self.targets = dict(config.targets_of(stated))
        except UnsupportedError:
            return  # it describes weights of a kind that these are not
        self.ignored = list(stated.get("ignore") or ())
        for entry in self.ignored:
            _may_match(entry, [""])  # raises if it is no name or pattern
        # The scales of attention, and of layers whose weights are floats.
        loose = {
            name.rpartition(".")[2]
            for name in self.leaves
            if not isinstance(self.leaves.get(f"{module_of(name)}.weight"), QuantizedArray)
        }
        for group in (stated.get("config_groups") or {}).values():
            if isinstance(group, list):
                continue
            sides = {side: group[side] for side in _SIDES if group.get(side)}
            needs = {part for side in sides for part in _needs(sides[side], _SIDES[side])}
            if group.get("weights") is not None:
                own = group["targets"]
                self.activations |= dict.fromkeys([own] if isinstance(own, str) else own, sides)
            elif sides and (needs <= loose or "q_scale" in loose):
                self.groups_without_weights.append(group)
        if (cache := stated.get("kv_cache_scheme")) and loose.issuperset(_needs(cache, "k")):
            self.sections["kv_cache_scheme"] = cache
        # It says how many experts each layer has.
        if experts := stated.get("moe_sparsity_config"):
            self.sections["moe_sparsity_config"] = experts

    def schemes_of(self, weight: str) -> Iterator[tuple[Storage, Section]]:
        """The storages that a weight may have had, each with its schemes for activations."""
        names = config.names_of(weight)
        by_name = (entry for entry in self.ignored if not config.CLASS.fullmatch(entry))
        if not any(_may_match(entry, names) for entry in by_name):
            found = config.candidates(names, self.targets, self.modules)
            # compressed-tensors takes the first pattern in the alphabet.
            for target in sorted(found, key=lambda target: (target != "Linear", target)):
                for storage in found[target]:
                    yield storage, self.activations.get(target, {})

    def activations_of(self, weight: str, stated: Section) -> Section:
        """Those of the `stated` schemes whose scales the weight's module still has."""
        prefix = weight.removesuffix("weight") if weight.endswith("weight") else f"{weight}_"
        is_table = _TABLE.search(config.names_of(weight)[0].rpartition(".")[2])
        kept = {}
        for side, arguments in stated.items():
            needs = _needs(arguments, _SIDES[side])
            if all(prefix + part in self.leaves for part in needs) and (needs or not is_table):
                kept[side] = arguments
        return kept
