"""Reading a jaxpr as a row program."""
