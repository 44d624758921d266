"""The CPU kernel of a score program."""
