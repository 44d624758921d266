"""Reading reductions over all pairs as pair programs."""
