"""The README and the docs: their Python runs, their commands exist, and their links hold."""

import doctest
import inspect
import re
import shlex
import subprocess

import jax
import numpy as np
import pytest

import jax_ops
from jax_ops.ascend import Tensor
from tests.support.flax import require_flax
from tests.support.processes import ROOT

every_page = pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)


def blocks(page):
    """Each fenced block's language, and its code at its own line numbers."""
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        yield match[1], "\n" * text.count("\n", 0, match.start(2)) + match[2]


@every_page
def test_code_blocks_run(page):
    """The blocks of a page share one namespace. Shell commands would install or benchmark, so
    they are only checked to name targets and files that exist; CI runs those targets."""
    namespace = {"__name__": page.stem}
    for language, code in blocks(page):
        assert language in ("python", "sh", "text"), f"a {language!r} block would go unchecked"
        if language == "python":
            if "flax" in code:
                require_flax()
            exec(compile(code, page, "exec"), namespace)
        elif language == "sh":
            for words in filter(None, (shlex.split(line, True) for line in code.splitlines())):
                if words[0] == "make":
                    subprocess.run([*words, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
                assert all((ROOT / word).exists() for word in words if word.endswith(".py"))


@every_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#\s]+)[^)\s]*\)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_reference_covers_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in jax_ops.__all__ if not re.search(f"`{name}[`(]", reference)] == []


PUBLIC = {name: getattr(jax_ops, name) for name in jax_ops.__all__}
FUNCTIONS = [thing for thing in PUBLIC.values() if inspect.isfunction(thing)]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_a_public_function_describes_each_argument(function):
    described = re.findall(r"^    (\w+): ", inspect.getdoc(function), re.MULTILINE)
    assert described == list(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    "function", [*FUNCTIONS, Tensor.as_strided, jax_ops.Plan.explain], ids=lambda f: f.__name__
)
def test_a_public_function_has_an_example_that_runs(function):
    names = PUBLIC | {"jax": jax, "jnp": jax.numpy, "np": np, "Tensor": Tensor}
    example = doctest.DocTestParser().get_doctest(function.__doc__, names, "example", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(example)
    assert (failed, attempted > 0) == (0, True)
