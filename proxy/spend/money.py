"""Exact dollars, from the whole nanodollars that the ledger stores."""

from decimal import Decimal


def usd(nanos: int) -> Decimal:
    return Decimal(nanos).scaleb(-9)


def plain_number(amount: Decimal) -> str:
    """The amount as text, without an exponent or trailing zeros."""
    return format(amount.normalize(), "f")
