"""The operators beside their peers and the memory floor. `make bench` runs this package."""
