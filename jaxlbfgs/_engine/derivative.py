"""The derivative of a solve, from the implicit function theorem.

The loop runs on constants, and a `custom_jvp` identity then gives its result these tangents. With t the data of
the objective, g its gradient in x, H the Hessian of the free variables, w the motion of the variables that
follow a bound, and s the sign of x:

    dx = w - H^-1 (dg/dx w + dg/dt dt + s dl1)        on the free variables, and w on the others
    dvalue = (g + s l1) . w + df/dt dt + |x| . dl1    the envelope theorem
    daux = daux/dx dx + daux/dt dt

The derivative of x is taken one Newton step from the iterate, which removes most of the iterate's error.
`docs/derivatives.md` lists the cases that give NaN.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxlbfgs._engine.linear_maps import Map, motion, push, relabel, solve_symmetric, undefined, zeros_like
from jaxlbfgs._local.hessian import Local, hessian_mode
from jaxlbfgs._local.kinks import find_kink
from jaxlbfgs._local.minimum import find_minimum, has_status
from jaxlbfgs._local.point import Point, resting_point, zero_where
from jaxlbfgs._local.solve import find_nullity, linear_solver
from jaxlbfgs._local.units import with_sound_units
from jaxlbfgs._method import access
from jaxlbfgs._method.box import Box
from jaxlbfgs._method.state import State
from jaxlbfgs._method.status import Status
from jaxlbfgs._problem.objective import evaluate
from jaxlbfgs._problem.result import Result
from jaxlbfgs._tracing.autodiff import call_differentiating, is_inexact, obstacle, replace_some
from jaxlbfgs._tracing.program import Program
from jaxlbfgs._vectors.layout import PyTree
from jaxlbfgs._vectors.leaves import is_traced
from jaxlbfgs._vectors.vector import Vector, each, scalar, select


class Inputs(NamedTuple):
    data: tuple[Any, ...]
    box: Box
    start: Vector  # matters only to a solve that failed, and along a flat direction


class Outputs(NamedTuple):
    x: Vector  # for the rule's own higher derivatives, where any of a family of minima will do
    params: list[jax.Array]
    value: jax.Array
    aux: list[jax.Array]
    others: list[jax.Array]  # everything that has no rule


def _constant(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if is_traced(leaf) else leaf, tree)


def differentiable(solve: Callable[[Program, State], Result], objective: Program, state: State) -> Result:
    """`solve(objective, state)`, with the derivatives of a solution."""
    if not is_traced((objective, state)):
        return solve(objective, state)
    fixed, begun = _constant((objective, state))
    if not is_traced((fixed, begun)):  # As under an eager `jax.grad`.
        # The solve consumes its arrays, but JAX still needs some, and lets equal ones share their memory.
        begun = _copy(begun)
    result = solve(fixed, begun)
    end = result.state

    def has_no_rule(leaf: Any) -> bool:  # The model's matrices are large, and are never read without its gain.
        return is_inexact(leaf) and not (leaf.ndim > 1 and id(leaf) in in_model)

    in_model = {id(leaf) for leaf in access.model_arrays(end)}
    rest = result._grad, replace(end, problem=None, aux=None)  # type: ignore[arg-type]
    aux, others = filter(is_inexact, end.aux.data), filter(has_no_rule, jax.tree.leaves(rest))
    outputs = Outputs(end.x, result._params, result.value, list(aux), list(others))
    outputs = _attach(objective.code, Inputs(objective.data, state.problem.box, state.x), end, outputs)
    grad, rebuilt = replace_some(rest, has_no_rule, outputs.others)
    given = state.problem  # A resumed solve depends on these too, and `params` holds the fixed leaves.
    problem = replace(end.problem, box=given.box, carried=given.carried, given=given.given)
    rebuilt = replace(rebuilt, problem=problem, aux=replace_some(end.aux, is_inexact, outputs.aux))
    return replace(result, _params=outputs.params, _grad=grad, value=outputs.value, state=rebuilt)


_copy = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attach(code: Any, inputs: Inputs, end: State, outputs: Outputs) -> Outputs:
    return outputs


@functools.partial(_attach.defjvp, symbolic_zeros=True)
def _attach_jvp(code: Any, primals: tuple[Inputs, State, Outputs], tangents: Any) -> tuple[Outputs, Outputs]:
    inputs, end, _ = primals
    outputs = _attach(code, *primals)  # Through the rule again, so that the tangents can be differentiated.

    def varies(tangent: Any) -> bool:
        return not isinstance(tangent, SymbolicZero) and is_inexact(tangent)

    def zeros(block: Any) -> Any:
        return np.zeros(block.shape, block.dtype)

    def whole(tangent: Vector | None) -> Vector | None:
        if tangent is None or not any(map(varies, tangent.blocks)):
            return None
        return each(lambda block: block if varies(block) else zeros(block), tangent)

    data, box, start = tangents[0]
    change = Inputs(tuple(d if varies(d) else None for d in data), Box(*map(whole, box)), whole(start))  # type: ignore[arg-type]
    return outputs, call_differentiating(_tangents, Program(code, inputs.data), inputs.box, end, outputs, change)


def _tangents(objective: Program, box: Box, end: State, outputs: Outputs, change: Inputs) -> Outputs:
    """`change` has None for each tangent that is zero. Of the arguments, only `end` does not vary."""
    end, constant = lax.stop_gradient(end), _constant(objective)
    mode, moved = hessian_mode(constant, end.x), motion(change)
    local, iterate = Local.of(constant, end, mode), Point.of(end.problem.box, resting_point(end), end.g)
    smooth = ~find_kink(local, iterate, access.summary(end).value, ~has_status(end, Status.GTOL_REACHED)).found

    by_differences, local = replace(local, exact=None), with_sound_units(local, iterate)
    minimum = find_minimum(local)
    point, solved = minimum.point, minimum.accurate & smooth
    x, solve = outputs.x + (point.x - end.x), linear_solver(local, point, minimum, like_x=True)

    def solve_or_nan(b: Vector) -> Vector:
        u, trusted = solve(select(solved, b, b.full(0)))
        return select(trusted, u, u.full(jnp.nan))

    def mark_undetermined(both: tuple[Vector, jax.Array]) -> tuple[Vector, jax.Array]:
        flat = find_nullity(local, point, solve, solved).undetermined
        return each(lambda flat, d: jnp.where(flat & (both[1] != 0), jnp.nan, d), flat, both[0]), both[1]

    # Reverse mode learns from its own solve whether a flat direction matters, and passes the NaN on to every input.
    # Forward mode cannot know, so it marks each variable that has a share in one.
    partials, varying = _Partials(objective, local, point, change), Local.of(objective, end, mode)
    alarm = relabel(moved.astype(x.dtype), jnp.zeros_like, lambda cotangent: cotangent * 0)
    dx = -solve_symmetric(lambda v: varying.hessian(point, x)(v), partials.force(x) + alarm, solve_or_nan)
    dx = dx if partials.w is None else dx + partials.w
    marked = relabel((dx, moved), mark_undetermined, lambda cotangent: cotangent)[0]
    tangents = dx, end.problem.layout.unpack(marked), partials.aux(outputs.x, marked, outputs.aux)
    dx, params, aux = jax.tree.map(jnp.add, tangents, undefined(moved, tangents, ~solved))

    # The value's derivative needs no second derivative of the objective, so its point is measured by differences.
    value = _Partials(objective, by_differences, iterate, change).value(outputs.x, box.l1).astype(outputs.value.dtype)
    untested = ~has_status(end, Status.CONVERGED) & ~has_status(end, Status.GTOL_REACHED)
    accurate = find_minimum(with_sound_units(by_differences, iterate, untested), refine=False).accurate
    value += undefined(moved, value, ~(accurate & smooth))
    return Outputs(dx, params, value, aux, undefined(moved, outputs.others))


def _dot(v: Vector, tangent: Vector) -> jax.Array:
    """As `Vector.dot`, whose fastest form JAX cannot transpose."""
    return sum((scalar(block.sum()) for block in (v * tangent).blocks), scalar(0))


class _Partials:
    """The partial derivatives along one change of the inputs, with the variables held that `point` holds.

    The methods take the point again as `x`, which varies under a higher derivative.
    """

    def __init__(self, objective: Program, local: Local, point: Point, change: Inputs):
        self.objective, self.local, self.point, self.dl1 = objective, local, point, change.box.l1
        self.dt = {i: tangent for i, tangent in enumerate(change.data) if tangent is not None}
        self.t = {i: objective.data[i] for i in self.dt}
        self.sign = each(jnp.sign, point.x)
        sides = zip(point.active_bounds(local.box), (change.box.lower, change.box.upper), strict=True)
        moves = [each(lambda mask, d: jnp.where(mask, d, 0), mask, d) for mask, d in sides if d is not None]
        self.w = functools.reduce(Vector.__add__, moves) if moves else None

    def _with(self, t: dict[int, Any]) -> Program:
        return replace(self.objective, data=tuple(t.get(i, old) for i, old in enumerate(self.objective.data)))

    def _data_slope(self, x: Vector, dt: dict[int, Any]) -> jax.Array:
        return push(lambda t: self._with(t)(x).value, self.t, dt)

    def value(self, x: Vector, l1: Vector | None) -> jax.Array:
        total = scalar(self._data_slope(x, self.dt) if self.dt else 0)
        if self.dl1 is not None:
            total += _dot(x * self.sign, self.dl1)
        if self.w is not None:
            slope, inward = evaluate(self.objective, x).g, self.point.inward(self.local.box)
            if l1 is not None:  # A bound at zero moves into the box.
                slope += each(lambda sign, inward: jnp.where(sign == 0, inward, sign), self.sign, inward) * l1
            total += _dot(each(lambda inward, slope: jnp.where(inward == 0, 0, slope), inward, slope), self.w)
        return total

    def force(self, x: Vector) -> Vector:
        """The change of the free variables' gradient, if they stayed where they are."""
        force = x.full(0) if self.dl1 is None else self.sign * self.dl1
        if self.dt or self.w is not None:
            nudged = x + self.local.nudge(self.point)
            primal = None if self.w is None else nudged, self.t

            def gradient(moved: tuple[Vector | None, dict[int, Any]]) -> Vector:
                return evaluate(self._with(moved[1]), moved[0] or nudged).g

            force += push(gradient, primal, (self.w, self.dt), lambda: self._transposed_force(x))
        return zero_where(self.point.held, force)

    def _transposed_force(self, x: Vector) -> Map:
        """Mixed derivatives commute, so the transpose is the change along x of the gradient in the inputs."""

        @jax.jit
        def slopes(x: Vector) -> PyTree:
            value = self.objective.output_shapes().value
            pull = jax.linear_transpose(lambda dt: self._data_slope(x, dt), zeros_like(self.t))
            in_data = pull(jnp.ones((), value.dtype))[0] if self.t else {}
            return None if self.w is None else evaluate(self.objective, x).g, in_data

        def exact(v: Vector) -> PyTree:
            return jax.jvp(slopes, (x,), (v,))[1]

        if self.local.exact is not None and obstacle(exact, x) is None:
            return exact
        return self.local.differences(slopes, x)

    def aux(self, x: Vector, dx: Vector, like: list[jax.Array]) -> list[jax.Array]:
        def aux(moved: tuple[Vector, dict[int, Any]]) -> list[jax.Array]:
            return list(filter(is_inexact, self._with(moved[1])(moved[0]).aux.data))

        return push(aux, (x, self.t), (dx, self.dt)) if like else []
