"""The same model for ONNX Runtime, with its fused attention and norms and a cache in place."""

import itertools

import numpy as np

import jax_ops as ops
from benchmarks.timing import THREADS

_OWN = "com.microsoft"
_GROUP = 32


class _Graph:
    def __init__(self, bits):
        import onnx

        self.onnx, self.bits, self.nodes, self.constants = onnx, bits, [], []
        self.names = map("v{}".format, itertools.count())
        self.nbytes = 0

    def named(self, x):
        if isinstance(x, str):
            return x
        name = next(self.names)
        self.constants.append(self.onnx.numpy_helper.from_array(np.asarray(x), name))
        return name

    def node(self, kind, *inputs, outputs=1, **attributes):
        if isinstance(outputs, int):
            outputs = list(itertools.islice(self.names, outputs))
        make = self.onnx.helper.make_node
        self.nodes.append(make(kind, list(map(self.named, inputs)), outputs, **attributes))
        return outputs[0] if len(outputs) == 1 else outputs

    def linear(self, x, w):
        """With `bits` both sides are in groups. Else a column has a scale, and all of `x` one."""
        if not self.bits:
            q = ops.dynamic_quantize(w)
            self.nbytes += q.nbytes
            return self.node("DynamicQuantizeMatMul", x, q.values.T, q.scale[:, 0], domain=_OWN)
        q = ops.dynamic_quantize(w, dtype=f"int{self.bits}", group_size=_GROUP)
        self.nbytes += q.nbytes
        codes = (np.asarray(q.values).astype(np.int16) + 2 ** (self.bits - 1)).astype(np.uint8)
        codes = codes if self.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
        sizes = {"N": w.shape[0], "K": w.shape[1], "bits": self.bits, "block_size": _GROUP}
        inputs = x, codes.reshape(*q.scale.shape, -1), q.scale
        return self.node("MatMulNBits", *inputs, domain=_OWN, accuracy_level=4, **sizes)


def _build(graph, config, weights, context):
    """It takes "tokens", their "last" position and "total" count, and the "wanted" rows."""
    node, linear = graph.node, graph.linear
    turns = np.arange(context)[:, None] * np.array(config.frequencies)
    angles = [graph.named(f(turns).astype(np.float32)) for f in (np.cos, np.sin)]

    def add_and_norm(x, update, weight):
        outputs = [next(graph.names), "", "", next(graph.names)]
        options = {"domain": _OWN, "epsilon": config.epsilon, "outputs": outputs}
        normed, *_, x = node("SkipSimplifiedLayerNormalization", x, update, weight, **options)
        return x, normed

    x = node("Gather", weights["embedding"], "tokens")
    update = node("Sub", x, x)
    heads = {"num_heads": config.heads, "kv_num_heads": config.kv_heads, "do_rotary": 1}
    for i, block in enumerate(weights["blocks"]):
        x, normed = add_and_norm(x, update, block["attention_norm"])
        qkv = linear(normed, *block["qkv"])
        qkv = node("Add", qkv, block["qkv_bias"]) if "qkv_bias" in block else qkv
        inputs = qkv, "", "", f"k{i}_old", f"v{i}_old", "last", "total", *angles
        outputs = [next(graph.names), f"k{i}_new", f"v{i}_new"]
        mixed, *_ = node("GroupQueryAttention", *inputs, outputs=outputs, domain=_OWN, **heads)
        x, normed = add_and_norm(x, linear(mixed, *block["out"]), block["mlp_norm"])
        both = linear(normed, *block["gate_up"])
        gate, up = node("Split", both, outputs=2, num_outputs=2, axis=-1)
        hidden = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        update = linear(hidden, *block["down"])
    rows = node("Gather", add_and_norm(x, update, weights["norm"])[1], "wanted", axis=1)
    node("Identity", linear(rows, weights.get("head", weights["embedding"])), outputs=["logits"])


class Session:
    def __init__(self, config, weights, context, stride, bits):
        import onnxruntime

        graph, self.stride = _Graph(bits), stride
        _build(graph, config, weights, context)
        helper, types = graph.onnx.helper, graph.onnx.TensorProto
        caches = [f"{kind}{i}" for i in range(len(weights["blocks"])) for kind in "kv"]
        shape = 1, config.kv_heads, context, config.head_size
        integers = {"tokens": (1, "count"), "last": (1,), "total": (), "wanted": ("rows",)}
        inputs = [helper.make_tensor_value_info(n, types.INT32, s) for n, s in integers.items()]
        inputs += (helper.make_tensor_value_info(f"{n}_old", types.FLOAT, shape) for n in caches)
        outputs = map(
            helper.make_empty_tensor_value_info, ["logits", *(f"{n}_new" for n in caches)]
        )
        whole = helper.make_graph(graph.nodes, "llama", inputs, list(outputs), graph.constants)
        opsets = helper.make_opsetid("", 21), helper.make_opsetid(_OWN, 1)
        stored = helper.make_model(whole, opset_imports=opsets, ir_version=10).SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = THREADS, 3
        # Without VNNI its default product of bytes saturates, and the logits are 19% off.
        options.add_session_config_entry("session.x64quantprecision", "1")
        self.session, self.nbytes = onnxruntime.InferenceSession(stored, options), graph.nbytes
        self.binding = self.session.io_binding()
        self.binding.bind_output("logits")
        for name in caches:
            cache = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, np.float32)
            self.binding.bind_ortvalue_input(f"{name}_old", cache)
            self.binding.bind_ortvalue_output(f"{name}_new", cache)

    def _run(self, tokens, start, wanted):
        total = start + len(tokens)
        feed = {"tokens": [tokens], "last": [total - 1], "total": total, "wanted": wanted}
        for name, x in feed.items():
            self.binding.bind_cpu_input(name, np.array(x, np.int32))
        self.binding.bind_output("logits")
        self.session.run_with_iobinding(self.binding)
        return self.binding.get_outputs()[0].numpy()[0]

    def logits(self, tokens):
        return self._run(tokens, 0, range(len(tokens))).copy()

    def prefill(self, tokens):
        self.token = int(self._run(tokens, 0, [len(tokens) - 1]).argmax())
        return self.token

    def decode(self, position):
        tokens = []
        for at in range(position, position + self.stride):
            self.token = int(self._run([self.token], at, [0]).argmax())
            tokens.append(self.token)
        return tokens
