"""The recipes of the docs, so that tests run the very code that a reader copies."""

import ast
import re

import jax
import numpy as np

import jax_ops
from tests.support.processes import ROOT


def documented(page, name, **names):
    """The function or class of this name on a page. It sees `names` and the usual imports."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    code = ast.parse("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)))
    code.body = [node for node in code.body if getattr(node, "name", None) == name]
    names |= {"__name__": __name__, "jax": jax, "jnp": jax.numpy, "np": np, "ops": jax_ops}
    exec(compile(code, page, "exec"), names)
    return names[name]
