"""Steps and values, the row program, and what is known of each primitive."""
