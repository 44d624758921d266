"""Making values that are too large to store in loops over blocks of their rows."""
