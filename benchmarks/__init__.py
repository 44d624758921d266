"""Benchmarks. They use the references in tests/support."""
