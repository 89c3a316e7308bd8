"""The derivative of a solve, from the implicit function theorem.

The loop runs on constants, and a `custom_jvp` identity then gives its result these tangents. With t the data of
the objective, g its gradient in x, H the Hessian of the free variables, w the motion of the variables that
follow a bound, and s the sign of x:

    dx = w - H^-1 (dg/dx w + dg/dt dt + s dl1)        on the free variables, and w on the others
    dvalue = (g + s l1) . w + df/dt dt + |x| . dl1    the envelope theorem
    daux = daux/dx dx + daux/dt dt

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
from jaxlbfgs._local.hessian import by_differences, zero_where
from jaxlbfgs._local.newton import Newton, Solution, Walls
from jaxlbfgs._local.stationary import at_kink, ended_well, solve_if_stationary, stopped_short
from jaxlbfgs._method import access
from jaxlbfgs._method.box import Box
from jaxlbfgs._method.state import State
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
    if not is_traced((fixed, begun)):  # As under an eager `jax.grad`. The solve consumes arrays that JAX still needs.
        begun = jax.tree.map(lambda old, new: _copy(new) if is_traced(old) else new, state, begun)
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
    problem = replace(end.problem, box=state.problem.box)  # A resumed solve depends on these bounds too.
    rebuilt = replace(rebuilt, problem=problem, aux=replace_some(end.aux, is_inexact, outputs.aux))
    return replace(result, _params=outputs.params, _grad=grad, value=outputs.value, state=rebuilt)


_copy = jax.jit(jnp.copy)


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
    end = lax.stop_gradient(end)
    newton = Newton(_constant(objective), end, like_x=True)
    point = _Point(objective, outputs.x, box, newton, change)
    solved = ended_well(end) & ~at_kink(newton)

    @jax.jit
    def attempt(b: Vector) -> Solution:
        return solve_if_stationary(newton, select(solved, b, b.full(0)))

    def solve(b: Vector) -> Vector:
        u, trusted = attempt(b)
        return select(trusted, u, u.full(jnp.nan))

    def mark_undetermined(both: tuple[Vector, jax.Array]) -> tuple[Vector, jax.Array]:
        flat = newton.undetermined(attempt, solved)[0]
        return each(lambda flat, d: jnp.where(flat & (both[1] != 0), jnp.nan, d), flat, both[0]), both[1]

    # Reverse mode learns from its own solve whether a flat direction matters, and passes the NaN on to every input.
    # Forward mode cannot know, so it marks each variable that has a share in one.
    moved, hessian = motion(change), newton.hessian._replace(objective=objective)
    alarm = relabel(moved.astype(outputs.x.dtype), jnp.zeros_like, lambda cotangent: cotangent * 0)
    dx = -solve_symmetric(lambda v: hessian.at(outputs.x)(v), point.force() + alarm, solve)
    dx = dx if point.w is None else dx + point.w
    marked = relabel((dx, moved), mark_undetermined, lambda cotangent: cotangent)[0]
    tangents = dx, end.problem.layout.unpack(marked), point.aux(marked, outputs.aux)
    dx, params, aux = jax.tree.map(jnp.add, tangents, undefined(moved, tangents, ~solved))

    value = point.value().astype(outputs.value.dtype)
    value += undefined(moved, value, ~solved | stopped_short(newton))
    return Outputs(dx, params, value, aux, undefined(moved, outputs.others))


class _Point:
    """The partial derivatives at the solution x, along one change of the inputs."""

    def __init__(self, objective: Program, x: Vector, box: Box, newton: Newton, change: Inputs):
        self.objective, self.x, self.l1, self.newton, self.dl1 = objective, x, box.l1, newton, change.box.l1
        self.dt = {i: tangent for i, tangent in enumerate(change.data) if tangent is not None}
        self.t = {i: objective.data[i] for i in self.dt}
        self.w = _wall_motion(newton.walls, change.box)
        self.sign = each(jnp.sign, newton.state.x)

    def _with(self, t: dict[int, Any]) -> Program:
        return replace(self.objective, data=tuple(t.get(i, old) for i, old in enumerate(self.objective.data)))

    def _data_slope(self, x: Vector, dt: dict[int, Any]) -> jax.Array:
        return push(lambda t: self._with(t)(x).value, self.t, dt)

    def value(self) -> jax.Array:
        total = scalar(self._data_slope(self.x, self.dt) if self.dt else 0)
        if self.dl1 is not None:
            total += (self.x * self.sign).dot(self.dl1)
        if self.w is not None and (walls := self.newton.walls) is not None:
            slope = evaluate(self.objective, self.x).g
            if self.l1 is not None:  # A bound at zero moves into the box.
                inward = walls.inward(slope.dtype)
                slope += each(lambda sign, inward: jnp.where(sign == 0, inward, sign), self.sign, inward) * self.l1
            total += each(lambda a, b, slope: jnp.where(a | b, slope, 0), walls.below, walls.above, slope).dot(self.w)
        return total

    def force(self) -> Vector:
        """The change of the free variables' gradient, if they stayed where they are."""
        force = self.x.full(0) if self.dl1 is None else self.sign * self.dl1
        if self.dt or self.w is not None:
            x = self.x + self.newton.hessian.nudge
            primal = None if self.w is None else x, self.t

            def gradient(moved: tuple[Vector | None, dict[int, Any]]) -> Vector:
                return evaluate(self._with(moved[1]), moved[0] or x).g

            force += push(gradient, primal, (self.w, self.dt), self._transposed_force)
        return zero_where(self.newton.walled, force)

    def _transposed_force(self) -> Map:
        """Mixed derivatives commute, so the transpose is the change along x of the gradient in the inputs."""

        @jax.jit
        def slopes(x: Vector) -> PyTree:
            value = self.objective.output_shapes().value
            pull = jax.linear_transpose(lambda dt: self._data_slope(x, dt), zeros_like(self.t))
            in_data = pull(jnp.ones((), value.dtype))[0] if self.t else {}
            return None if self.w is None else evaluate(self.objective, x).g, in_data

        def exact(v: Vector) -> PyTree:
            return jax.jvp(slopes, (self.x,), (v,))[1]

        if not isinstance(self.newton.hessian.mode, Exception) and obstacle(exact, self.x) is None:
            return exact
        return by_differences(slopes, self.x, self.newton.state)

    def aux(self, dx: Vector, like: list[jax.Array]) -> list[jax.Array]:
        def aux(moved: tuple[Vector, dict[int, Any]]) -> list[jax.Array]:
            return list(filter(is_inexact, self._with(moved[1])(moved[0]).aux.data))

        return push(aux, (self.x, self.t), (dx, self.dt)) if like else []


def _wall_motion(walls: Walls | None, change: Box) -> Vector | None:
    if walls is None:
        return None
    sides = ((walls.below, change.lower), (walls.above, change.upper))
    moves = [each(lambda mask, d: jnp.where(mask, d, 0), mask, d) for mask, d in sides if d is not None]
    return functools.reduce(Vector.__add__, moves) if moves else None
