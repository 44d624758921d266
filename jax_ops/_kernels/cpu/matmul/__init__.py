"""The generated CPU kernel of `quantized_matmul`."""
