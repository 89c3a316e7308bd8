"""The progress bar."""

import warnings
from typing import Any

import numpy as np


class Bar:
    """A tqdm bar with a few figures beside it: text in a terminal, a widget in a notebook."""

    def __init__(self, total: int | None, unit: str):
        # Importing it takes a while. In a notebook without widgets it warns, though its text bar works there.
        with warnings.catch_warnings(action="ignore"):
            from tqdm.auto import tqdm

        # With `miniters=0`, the figures are redrawn even while the count stands still.
        self._tqdm = tqdm(desc="jaxlbfgs", total=total, unit=unit, miniters=0, smoothing=0, dynamic_ncols=True)

    def show(self, count: int, figures: str) -> None:
        """Move the bar to `count`. It is redrawn at most ten times a second."""
        self._tqdm.set_postfix_str(figures, refresh=False)
        self._tqdm.update(count - self._tqdm.n)

    def show_solves(self, ended: Any, value: Any, gradient_norm: Any = None) -> None:
        """Count the solves of a batch that have ended, beside its lowest value and its largest gradient."""
        figures = f"lowest={np.fmin.reduce(np.ravel(value), initial=np.inf):.9g}"
        if gradient_norm is not None:
            figures += f", gradient<={np.fmax.reduce(np.ravel(gradient_norm), initial=0):.2g}"
        self.show(int(ended), figures)

    def close(self) -> None:
        self._tqdm.close()
