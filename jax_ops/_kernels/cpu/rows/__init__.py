"""The generated CPU kernel of a row program."""
