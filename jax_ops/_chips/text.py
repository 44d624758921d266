"""The product tables as Markdown."""

import re
from collections.abc import Iterable, Sequence

from jax_ops._chips import tables
from jax_ops._chips.product import Product


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table whose columns also line up as plain text."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def product_tables() -> str:
    """Everything that the checks know."""
    sections = {
        "Families": table(
            ["Family", "Name in the manuals", "SoC names"],
            ([product, product.manual_name, " ".join(product.socs)] for product in Product),
        ),
        "Dtypes by product": _dtypes_by_product(),
        "Where the dtypes come from": table(
            ["Operators", "Products", "Rule", "Source"],
            [*map(_row, tables.ROWS), *map(_gap, tables.GAPS)],
        ),
        "Limits": table(["Operators", "Products", "Needs", "Source"], map(_limit, tables.LIMITS)),
        "Cautions": table(
            ["Operators", "Products", "Where the manuals disagree"],
            ([*_scope(c.operators, c.products), c.says] for c in tables.CAUTIONS),
        ),
    }
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items())


def _dtypes_by_product() -> str:
    # Products that take the same dtypes everywhere share a column.
    columns: dict[tuple[str, ...], list[Product]] = {}
    for product in Product:
        cells = tuple(_short(tables.dtypes(name, product)) or "no" for name in tables.OPERATORS)
        columns.setdefault(cells, []).append(product)
    names = [tables.VENDOR_NAMES[name] for name in tables.OPERATORS]
    return table(
        ["Operator", "Vendor's name", *map(", ".join, columns.values())],
        zip(tables.OPERATORS, names, *columns, strict=True),
    )


def _row(row: tables.Row) -> list[str]:
    return [*_scope(row.operators, tables.ALL), f"takes {_short(row.dtypes)}", row.source]


def _gap(gap: tables.Gap) -> list[str]:
    rule = f"lacks {_short(gap.dtypes)}" if gap.dtypes else "lacks the operation"
    return [*_scope(gap.operators, gap.products), rule, gap.source]


def _limit(limit: tables.Limit) -> list[str]:
    return [*_scope(limit.operators, limit.products), limit.needs, limit.source]


def _scope(operators: Sequence[str], products: Sequence[Product]) -> tuple[str, str]:
    others = [name for name in tables.OPERATORS if name not in operators]
    names = f"all but {', '.join(others)}" if len(others) < len(operators) else ", ".join(operators)
    return names, "all" if products == tables.ALL else ", ".join(products)


def _short(dtypes: Iterable[str]) -> str:
    """`f16 bf16 u8 f32>f16`."""
    text = " ".join(dtype.replace(" to ", ">") for dtype in dtypes)
    return re.sub(r"(?<=f)loat|(?<=u)int|(?<=\bi)nt", "", text)
