"""Print what each Ascend product accepts."""

from jax_ops._chips.text import product_tables


def main() -> int:
    print(product_tables())
    return 0
