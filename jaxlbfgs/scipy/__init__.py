"""SciPy's L-BFGS-B interface, for plain Python objectives. `docs/migrating.md` lists the differences."""

from jaxlbfgs.scipy._interface import fmin_l_bfgs_b, minimize

__all__ = ["fmin_l_bfgs_b", "minimize"]
