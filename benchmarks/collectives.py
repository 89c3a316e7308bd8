"""Read from a compiled program what its devices exchange in one iteration."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(?:-start)?\((.*)")


class Collective(NamedTuple):
    kind: str
    bytes: int  # of its result, on each device
    in_loop: bool
    check: bool  # in the branch that only the first evaluation and the check take


def collectives(compiled) -> list[Collective]:
    """All those of a `jax.stages.Compiled`, however deep in loops and branches."""
    found = {name: (entry, text) for entry, name, text in _COMPUTATION.findall(compiled.as_text())}

    def visit(name: str, loops: int, branches: int) -> list[Collective]:
        seen = []
        for line in found[name][1].splitlines():
            if match := _COLLECTIVE.search(line):
                shapes = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", match[1])
                size = sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in shapes)
                check = "/check/" in match[3] and loops + branches > 1
                seen.append(Collective(match[2], size, loops > 0, check))
            for callee in set(re.findall(r"%([\w.\-]+)", line)) & found.keys():
                seen += visit(callee, loops + (" while(" in line), branches + (" conditional(" in line))
        return seen

    return visit(next(name for name, (entry, _) in found.items() if entry), 0, 0)


def per_iteration(compiled) -> list[Collective]:
    """Those that an ordinary trip of the solver's loop can run, the objective's included."""
    return [one for one in collectives(compiled) if one.in_loop and not one.check]
