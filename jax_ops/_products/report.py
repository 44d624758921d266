"""Which products accept the operator calls of a function."""

from dataclasses import dataclass

from jax_ops._products import check
from jax_ops._products.call import Call
from jax_ops._products.product import Product
from jax_ops._products.text import table


@dataclass(frozen=True, repr=False)
class PortabilityReport:
    """The distinct operator calls of a function against every product. It prints as a table."""

    calls: tuple[Call, ...]

    @property
    def supported(self) -> tuple[Product, ...]:
        """The products that refuse none of the calls."""
        return tuple(product for product in Product if not self.refusals(product))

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
        if not self.calls:
            return "The function calls no jax_ops operator, so there is nothing to check."
        rows = [[str(call), *(_verdict(call, p) for p in Product)] for call in self.calls]
        reasons = [f"- {reason}" for product in Product for reason in self.refusals(product)]
        summary = f"Supported: {', '.join(self.supported) or 'no product'}"
        return "\n".join([table(["Call", *Product], rows), "", summary, *reasons])


def _verdict(call: Call, product: Product) -> str:
    if not check.covered(call):
        return "not covered"
    return "no" if check.refusal(call, product) else "yes"
