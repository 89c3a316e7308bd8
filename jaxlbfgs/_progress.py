"""The progress bar."""

from typing import Any, Self

import numpy as np

from jaxlbfgs._status import Status


class Bar:
    """A tqdm bar with a few figures beside it: text in a terminal, a widget in a notebook."""

    def __init__(self, total: int | None, unit: str):
        from tqdm.auto import tqdm  # Importing it takes a while, and in a notebook it looks for widgets.

        # With `miniters=0`, the figures are redrawn even while the count stands still.
        self._tqdm = tqdm(desc="jaxlbfgs", total=total, unit=unit, miniters=0, smoothing=0, dynamic_ncols=True)

    def show(self, count: int, figures: str) -> None:
        """Move the bar to `count`. It is redrawn at most ten times a second."""
        self._tqdm.set_postfix_str(figures, refresh=False)
        self._tqdm.update(count - self._tqdm.n)

    def show_solves(self, status: Any, value: Any) -> None:
        """Count the solves of a batch that have ended, beside the lowest value in it."""
        lowest = np.fmin.reduce(np.ravel(value), initial=np.inf)
        self.show(int(np.count_nonzero(np.asarray(status) != Status.RUNNING)), f"lowest={lowest:.9g}")

    def close(self) -> None:
        self._tqdm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
