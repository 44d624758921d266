"""The generated kernel of a pair program."""
