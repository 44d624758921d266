"""The public operators: each checks its arguments, then computes or binds a kernel job."""
