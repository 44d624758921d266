"""`python -m jax_ops demo | info | products`."""

import argparse
import sys

from jax_ops._cli import demo, info, products

COMMANDS = {"demo": demo, "info": info, "products": products}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m jax_ops")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        commands.add_parser(name, help=module.__doc__, description=module.__doc__)
    return COMMANDS[parser.parse_args().command].main()


if __name__ == "__main__":
    sys.exit(main())
