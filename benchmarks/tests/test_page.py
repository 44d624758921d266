"""The tables that the benchmarks write into the docs."""

import json
import shutil

import pytest

from benchmarks import command, page
from tests.support.processes import ROOT, python


def record(group, name, ours, **others):
    return {"group": group, "name": name, "bytes": 1e6, "seconds": {"ours": ours, **others}}


CASES = [
    record(
        "fuse", "fuse softmax bfloat16 [8192, 4096]", 0.002, jnp=0.008, torch=0.004, floor=0.001
    ),
    record("fuse", "fuse softmax bfloat16 [16, 4096]", 0.002, jnp=0.002, torch=0.001, floor=0.001),
    record("formats", "fake_quantize int4 bfloat16 [8192, 4096]", 0.001, qwix=0.003, floor=0.001),
]


def test_a_table_replaces_its_own_and_nothing_else():
    text = "a\n<!-- x -->\n| old |\n| old |\n\nb\n<!-- y -->\n| kept |\n"
    assert (
        page.filled(text, {"x": "| new |"}) == "a\n<!-- x -->\n| new |\n\nb\n<!-- y -->\n| kept |\n"
    )


def cells(table):
    return [[cell.strip() for cell in line.split("|")[2:-1]] for line in table.splitlines()[2:]]


def test_the_summary_and_the_losses_show_the_worst_case():
    assert cells(page.summary(CASES))[0] == ["2", "0.50 (0.50)", "", "2.00 (1.00)", "1.00 (0.50)"]
    assert cells(page.losses(CASES)) == [["1 of 2", CASES[1]["name"], "0.50 x torch"]]


def test_the_page_has_a_place_for_each_table_and_plot(tmp_path):
    pytest.importorskip("matplotlib")
    model = dict.fromkeys(
        ("perplexity", "change", "divergence", "agreement", "bytes", "prefill", "decode"), 1
    )
    files = {"results": {"cases": CASES}, "default/results": {"cases": CASES[:1]}}
    (tmp_path / "default").mkdir()
    for name, content in (files | {"matmul": [], "llama": {"float32": model}}).items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    for name in page.KEPT:
        command.keep(tmp_path, name, f"| the table of {name} |")
    shutil.copy(ROOT / "docs/performance.md", tmp_path)
    assert page.main(["--results", str(tmp_path), "--docs", str(tmp_path)]) == 0
    text = (tmp_path / "performance.md").read_text()
    assert "0.50 x torch" in text
    assert all(f"| the table of {name} |" in text for name in page.KEPT)
    assert [f"({plot.name})" in text for plot in tmp_path.glob("*.png")] == [True] * 3


@pytest.mark.thorough
def test_a_benchmark_starts_again_with_freed_memory_kept(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    script = """
import os
from benchmarks import timing
timing.keep_freed_memory()
print(os.environ["GLIBC_TUNABLES"])
"""
    (setting,) = python("-c", script).stdout.split()
    assert f"export GLIBC_TUNABLES={setting}\n" in (ROOT / "docs/performance.md").read_text()
