"""Saving over an earlier model leaves one of the two whole, whenever it stops."""

import errno
import itertools
import json
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jax_ops as ops
from benchmarks.reference.oracle import exactly
from jax_ops._checkpoints import save
from tests.checkpoints.saving import config_of, contents, quantised, save_quantized
from tests.support.processes import python

INDEX = "model.safetensors.index.json"
# Either's tensors fit the other's config, so a mix would load, and be wrong.
OLD, NEW = (quantised("int8", block=(1, size)) for size in (32, 40))


@pytest.fixture(autouse=True)
def a_shard_for_each_weight(monkeypatch):
    monkeypatch.setattr(save, "_SHARD_BYTES", 0)
    # What is flushed shows only when the power fails.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def write(folder, q, shards):
    save_quantized(folder, {f"{n}.weight": q for n in range(shards)}, config={"shards": shards})


def held(folder):
    """The one array that the folder holds, and how often."""
    loaded = ops.load_quantized(folder).values()
    (q,) = (q for q in (OLD, NEW) if all(np.array_equal(exactly(x), exactly(q)) for x in loaded))
    assert config_of(folder)["shards"] == len(loaded)
    return "old" if q is OLD else "new", len(loaded)


def into_a_cache(folder):
    (blobs := folder.parent / "blobs").mkdir()
    for path in list(folder.iterdir()):
        path.rename(blobs / path.name)
        path.symlink_to(f"../blobs/{path.name}")


def renamed(folder):
    (folder / "model.safetensors").rename(folder / "weights.safetensors")


# The shards of the earlier model, what then happens to it, and the shards of the new one.
CASES = {
    "one over one": (1, None, 1),
    "shards over one": (1, None, 2),
    "one over links to shards": (2, into_a_cache, 1),
    "shards over as many": (2, None, 2),
    "shards over more": (3, None, 2),
    "shards over a file of another name": (1, renamed, 2),
}


def earlier(root, case):
    before, change, after = CASES[case]
    write(folder := root / "model", OLD, before)
    if change:
        change(folder)
    (folder / "tokenizer.json").write_text("mine")
    return folder, ("old", before), ("new", after)


def before_each_change(patch, action):
    def hooked(function):
        return lambda *args, **kwargs: (action(), function(*args, **kwargs))[1]

    for name in ("replace", "rename", "link", "symlink", "unlink", "mkdir", "rmdir"):
        patch.setattr(os, name, hooked(getattr(os, name)))


@pytest.mark.parametrize("case", CASES)
def test_every_step_leaves_a_whole_model(tmp_path, monkeypatch, case):
    """These are the states that `kill -9` can leave."""
    folder, old, new = earlier(tmp_path, case)
    blobs, states = contents(tmp_path / "blobs"), []
    with monkeypatch.context() as patch:
        before_each_change(patch, lambda: states.append(held(folder)))
        write(folder, NEW, new[1])
    assert [state for state, _ in itertools.groupby(states)] == [old, new]
    write(tmp_path / "fresh", NEW, new[1])
    others = {"tokenizer.json", *["weights.safetensors"] * (CASES[case][1] is renamed)}
    assert contents(folder).keys() == contents(tmp_path / "fresh").keys() | others
    assert not any(path.is_symlink() for path in folder.iterdir())
    assert contents(tmp_path / "blobs") == blobs


@pytest.mark.sampled
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_save_that_stops_at_any_step(tmp_path, monkeypatch, case, is_killed):
    """An interrupted save cleans up at once, and a killed one at the next save."""
    _, old, new = earlier(tmp_path / "start", case)
    states = set()
    for last in itertools.count():
        root = shutil.copytree(tmp_path / "start", tmp_path / str(last), symlinks=True)
        steps = itertools.count()

        def stop(last=last, steps=steps):
            if (step := next(steps)) == last or (is_killed and step > last):
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            before_each_change(patch, stop)
            try:
                write(root / "model", NEW, new[1])
                break
            except KeyboardInterrupt:
                pass
        states.add(state := held(root / "model"))
        if state == old and not is_killed:
            assert contents(root) == contents(tmp_path / "start")
        write(root / "model", NEW, 1)
        assert held(root / "model") == ("new", 1)
        assert not [
            *root.glob("model/.*"),
            *root.glob("model/model-*"),
            *root.glob(f"model/{INDEX}"),
        ]
    assert states == {old, new}


