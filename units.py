"""Sizes as every report and message gives them. Imports no torch."""


def as_size(size: float) -> str:
    for unit, factor, decimals in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 1)):
        if size >= factor:
            return f"{size / factor:,.{decimals}f} {unit}"
    return f"{size:.0f} B"
