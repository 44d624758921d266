"""Reading the work between wide matmuls as score programs."""
