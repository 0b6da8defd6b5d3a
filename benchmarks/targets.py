"""A measured figure beside its target."""


def _judged(figure: str, relation: str, target: float | None, met: bool) -> str:
    return figure if target is None else f"{figure} [{relation} {target:g}: {'met' if met else 'MISSED'}]"


def at_least(value: float, target: float | None, unit: str = "x", digits: int = 2) -> str:
    return _judged(f"{value:.{digits}f}{unit}", ">=", target, target is None or value >= target)


def at_most(value: float, target: float | None, unit: str = "x", digits: int = 2) -> str:
    return _judged(f"{value:.{digits}f}{unit}", "<=", target, target is None or value <= target)
