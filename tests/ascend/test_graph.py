"""ATB graph operations."""

import copy
import dataclasses
import pickle

import jax
import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference import oracle
from benchmarks.reference.arrays import assert_same, sample
from benchmarks.reference.compilations import compilations
from jax_ops.ascend import Tensor, Workspace, aclnn, atb
from jax_ops.ascend.atb import GraphParam, Node, create_operation
from tests.support.operations import create, execute

S = jax.ShapeDtypeStruct
ADD, NEG = create("ADD"), create("NEG")
X = np.arange(8, dtype="f2").reshape(2, 4)


def smooth_quant():
    quant = create("QUANT", quant_param=atb.QuantParam(input_scale=127 * 0.05))
    nodes = [Node(ADD, [0, 1], [4]), Node(create("MUL"), [4, 2], [5]), Node(quant, [5], [3])]
    return create_operation(GraphParam("smooth_quant", 3, 1, 2, nodes))


def test_add_mul_quant_is_one_fused_executable(rng):
    inputs = [sample(rng, shape, "float16") for shape in [(6, 64), (64,), (64,)]]
    smooth = oracle.elementwise("mul", oracle.elementwise("add", *inputs[:2]), inputs[2])
    expected = [oracle.code(smooth.astype("f4") * np.float32(127 * 0.05), "int8")]
    with compilations() as compiled:
        for _ in range(2):
            assert_same(execute(smooth_quant(), *inputs), expected)
    assert len(compiled) == 1
    graph = smooth_quant()
    assert (graph.name, graph.input_num, graph.output_num) == ("smooth_quant", 3, 1)
    assert_same(graph(*inputs), expected)
    assert "fuse(" in str(ops.plan(graph, *inputs))
    assert ops.portability(graph, *inputs).supported == ("A3", "A2")


def test_nested_graphs_several_outputs_and_an_output_that_is_read():
    inner = create_operation(GraphParam("twice", 1, 1, 0, [Node(ADD, [0, 0], [1])]))
    nodes = [Node(inner, [0], [1]), Node(create("DYNAMIC_QUANT"), [1], [3, 2])]
    graph = create_operation(GraphParam("outer", 1, 3, 0, nodes))
    values, scale, _ = oracle.dynamic_quantize(2 * X)
    assert_same(execute(graph, X), [2 * X, scale[:, 0], values])


def test_64_bit_values_inside_a_graph():
    cast, x = create("CAST"), np.int32([2**30, 3, 2**16])
    nodes = [
        Node(cast, [0], [2]),
        Node(create("MUL"), [2, 2], [3]),
        Node(create("GREATER"), [3, 2], [1]),
    ]
    graph = create_operation(GraphParam("", 1, 1, 2, nodes))
    for results in (execute(graph, x), graph(x), jax.jit(graph)(x)):
        assert_same(results, [np.int8([1, 1, 1])])


def negating(**changes):
    return dataclasses.replace(GraphParam("g", 1, 1, 0, [Node(NEG, [0], [1])]), **changes)


def test_reshape_and_infer_shape_functions(refused):
    nodes = [Node(ADD, [0, 1], [2], [None, lambda shape: (*shape, 1)])]
    graph = create_operation(GraphParam("g", 2, 1, 0, nodes, lambda specs: [S((8,), "float16")]))
    assert_same(execute(graph, X, X[:, 0]), [(X + X[:, :1]).ravel()])
    for reshape in (lambda shape: (3,), lambda shape: shape[5]):
        with refused(18, "'g', node 0: the reshape function failed"):
            create_operation(negating(nodes=[Node(NEG, [0], [1], [reshape])]))(X)
    for infer in (lambda specs: [S((8,), "float32")], lambda specs: [], lambda specs: specs[1]):
        with refused(11, "infer_shape_func failed"):
            create_operation(negating(infer_shape_func=infer)).infer_shape([X])


def test_a_refusal_names_its_node_and_keeps_its_status(refused):
    with refused(6, "graph 'smooth_quant', node 2: quant.* does not take float32"):
        smooth_quant().infer_shape([S((2, 32), "float32")] * 3)
    with refused(8, "node 0: add.*do not broadcast"):
        smooth_quant()(X, X.T, X)
    with refused(5, "has 3 inputs, but got 1"):
        smooth_quant()(X)


