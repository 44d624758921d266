"""Reading a Hugging Face folder as the configuration and the weights of `model.py`."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks.llama.model import Config

_FAMILY = ("llama", "mistral", "qwen2")
_MATRICES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}
_NORMS = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


def find(model):
    """A folder, which is downloaded if `model` is a name on Hugging Face."""
    from huggingface_hub import snapshot_download

    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


def _frequencies(settings, head_size):
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    base = rope.get("rope_theta", settings.get("rope_theta", 10_000))
    plain = base ** (-np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return plain
    if kind != "llama3":
        raise ValueError(f"its RoPE is of type {kind!r}, and this model has 'default' and 'llama3'")
    # Channels that turn seldom in the original context are slowed down, and fast ones are kept.
    turns = plain * rope["original_max_position_embeddings"] / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return plain * (kept + (1 - kept) / rope["factor"])


def _config(settings):
    if settings["model_type"] not in _FAMILY:
        raise ValueError(f"it is of type {settings['model_type']!r}, not {' or '.join(_FAMILY)}")
    heads = settings["num_attention_heads"]
    frequencies = _frequencies(
        settings, settings.get("head_dim") or settings["hidden_size"] // heads
    )
    kv_heads = settings.get("num_key_value_heads", heads)
    return Config(heads, kv_heads, tuple(frequencies.tolist()), settings["rms_norm_eps"])


def _is_coded(w):
    return isinstance(w, ops.QuantizedArray)


def _joined(matrices):
    """Float matrices as one."""
    return matrices if any(map(_is_coded, matrices)) else [jnp.concatenate(matrices)]


def _weights(stored, settings):
    def take(name):
        x = stored.pop(name)
        return x if _is_coded(x) else x.astype(jnp.float32)

    def block(prefix):
        own = {key: take(f"{prefix}.{name}.weight") for key, name in _NORMS.items()}
        for key, names in _MATRICES.items():
            own[key] = _joined([take(f"{prefix}.{name}.weight") for name in names])
        if f"{prefix}.self_attn.q_proj.bias" in stored:
            own["qkv_bias"] = jnp.concatenate(
                [take(f"{prefix}.{n}.bias") for n in _MATRICES["qkv"]]
            )
        return own

    weights = {
        "embedding": take("model.embed_tokens.weight"),
        "blocks": [block(f"model.layers.{i}") for i in range(settings["num_hidden_layers"])],
        "norm": take("model.norm.weight"),
    }
    if unused := [name for name in stored if name.endswith(".bias")]:
        raise ValueError(f"it has {unused[0]}, and this model has no such bias")
    return (
        weights
        if settings.get("tie_word_embeddings")
        else weights | {"head": take("lm_head.weight")}
    )


def load(folder):
    """The configuration, the weights in floats, and if any is quantised, those that are stored."""
    settings = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    try:
        config, stored = _config(settings), ops.load_quantized(folder)
        floats = {name: w.dequantize() if _is_coded(w) else w for name, w in stored.items()}
        as_stored = _weights(stored, settings) if any(map(_is_coded, stored.values())) else None
        return config, _weights(floats, settings), as_stored
    except KeyError as error:
        raise ValueError(f"its files lack {error}") from error
