"""The GPU kernel for max, min and absmax."""
