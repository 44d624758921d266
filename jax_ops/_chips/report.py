"""Which products accept the operator calls of a function."""

import dataclasses

from jax_ops._chips import check
from jax_ops._chips.call import Call
from jax_ops._chips.product import Product
from jax_ops._chips.text import table

_SCOPE = "This is about aclnnMaxV2 and ATB Elewise only, not the vendor's other operators."


@dataclasses.dataclass(frozen=True, repr=False)
class PortabilityReport:
    """The distinct operator calls of a function against `products`. It prints as a table.

    `unchecked` names the `jnp` primitives outside the operators that no table was asked about.
    `products` are all of them, unless the report comes from `for_product`.
    """

    calls: tuple[Call, ...]
    unchecked: tuple[str, ...] = ()
    products: tuple[Product, ...] = tuple(Product)

    def for_product(self, product: Product | str) -> "PortabilityReport":
        """The report with only one product's column, verdict, refusals and cautions.

        Args:
            product: A `Product`, or a family, manual or SoC name in any case.

        >>> report = portability(sin, jnp.ones(4, "bfloat16"))
        >>> print(report.for_product("Ascend910B4"))
        | Call             | A2  |
        | ---------------- | --- |
        | sin(bfloat16[4]) | yes |
        <BLANKLINE>
        Supported: A2
        This is about aclnnMaxV2 and ATB Elewise only, not the vendor's other operators.
        """
        return dataclasses.replace(self, products=(Product(product),))

    @property
    def supported(self) -> tuple[Product, ...]:
        """The `products` that refuse no call. It says nothing of `unchecked` and `not_covered`."""
        return tuple(product for product in self.products if not self.refusals(product))

    @property
    def not_covered(self) -> tuple[Call, ...]:
        """The calls of operators that have no table, about which the report knows nothing."""
        return tuple(call for call in self.calls if not check.covered(call))

    def refusals(self, product: Product | str) -> list[str]:
        """A sentence for each call that `product` refuses."""
        family = Product(product)
        found = ((call, check.refusal(call, family)) for call in self.calls)
        return [f"{call}: {family} {refusal}." for call, refusal in found if refusal]

    def __repr__(self) -> str:
        distinct = dict.fromkeys(dataclasses.replace(call, source=None) for call in self.calls)
        rows = [[str(call), *(_verdict(call, p) for p in self.products)] for call in distinct]
        lines = [table(["Call", *self.products], rows), ""] if rows else []
        lines.append(self._summary())
        lines += (f"- {reason}" for p in self.products for reason in self.refusals(p))
        for call in distinct:
            cautions = dict.fromkeys(c for p in self.products for c in check.cautions(call, p))
            lines += (f"Caution: {call}: {caution.says}." for caution in cautions)
        if operators := sorted({call.operator for call in self.not_covered}):
            lines.append(f"Not checked, as they have no table: {', '.join(operators)}")
        if self.unchecked:
            lines.append(f"Not checked, in plain jnp: {', '.join(self.unchecked)}")
        return "\n".join([*lines, _SCOPE])

    def _summary(self) -> str:
        if len(self.calls) == len(self.not_covered):
            return "No verdict: the function calls no jax_ops operator that has a table."
        if len(self.products) == 1 and not self.supported:  # whatever else went unchecked
            return f"Not supported: {self.products[0]}"
        is_whole = not (self.unchecked or self.not_covered)
        title = "Supported" if is_whole else "Only a part was checked. That part runs on"
        return f"{title}: {', '.join(self.supported) or 'no product'}"


def _verdict(call: Call, product: Product) -> str:
    if not check.covered(call):
        return "not covered"
    if check.refusal(call, product):
        return "no"
    return "caution" if check.cautions(call, product) else "yes"
