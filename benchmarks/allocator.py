"""Keeping freed memory, without which a large result's time is mostly that of its page faults."""

import os
import sys

from jax_ops._cli.demo import KEEP_MEMORY


def keep_freed_memory():
    """Start this command again with the setting, which glibc reads only when a process starts."""
    if "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": KEEP_MEMORY})
