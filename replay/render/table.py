"""Tables as plain text in cells, so that the terminal, Markdown and HTML all show the same figures."""

from dataclasses import dataclass

NONE = "-"
WEAK = "*"
WEAK_NOTE = f"{WEAK} weak: fewer than 5 samples lie beyond this percentile"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)  # the others hold figures, which are set right and never cut
    caption: str = ""


def number(value: float | None) -> str:
    """Three significant digits or more, and no exponent."""
    if value is None:
        return NONE
    return f"{value:,.{0 if abs(value) >= 999.95 else 1 if abs(value) >= 99.995 else 2}f}"


def percent(share: float | None) -> str:
    """Never rounds to all or none, since 99.96% is not 100%."""
    if share is None:
        return NONE
    digits = next((d for d in range(1, 7) if round(share * 100, d) not in (0, 100)), 0)
    return f"{share:.{digits}%}"


def change(fraction: float | None) -> str:
    if fraction is None:
        return NONE
    return f"{fraction:+,.0%}" if abs(fraction) >= 0.9995 else f"{fraction:+z.1%}"
