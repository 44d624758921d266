"""The generated CPU kernel of the quantised product."""
