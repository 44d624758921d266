"""Attention, large losses and searches, whose scores are a product. `make products` runs this."""
