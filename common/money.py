"""Amounts are integer nano-dollars, so that sums are exact."""

from decimal import Decimal

NANO_PER_USD = 10**9


def to_nano(usd: Decimal) -> int:
    return round(usd * NANO_PER_USD)


def to_usd(nano_usd: int) -> float:
    return nano_usd / NANO_PER_USD


def format_usd(nano_usd: float) -> str:
    """Format with two decimal places, or up to four for an amount under 1 USD."""
    usd = nano_usd / NANO_PER_USD
    return f"${usd:,.2f}" if usd >= 1 or round(usd, 4) == round(usd, 2) else f"${usd:.4f}".rstrip("0")


def format_amount(amount_usd: float) -> str:
    return format_usd(amount_usd * NANO_PER_USD)
