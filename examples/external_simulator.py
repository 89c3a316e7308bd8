"""Fit a simulator that runs as another program, and that sometimes fails, with `init`, `ask` and `tell`.

The simulator steps a damped spring with explicit Euler, and prints the misfit to some measurements with its
gradient. Like many real ones it is only conditionally stable: with too little damping for the stiffness, it
exits with an error. Telling the solver NaN there makes it step back. Run: python examples/external_simulator.py
"""

import json
import math
import subprocess
import sys

import numpy as np

import jaxlbfgs

# Any executable would do. This one reads the parameters from its standard input and writes JSON.
SIMULATOR = """
import json, sys

def simulate(stiffness, damping, dt=0.05):
    if damping.real < stiffness.real * dt:
        sys.exit("unstable: the time step is too long for this damping")
    position, velocity = 1.0, 0.0
    for _ in range(60):
        position, velocity = position + dt * velocity, velocity - dt * (stiffness * position + damping * velocity)
        yield position

def misfit(params):
    return sum((a - b) ** 2 for a, b in zip(simulate(**params), simulate(stiffness=9.0, damping=0.6)))

params = json.load(sys.stdin)
# A tiny imaginary step gives each derivative to full precision.
grad = {name: misfit(params | {name: value + 1e-30j}).imag / 1e-30 for name, value in params.items()}
json.dump({"value": misfit(params), "grad": grad}, sys.stdout)
"""


def simulate(params: dict) -> tuple[float, dict | None]:
    """The misfit and its gradient, or NaN and None if the simulator fails or hangs."""
    request = json.dumps({name: float(value) for name, value in params.items()})
    command = [sys.executable, "-I", "-S", "-c", SIMULATOR]
    try:
        process = subprocess.run(command, input=request, capture_output=True, text=True, check=True, timeout=60)
    except subprocess.SubprocessError as error:
        print(f"failed at {request}: {str(error.stderr).strip()}")
        return math.nan, None
    reply = json.loads(process.stdout)
    return reply["value"], reply["grad"]


def main() -> jaxlbfgs.Result:
    state = jaxlbfgs.init({"stiffness": np.array(6.0), "damping": np.array(3.0)}, bounds=(0, None))
    while not state.done:
        value, grad = simulate(jaxlbfgs.ask(state))
        state = jaxlbfgs.tell(state, value, grad, donate=True)
    result = state.result()
    print(result)
    return result


if __name__ == "__main__":
    main()
