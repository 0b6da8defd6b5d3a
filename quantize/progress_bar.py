"""A progress bar in the terminal, for work that reports (done, total)."""

import sys
from collections.abc import Callable

from tqdm import tqdm


def terminal_bar() -> Callable[[int, int], None]:
    """It appears after half a second, and goes when the work is done or the function is dropped."""
    layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    bar = tqdm(total=1.0, bar_format=layout, leave=False, delay=0.5, mininterval=0.2 if sys.stderr.isatty() else 5)

    def report(done: int, total: int) -> None:
        if done < total:
            bar.update(done / total - bar.n)
        else:
            bar.close()

    return report
