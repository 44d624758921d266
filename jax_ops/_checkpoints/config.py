"""Which storages `config.json` allows for each module, or why the model cannot be read."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax_ops._checkpoints import schemes
from jax_ops._checkpoints.files import CONFIG, NAME, module_of, read_json
from jax_ops._checkpoints.schemes import Storage, refuse
from jax_ops._errors import ArgumentError, JaxOpsError

# The storages of each target: a module's name, "re:" and a pattern for it, or a class.
Targets = Mapping[str, list[Storage]]
KEYS = ("quantization_config", "compression_config", "sparseml_quantization_config")
_METHODS = ("compressed-tensors", "compressed_tensors", "sparseml")
CLASS = re.compile(r"_*[A-Z]\w*")
_SECTIONS = {"config_groups", "kv_cache_scheme", "sparsity_config"}
# What reading a quantization_config raises if it is not as compressed-tensors writes it.
MALFORMED = (AttributeError, KeyError, TypeError, ValueError, re.error)


def read_targets(folder: Path) -> Targets | None:
    """None if the folder has no quantization_config."""
    path = folder / CONFIG
    model = read_json(path) if path.exists() else {}
    try:
        config = section(model)
        return targets_of(config) if config else None
    except JaxOpsError:
        raise
    except MALFORMED as error:
        raise ArgumentError(
            f"{NAME}: the quantization_config of {path} is not as compressed-tensors writes it: "
            f"{type(error).__name__}: {error}"
        ) from None


def section(model: Mapping[str, Any]) -> dict[str, Any]:
    """The quantization_config of a model, under any of its names. It is empty if there is none."""
    parts = (model, model.get("text_config") or {})
    config: Any = next(filter(None, (part.get(key) for part in parts for key in KEYS)), {})
    # Some versions of transformers nest it in itself.
    return config | (config.get(KEYS[0]) or {})


def has_transforms(config: Mapping[str, Any]) -> bool:
    transforms = config.get("transform_config")
    return bool(transforms and transforms.get("config_groups", True))


def targets_of(config: Mapping[str, Any]) -> Targets:
    method = config.get("quant_method")
    if method is None and _SECTIONS.isdisjoint(config):
        refuse(f"a quantisation method without a name, whose settings are {list(config)}")
    if method is not None and method.lower() not in _METHODS:
        refuse(f"the quantisation method {method!r}")
    # A dense format stores the zeros of a pruned weight like any other number.
    if (sparsity := config.get("sparsity_config")) and sparsity.get("format") != "dense":
        refuse(f"sparsity in the format {sparsity.get('format')!r}")
    if has_transforms(config):
        refuse("transforms, such as rotations, that the model must apply too (transform_config)")
    targets: dict[str, list[Storage]] = {}
    for name, group in (config.get("config_groups") or {}).items():
        if isinstance(group, list):
            own, storages = group, schemes.of_preset(name, config.get("format"))
        elif group.get("weights") is not None:
            layout = group.get("format") or config.get("format")
            own, storages = group["targets"], schemes.of_weights(group["weights"], layout)
        else:
            continue
        for target in [own] if isinstance(own, str) else own:
            if target.startswith("re:"):
                re.compile(target[3:])
            targets.setdefault(target, []).extend(storages)
    return targets


def names_of(weight: str) -> list[str]:
    """What a target may call a weight. Stacked experts are a tensor of their module."""
    module = module_of(weight)
    return [module] if weight.rpartition(".")[2] == "weight" else [weight, module]


def candidates(names: Sequence[str], targets: Targets, modules: Collection[str]) -> Targets:
    """The targets of a module with these `names`: its name, else patterns, else classes.

    The files do not say which class a module has, so each is a candidate.
    """
    patterns = [target for target in targets if target.startswith("re:")]
    found = [name for name in names if name in targets][:1]
    found = found or [p for p in patterns if any(re.match(p[3:], name) for name in names)]
    found = found or [
        *(t for t in targets if CLASS.fullmatch(t) and t not in modules),
        # Older versions try patterns on the class too.
        *(p for p in patterns if re.match(p[3:], "Linear")),
        # A model that is saved within another gets a prefix.
        *(t for t in targets if any(name.endswith(f".{t}") for name in names)),
    ]
    return {target: targets[target] for target in found}
