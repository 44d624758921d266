"""The modules that pickles of version 2 name, for `Product` and for the classes that hold one."""

import sys

from jax_ops._chips import call, product, report, target

_MOVED = {"call": call, "product": product, "report": report, "target": target}
sys.modules.update({f"{__name__}.{name}": module for name, module in _MOVED.items()})
