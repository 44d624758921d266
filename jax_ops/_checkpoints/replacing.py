"""Replacing the files of a model in one step, inside a folder that also holds other files.

No system call renames several files, and the folder itself may be a mount point or a working
directory. So for a moment each name is a link to `STAGE/current/name`, and one rename turns
`current` from the earlier files to the new ones. Every step leaves one whole model for any reader.
"""

import contextlib
import os
import shutil
import stat
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from jax_ops._checkpoints.files import (
    CONFIG,
    INDEX,
    SAVE,
    SHARD,
    SINGLE,
    STAGE,
    is_staged,
    listed_files,
)
from jax_ops._errors import ArgumentError, UnsupportedError

# Within the stage: the new files, the earlier ones, links that lead to those, and the switch.
_NEW, _KEPT, _OLD, _CURRENT = "new", "kept", "old", "current"


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder, whose files become the model of `folder` if the block succeeds."""
    if sys.platform == "win32":
        raise UnsupportedError(
            "save_quantized: replacing a model in one step needs POSIX locks and links, which "
            "Windows lacks. Save under WSL 2; loading works here."
        )
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    with _opened(folder) as descriptor:
        # Another save waits. So a stage that is found was left by a process that has died.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        _settle(folder)
        try:
            (folder / STAGE / _NEW).mkdir(parents=True)
            yield folder / STAGE / _NEW
            _commit(folder)
        finally:
            _settle(folder)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(*paths: Path) -> None:
    for path in paths:
        with _opened(path) as descriptor:
            os.fsync(descriptor)


def _earlier(folder: Path) -> set[Path]:
    """The files of the model that the folder holds. An adapter's are no part of it."""
    listed: Collection[Path] = ()
    with contextlib.suppress(ArgumentError):  # a damaged index is replaced like any other
        listed = listed_files(folder).values()
    shards = (x for x in folder.glob("model-[0-9]*") if SHARD.fullmatch(x.name))
    paths = {folder / CONFIG, folder / INDEX, folder / SINGLE, *shards}
    paths.update(x for x in listed if x.suffix == ".safetensors")
    # Whatever lies beyond a link to a folder may belong to other models too.
    return {x for x in paths if os.path.lexists(x) and x.parent.resolve() == x.parent}


def _commit(folder: Path) -> None:
    new, earlier = folder / STAGE / _NEW, _earlier(folder)
    # A reader starts from the index or the one file, so those come last.
    files = sorted(new.iterdir(), key=lambda path: (path.name in (INDEX, SINGLE), path.name))
    usual = (new / CONFIG).stat().st_mode
    for file in files:
        # The library makes private files. A model that was private or shared stays so.
        like = sorted(x for x in earlier if x.suffix == file.suffix and x.is_file())
        file.chmod(stat.S_IMODE(like[0].stat().st_mode if like else usual))
    _flush(*files, new)
    if not earlier and not any(folder.glob("[!.]*.safetensors")):
        # With no model to keep, a file system needs no links.
        for file in files:
            file.replace(folder / file.name)
        return _flush(folder)
    _switch(folder, {x.name for x in (*files, *earlier) if x.parent in (new, folder)})
    for path in earlier:
        if path.parent != folder:
            path.unlink()


def _switch(folder: Path, names: Collection[str]) -> None:
    stage = folder / STAGE

    def link(path: Path, target: str) -> None:
        (stage / "link").symlink_to(target)
        (stage / "link").replace(path)

    (stage / _KEPT).mkdir()
    (stage / _OLD).mkdir()
    try:
        for name in sorted(names):
            if os.path.lexists(path := folder / name):
                os.link(path, stage / _KEPT / name, follow_symlinks=False)
                # A link into the Hugging Face cache is relative to the folder.
                target = Path("..", path.readlink()) if path.is_symlink() else Path(_KEPT, name)
                (stage / _OLD / name).symlink_to(".." / target)
        link(stage / _CURRENT, _OLD)
    except OSError as error:
        error.add_note(
            f"{SAVE}: replacing the model in {folder} safely needs hard and symbolic links. If its "
            "file system or its files' owner allows none, save to an empty folder."
        )
        raise
    _flush(stage / _KEPT, stage / _OLD, stage, folder)
    for name in sorted(names):
        link(folder / name, f"{STAGE}/{_CURRENT}/{name}")
    _flush(folder)
    link(stage / _CURRENT, _NEW)
    _flush(stage)


def _settle(folder: Path) -> None:
    """Put the files that `current` leads to in the place of their links, and remove the stage."""
    stage = folder / STAGE
    if not stage.exists():
        return
    if (stage / _CURRENT).is_symlink():
        source = stage / (_NEW if (stage / _CURRENT).readlink().name == _NEW else _KEPT)
        for path in filter(is_staged, sorted(folder.iterdir())):
            if os.path.lexists(source / path.name):
                (source / path.name).replace(path)
            else:
                path.unlink()
        _flush(folder)
    shutil.rmtree(stage)
