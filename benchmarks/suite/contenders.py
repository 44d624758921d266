"""Ours, the peers and the floor, each as a call that has finished its work when it returns."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops as ops
from benchmarks.reference.arrays import nbytes
from benchmarks.suite import formats
from benchmarks.suite.case import transformed
from benchmarks.timing import THREADS


class Unsupported(Exception):
    """This contender has no form of this case."""


def _on_gpu():
    return jax.default_backend() == "gpu"


def _reusing(call, first):
    """A call without arguments, which hands `call` the result of the call before."""
    last = [first]

    def run():
        last[0] = jax.block_until_ready(call(last[0]))
        return last[0]

    return run


def _jitted(function, arrays, reuse):
    fresh = jax.jit(function)
    if not reuse:
        return lambda: jax.block_until_ready(fresh(*arrays))
    donating = jax.jit(lambda out, *xs: function(*xs), donate_argnums=0, keep_unused=True)
    return _reusing(lambda out: donating(out, *arrays), fresh(*arrays))


def ours(case, arrays):
    function = transformed(case, case.ours)
    if case.alone:
        return lambda: jax.block_until_ready(function(*arrays))
    if not case.reuse:
        return _jitted(function, arrays, False)
    plan = ops.plan(function, *arrays)
    return _reusing(lambda out: plan(*arrays, out=out), plan(*arrays))


def unfused(case, arrays):
    return _jitted(case.ours if case.alone else case.ours.__wrapped__, arrays, False)


def rivals(case, arrays):
    return {name: _jitted(function, arrays, False) for name, function in case.rivals.items()}


def plain_jnp(case, arrays):
    if not case.formula:
        raise Unsupported
    return _jitted(transformed(case, functools.partial(case.formula, jnp)), arrays, case.reuse)


def _in_format(case, functions, compile, x):
    """A peer stores a format in its own way, so its call also says how to `restore` the floats."""
    quantize, restore = functions
    is_fake = case.ours.func is ops.fake_quantize
    call = functools.partial(compile((lambda x: restore(quantize(x))) if is_fake else quantize), x)
    call.restore = (lambda y: y) if is_fake else restore
    return call


def torchao(case, arrays):
    import torch

    functions = (
        case.format and not _on_gpu() and formats.in_torchao(case.format, arrays[0].shape[1])
    )
    if not functions:
        raise Unsupported
    torch.set_num_threads(THREADS)
    torch.compiler.reset()
    compile = functools.partial(torch.compile, dynamic=False)
    return _in_format(case, functions, compile, torch.from_dlpack(arrays[0]))


def qwix(case, arrays):
    import qwix

    def waiting(function):
        jitted = jax.jit(function)
        return lambda x: jax.block_until_ready(jitted(x))

    if case.format:
        return _in_format(case, formats.in_qwix(case.format), waiting, *arrays)
    if case.qwix is None:
        raise Unsupported

    def quantize(x):
        channels = [1 if case.qwix.get("axis") == 0 else 0]
        tiles = {1: case.qwix["group_size"]} if "group_size" in case.qwix else {}
        codes = jnp.dtype(case.qwix.get("dtype", "int8"))
        result = qwix.quantize(x, codes, channelwise_axes=channels, tiled_axes=tiles)
        return result.qvalue, result.scale

    return _jitted(transformed(case, quantize), arrays, case.reuse)


def numpy(case, arrays):
    if case.reuse or not case.formula or case.group == "training" or _on_gpu():
        raise Unsupported
    return functools.partial(case.formula, np, *map(np.asarray, arrays))


def _torch(case, arrays, compiled):
    import torch

    if case.reuse or not case.formula or (_on_gpu() and not torch.cuda.is_available()):
        raise Unsupported
    torch.set_num_threads(THREADS)
    tensors = [torch.from_dlpack(x) for x in arrays]

    def function(*tensors):
        return case.formula(torch, *tensors)

    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False, fullgraph=True)

    trained = [x.requires_grad_() for x in tensors[: case.trained]]
    cotangent = tensors.pop() if trained else None

    def run():
        result = function(*tensors)
        if trained:
            result = result.detach(), *torch.autograd.grad(result, trained, cotangent)
        if tensors[0].is_cuda:
            torch.cuda.synchronize()
        return result

    return run


def onnx_runtime(case, arrays):
    import onnx
    import onnxruntime

    if case.onnx is None or case.reuse or _on_gpu():
        raise Unsupported
    types = [onnx.helper.np_dtype_to_tensor_dtype(x.dtype) for x in arrays]
    nodes = [onnx.parser.parse_node(line) for line in case.onnx]
    inputs = [
        onnx.helper.make_tensor_value_info(f"x{i}", types[i], x.shape) for i, x in enumerate(arrays)
    ]
    names = [name for node in nodes for name in node.output if name.startswith("y")]
    outputs = list(map(onnx.helper.make_empty_tensor_value_info, names))
    graph = onnx.helper.make_graph(nodes, "case", inputs, outputs)
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 21)]
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    options.enable_cpu_mem_arena = False  # or its results would be reused memory
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
    feed = {f"x{i}": wrap(np.asarray(x), types[i]) for i, x in enumerate(arrays)}
    return lambda: session.run_with_ort_values(names, feed)


PEERS = {
    "jnp": plain_jnp,
    "qwix": qwix,
    "torch": functools.partial(_torch, compiled=False),
    "torch.compile": functools.partial(_torch, compiled=True),
    "torchao": torchao,
    "numpy": numpy,
    "onnxruntime": onnx_runtime,
}


def as_numpy(leaf):
    """One result of any contender."""
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return np.asarray(leaf)
    if not hasattr(leaf, "cpu"):
        return leaf.numpy()
    return (leaf.float() if leaf.is_floating_point() and leaf.itemsize < 4 else leaf).cpu().numpy()


@functools.cache
def _streaming_library():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("floor.cc"), f"{folder}/floor.so"
        flags = "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        stream = ctypes.CDLL(library).stream
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    stream.argtypes = [pointer, pointer, number, pointer, number, number, number]
    return stream


def floor(case, arrays, written):
    """Read the large operands and write `written` bytes, computing next to nothing."""
    large = [x for x in arrays if x.size == arrays[0].size]
    if _on_gpu():
        half = (sum(x.nbytes for x in large) + written) // 2
        return _jitted(jnp.invert, [jnp.zeros(-(-half // 4), jnp.uint32)], case.reuse)
    return reading(large, written, case.reuse)


def reading(arrays, written=0, reuse=False):
    """Two ways to read arrays on the CPU, and write so many bytes to a fresh or reused buffer."""
    stream = _streaming_library()
    addresses = np.array([x.unsafe_buffer_pointer() for x in arrays], np.uint64)
    lengths = np.array([nbytes(x) for x in arrays], np.int64)
    inputs = addresses.ctypes.data, lengths.ctypes.data, len(arrays)
    kept = np.empty(written, np.uint8)

    def run(in_turn, _alive=(addresses, lengths)):
        out = kept if reuse else np.empty(written, np.uint8)
        stream(*inputs, out.ctypes.data, written, THREADS, in_turn)

    return [functools.partial(run, in_turn) for in_turn in (False, True)]