@pytest.mark.thorough
@pytest.mark.parametrize("cause", ["full disk", "kill"])
def test_a_process_that_cannot_finish(tmp_path, cause):
    folder, old, _ = earlier(tmp_path, "shards over more")
    before = contents(folder)
    script = f"""
import os, resource, sys, numpy as np
from jax_ops._checkpoints.save import save_quantized
def die_at_the_switch(event, arguments):
    if event == "os.symlink" and arguments[0] == "new":
        os.kill(os.getpid(), 9)
sys.addaudithook(die_at_the_switch)
if {cause == "full disk"}:
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
save_quantized({str(folder)!r}, {{"w": np.ones(2**16)}})
"""
    result = python("-c", script)
    assert held(folder) == old
    if cause == "kill":
        assert result.returncode == -signal.SIGKILL
    else:
        assert "OSError: save_quantized: model.safetensors could not be written" in result.stderr
        assert contents(folder) == before


def test_a_file_system_without_links_takes_only_a_first_model(tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)
    folder, old, _ = earlier(tmp_path, "shards over more")
    before = contents(folder)
    with pytest.raises(OSError, match="save to an empty folder"):
        write(folder, NEW, 1)
    assert (held(folder), contents(folder)) == (old, before)


def test_the_shards_that_an_index_names_go_and_other_files_stay(tmp_path):
    write(folder := tmp_path / "model", OLD, 3)
    (folder / "parts").mkdir()
    (tmp_path / "shared").mkdir()
    (folder / "linked").symlink_to("../shared")
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    places = ("a.safetensors", "parts/b.safetensors", "linked/c.safetensors")
    moves = dict(zip(sorted(set(index.values())), places, strict=True))
    for shard, place in moves.items():
        (folder / shard).rename(folder / place)
    (folder / INDEX).write_text(json.dumps({"weight_map": {k: moves[x] for k, x in index.items()}}))
    (folder / "adapter_model.safetensors").touch()
    write(folder, NEW, 1)
    kept = {"adapter_model.safetensors", "parts", "linked", "config.json", "model.safetensors"}
    assert contents(folder).keys() == kept
    assert (tmp_path / "shared/c.safetensors").exists()
    (folder / INDEX).write_text("{")
    write(folder, OLD, 1)
    assert contents(folder).keys() == kept


@pytest.mark.parametrize("path", [".", "~/model", "../link", "../link/"])
def test_ways_to_name_the_folder(tmp_path, monkeypatch, path):
    write(tmp_path / "model", OLD, 1)
    (tmp_path / "link").symlink_to("model")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path / "model")
    write(path, NEW, 2)
    assert held(type(tmp_path)(".")) == ("new", 2)
    assert (tmp_path / "link").is_symlink()


@pytest.mark.parametrize("path", ["file", "model.safetensors", "", None, "gs://bucket/model"])
def test_what_is_no_folder(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(ops.ArgumentError, match="folder"):
        write(path, NEW, 1)
    assert contents(tmp_path) == {"file": b""}


def test_permissions_follow_the_umask_or_the_earlier_files(tmp_path):
    def modes():
        return {(path.suffix, stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.iterdir()}

    usual = os.umask(0o027)
    try:
        write(tmp_path, OLD, 1)
        assert modes() == {(".json", 0o640), (".safetensors", 0o640)}
        (tmp_path / "model.safetensors").chmod(0o400)
        write(tmp_path, NEW, 2)
        assert modes() == {(".json", 0o640), (".safetensors", 0o400)}
    finally:
        os.umask(usual)


def test_saves_at_the_same_time_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [tmp_path] * 8, [OLD, NEW] * 4, [2, 3] * 4))
    assert held(tmp_path) in (("old", 2), ("new", 3))
