"""The oracle and the programs that the benchmarks and the tests both hold the package to."""
