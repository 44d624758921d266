"""The model in llama.cpp, through llama-cpp-python, which pip compiles for this processor."""

import tempfile
import weakref

import numpy as np

from benchmarks.timing import THREADS

_BASE = 10_000.0  # of RoPE. A factor for each pair of channels turns it into the model's.


def _paired(config, w):
    """llama.cpp rotates neighbouring channels of a head, where this model rotates its halves."""
    halves = w.reshape(-1, 2, config.head_size // 2, *w.shape[1:])
    return halves.swapaxes(1, 2).reshape(w.shape)


def _tensors(config, weights):
    """The model's arrays, by their names in a GGUF file."""
    plain = _BASE ** (-np.arange(0, config.head_size, 2) / config.head_size)
    yield "rope_freqs.weight", plain / config.frequencies
    yield "token_embd.weight", weights["embedding"]
    yield "output_norm.weight", weights["norm"]
    if "head" in weights:
        yield "output.weight", weights["head"]
    ends = np.cumsum([config.heads, config.kv_heads]) * config.head_size
    for number, block in enumerate(weights["blocks"]):
        own = {"attn_norm": block["attention_norm"], "ffn_norm": block["mlp_norm"]}
        own |= {"attn_output": block["out"][0], "ffn_down": block["down"][0]}
        own["ffn_gate"], own["ffn_up"] = np.split(block["gate_up"][0], 2)
        yield from ((f"blk.{number}.{name}.weight", w) for name, w in own.items())
        for kind, qkv in (("weight", block["qkv"][0]), ("bias", block.get("qkv_bias"))):
            for name, w in zip("qkv", () if qkv is None else np.split(qkv, ends), strict=False):
                yield f"blk.{number}.attn_{name}.{kind}", w if name == "v" else _paired(config, w)


def _write(path, config, weights, length, codes):
    """Gives the bytes of the weights. The tables of tokens keep 8 bits, as ours do."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    vocabulary, width = weights["embedding"].shape
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(length)
    writer.add_embedding_length(width)
    writer.add_block_count(len(weights["blocks"]))
    writer.add_feed_forward_length(weights["blocks"][0]["down"][0].shape[1])
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_rope_freq_base(_BASE)
    writer.add_layer_norm_rms_eps(config.epsilon)
    size = 0
    for name, w in _tensors(config, weights):
        kind = gguf.GGMLQuantizationType[
            "F32" if w.ndim == 1 else codes if name.startswith("blk") else "Q8_0"
        ]
        stored = gguf.quantize(np.ascontiguousarray(w, np.float32), kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
        size += stored.nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return size


class Session:
    def __init__(self, config, weights, length, stride, codes):
        import llama_cpp
        from llama_cpp import _internals

        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        folder = tempfile.TemporaryDirectory()
        weakref.finalize(self, folder.cleanup)
        path = f"{folder.name}/model.gguf"
        self.nbytes, self.stride = _write(path, config, weights, length, codes), stride
        defaults = llama_cpp.llama_model_default_params()
        self.model = _internals.LlamaModel(path_model=path, params=defaults, verbose=False)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = length, THREADS, THREADS
        self.context = _internals.LlamaContext(model=self.model, params=options, verbose=False)
        self.batch = _internals.LlamaBatch(n_tokens=length, embd=0, n_seq_max=1, verbose=False)
        self.vocabulary = len(weights["embedding"])

    def _run(self, tokens, start, every=False):
        self.context.kv_cache_seq_rm(0, start, -1)
        self.batch.set_batch(list(map(int, tokens)), start, every)
        self.context.decode(self.batch)
        shape = len(tokens) if every else 1, self.vocabulary
        return np.ctypeslib.as_array(self.context.get_logits(), shape)

    def logits(self, tokens):
        return self._run(tokens, 0, every=True).copy()

    def prefill(self, tokens):
        self.token = int(self._run(tokens, 0).argmax())
        return self.token

    def decode(self, position):
        tokens = []
        for at in range(position, position + self.stride):
            self.token = int(self._run([self.token], at).argmax())
            tokens.append(self.token)
        return tokens
