"""Running an ATB operation through its whole life cycle."""

from jax_ops.ascend import Stream, Tensor, Workspace, atb


def create(name, product="A2", **fields):
    return atb.create_operation(
        atb.ElewiseParam(atb.ElewiseType[f"ELEWISE_{name}"], **fields), product
    )


def execute(op, *inputs):
    outs = [Tensor.empty(spec.shape, spec.dtype) for spec in op.infer_shape(inputs)]
    pack, stream = atb.VariantPack(list(inputs), outs), Stream()
    size = op.setup(pack)
    assert op.execute(pack, Workspace(size), size, stream) == 0
    stream.synchronize()
    return [out.array for out in outs]