def test_too_small_a_workspace_and_a_repeated_output(refused):
    nodes = [Node(NEG, [0], [1]), Node(ADD, [0, 0], [2])]
    graph, out = create_operation(GraphParam("g", 1, 2, 0, nodes)), Tensor(X)
    with refused(1, "also an earlier output"):
        graph.setup(atb.VariantPack([X], [out, out]))
    # Two tensors may start out holding one array.
    pack = atb.VariantPack([X], [out, Tensor(out.array)])
    size = graph.setup(pack)
    with refused(22):
        graph.execute(pack, Workspace(size), size - 1, None)
    graph.execute(pack, Workspace(size), size, None)
    assert_same([tensor.array for tensor in pack.out_tensors], [-X, 2 * X])


def chain(*wires):
    return [Node(NEG, [read], [written]) for read, written in wires]


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({"name": "a-b"}, 1, "letters, digits and underscores"),
        ({"name": "a" * 129}, 1, "at most 128"),
        ({"in_tensor_num": 257}, 5, "in_tensor_num is 257"),
        ({"out_tensor_num": 0}, 5, "out_tensor_num is 0"),
        ({"internal_tensor_num": -1}, 5, "internal_tensor_num is -1"),
        ({"internal_tensor_num": 1}, 5, "add up to 3, but the nodes use 2"),
        ({"nodes": chain((0, 2), (2, 1))}, 5, "add up to 2, but the nodes use 3"),
        ({"nodes": []}, 2, "1 to 1023"),
        ({"nodes": chain((0, 1)) * 1024}, 2, "1 to 1023"),
        ({"nodes": [NEG]}, 2, "node 0 must be a Node"),
        ({"nodes": [Node(None, [0], [1])]}, 2, "must come from create_operation"),
        ({"nodes": [Node(ADD, [0], [1])]}, 2, "needs 2 in_tensor_ids"),
        ({"nodes": [Node(NEG, [0], 1)]}, 2, "needs 1 out_tensor_ids"),
        ({"nodes": [Node(NEG, [0], [1], [None, None])]}, 2, "in_tensor_reshape_funcs"),
        ({"nodes": [Node(create("NEG", "A3"), [0], [1])]}, 2, "created for product A3"),
        ({"nodes": chain((7, 1))}, 2, "uses tensor 7, but the ids are 0 to 1"),
        ({"nodes": chain((-1, 1))}, 2, "uses tensor -1"),
        ({"nodes": chain((1, 1))}, 2, "reads tensor 1, which no earlier node writes"),
        ({"nodes": chain((0, 1), (1, 0))}, 2, "node 1 writes tensor 0, which is an input"),
        ({"nodes": chain((0, 1), (0, 1))}, 2, "already written"),
        ({"nodes": chain((0, 2)), "internal_tensor_num": 1}, 2, "no node writes tensor 1"),
        ({"infer_shape_func": 3}, 2, "must be a function"),
    ],
)
def test_malformed_graphs(changes, status, message, refused):
    with refused(status, message):
        create_operation(negating(**changes))


def test_max_v2_is_a_node(refused):
    nodes = [atb.Node(aclnn.MaxV2([-1], True), [0], [2]), atb.Node(create("SUB"), [0, 2], [1])]
    graph = atb.create_operation(atb.GraphParam("centre", 1, 1, 1, nodes))
    x = np.float16([[1, 5, 2], [np.nan, 0, 0]])
    assert_same(execute(graph, x), [x - x.max(-1, keepdims=True)])
    with refused(6, "node 0: .*MaxV2.*uint16"):
        graph(x.view(np.uint16))
    with refused(2, "created for product A2"):
        atb.create_operation(atb.GraphParam("centre", 1, 1, 1, nodes), "A3")


def test_graphs_nest_100_deep_and_pickle_after_a_call(refused):
    def around(inner):
        return atb.create_operation(atb.GraphParam("g", 1, 1, 0, [atb.Node(inner, [0], [1])]))

    graph, x = create("NEG"), np.float16([1, 2])
    for _ in range(100):
        graph = around(graph)
    assert_same(graph(x), [-x])
    for same in (graph, pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph)):
        assert_same(execute(same, x), [-x])
    with refused(2, "at most 100 deep"):
        around(graph)
