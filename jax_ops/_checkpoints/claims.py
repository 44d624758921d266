"""Which tensors of a checkpoint make up quantised weights, and which are plain arrays."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from jax_ops._checkpoints import config, foreign
from jax_ops._checkpoints.config import Targets
from jax_ops._checkpoints.files import NAME, Tensor, find_tensors, folder_of, module_of
from jax_ops._checkpoints.fit import Misfit, Weight, fit
from jax_ops._checkpoints.schemes import refuse
from jax_ops._errors import ArgumentError

# What compressed-tensors adds to the name of a weight.
PARTS = ("", "_packed", "_scale", "_shape", "_zero_point", "_global_scale")


def claim(source: Path) -> dict[str, Tensor | Weight]:
    """What each result is read from. Every error that needs no codes is raised here."""
    folder = folder_of(source)
    targets, tensors = config.read_targets(folder), find_tensors(source)
    unknown = {name: tensor for name, tensor in tensors.items() if not tensor.is_plain}
    weights = _weights(unknown, bool(targets))
    claimed = {tensor.name for parts in weights.values() for tensor in parts.values()}
    plain = {name: tensor for name, tensor in tensors.items() if name not in claimed}
    if weights and targets is None and (folder / "hf_quant_config.json").exists():
        refuse("the quantisation method of NVIDIA's ModelOpt (it has hf_quant_config.json)")
    suspects = {name: tensor for name, tensor in unknown.items() if name not in claimed}
    foreign.refuse_codes(suspects, tensors, weights)
    foreign.refuse_codes_of_unread_scales(source, suspects, tensors)
    if weights and targets is None:
        raise ArgumentError(
            f"{NAME}: {next(iter(weights))} is quantised, but {folder} has no config.json with a "
            "quantization_config that says how."
        )
    modules = set(map(module_of, tensors))
    fitted = {name: _fit(name, parts, targets or {}, modules) for name, parts in weights.items()}
    return {**plain, **fitted}


def _weights(tensors: Mapping[str, Tensor], has_targets: bool) -> dict[str, dict[str, Tensor]]:
    """The parts of each quantised weight. Stacked experts may have any name, not only `weight`."""
    stems: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        for part in filter(name.endswith, PARTS):
            stems[name.removesuffix(part)][part] = tensor

    def is_quantised(name: str, parts: Mapping[str, Tensor]) -> bool:
        is_byte = "" in parts and parts[""].dtype.itemsize == 1 and parts[""].dtype != bool
        if name.rpartition(".")[2] == "weight":
            return any(parts) or (is_byte and has_targets)
        return has_targets and "_scale" in parts and (is_byte or "_packed" in parts)

    return {name: parts for name, parts in stems.items() if is_quantised(name, parts)}


def _fit(
    name: str, parts: Mapping[str, Tensor], targets: Targets, modules: Collection[str]
) -> Weight:
    """The one weight that the tensors are by any of the module's targets."""
    if "" in parts and parts[""].dtype.itemsize > 1:
        refuse(
            f"scales beside the uncompressed weight {name}, as a model has that was saved without "
            "save_compressed=True"
        )
    names = config.names_of(name)
    fitting, misfits = [], []
    for target, storages in config.candidates(names, targets, modules).items():
        for storage in storages:
            try:
                fitting.append((target, fit(name, storage, parts)))
            except Misfit as error:
                misfits.append(str(error))
    if misfits and not fitting:
        first, *others = dict.fromkeys(misfits)
        raise ArgumentError(" Or: ".join([first, *(x.removeprefix(f"{NAME}: ") for x in others)]))
    if not fitting:
        shown = [*list(targets)[:8], *["..."] * (len(targets) > 8)]
        raise ArgumentError(
            f"{NAME}: {name} is quantised, but no target of config.json matches {names[0]!r}. "
            f"The targets with quantised weights are {shown}."
        )
    readings = {(weight.storage.form, weight.block): target for target, weight in fitting}
    if len(readings) > 1:
        ways = (f"{form} in blocks of {block} for {t!r}" for (form, block), t in readings.items())
        refuse(f"several schemes that all fit {name}: {', and '.join(ways)}")
    # Zero points that look like a symmetric scheme's zeros are not, if another scheme takes them.
    return max((weight for _, weight in fitting), key=lambda weight: len(weight.tensors))
