"""The kernel primitive, its routing, and the back ends."""
