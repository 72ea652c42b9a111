"""The figures that can be read from AMD assembly."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

_GLOBAL_LOAD = re.compile(r"(?:global|buffer|flat)_load_(?:lds_)?(\w+)")
_LOAD_BITS = {"dwordx4": 128, "b128": 128, "dwordx3": 96, "b96": 96, "dwordx2": 64, "b64": 64, "dword": 32, "b32": 32}
_LOAD_WAIT = re.compile(r"vmcnt\((\d+)\)|s_wait_loadcnt\w* (0x[0-9a-f]+)")
_MOST_IN_FLIGHT = 63  # The largest value of the hardware's counter.
# The first pattern that matches gives an instruction's kind.
_KINDS = {
    "matrix": r"v_(mfma|wmma)",
    "lds_reads": r"ds_(read|load)",
    "lds_writes": r"ds_(write|store)",
    "loads": r"(global|buffer)_load",
    "valu": r"v_",
    "waits": r"s_wait",
    "barriers": r"s_barrier(?!_wait)",
    "branches": r"s_c?branch",
}


def instructions_of(assembly: str) -> list[str]:
    """With the labels, and without comments and directives."""
    lines = (line.split(";")[0].strip() for line in assembly.splitlines())
    return [line for line in lines if re.fullmatch(r"\.L\w+:|[a-z]+_\w+( .*)?", line)]


def successors_of(lines: list[str]) -> list[list[int]]:
    labels = {line.removesuffix(":"): position for position, line in enumerate(lines) if line.endswith(":")}
    return [
        ([labels[line.split()[-1]]] if re.match(_KINDS["branches"], line) else [])
        + [position + 1] * (position + 1 < len(lines) and not line.startswith(("s_branch", "s_endpgm")))
        for position, line in enumerate(lines)
    ]


def main_loop(assembly: str) -> list[str]:
    """The shortest of the innermost loops with the most matrix instructions, with all its paths."""
    lines = instructions_of(assembly)
    matrix = {position for position, line in enumerate(lines) if re.match(_KINDS["matrix"], line)}
    loops = [loop for loop in _loops(successors_of(lines)) if loop & matrix]
    innermost = [loop for loop in loops if not any(other < loop for other in loops)]
    chosen = max(innermost, key=lambda loop: (len(loop & matrix), -len(loop)), default=set[int]())
    return [lines[position] for position in sorted(chosen)]


def _loops(successors: list[list[int]]) -> list[set[int]]:
    """Each is a header, and all that leads back to it without passing it."""
    predecessors, latches, seen = defaultdict(list), defaultdict(list), set[int]()
    for position, following in enumerate(successors):
        for each in following:
            predecessors[each].append(position)
    for entry in range(len(successors)):
        path = {} if entry in seen else {entry: iter(successors[entry])}  # A depth-first search, without recursion.
        seen.add(entry)
        while path:
            if (each := next(path[last := next(reversed(path))], -1)) < 0:
                del path[last]
            elif each in path:
                latches[each].append(last)
            elif each not in seen:
                seen.add(each)
                path[each] = iter(successors[each])
    loops = []
    for header, pending in latches.items():
        loops.append(loop := {header})
        while pending:
            if (position := pending.pop()) not in loop:
                loop.add(position)
                pending += predecessors[position]
    return loops


def main_loop_figures(assembly: str) -> dict[str, int]:
    """One wave's instructions in a step."""
    kinds = Counter(next((x for x in _KINDS if re.match(_KINDS[x], line)), "") for line in main_loop(assembly))
    return {f"step_{kind}": kinds[kind] for kind in _KINDS} if kinds else {}


def amdgcn_figures(assembly: str) -> dict[str, int]:
    def metadata(field: str) -> int:
        return sum(map(int, re.findall(rf"\.{field}:\s+(\d+)", assembly)))

    lines = instructions_of(assembly)
    figures = {"spilled_registers": metadata("[sv]gpr_spill_count")}
    figures["scratch_bytes"] = metadata("private_segment_fixed_size")
    if kinds := [load[1] for load in map(_GLOBAL_LOAD.match, lines) if load]:
        figures["global_load_bits"] = min(
            _LOAD_BITS.get(kind, 8 if re.search("byte|8", kind) else 16) for kind in kinds
        )
    in_flight = _loads_in_flight(lines)
    if counts := [count for position, count in in_flight.items() if lines[position].startswith(("v_mfma", "v_wmma"))]:
        figures["loads_ahead"] = min(counts)
    return figures


def _loads_in_flight(lines: list[str]) -> dict[int, int]:
    """At each line, the most global loads that any path has issued and not waited for.

    That is the steady state of a pipelined loop, whose last trip branches around its loads.
    """
    successors, in_flight, pending = successors_of(lines), dict[int, int](), [(0, 0)]
    pending += [(position + 1, 0) for position, line in enumerate(lines[:-1]) if line == "s_endpgm"]  # Later kernels.
    while pending:
        position, count = pending.pop()
        if in_flight.get(position, -1) >= count:
            continue
        in_flight[position], line = count, lines[position]
        if _GLOBAL_LOAD.match(line):
            count = min(count + 1, _MOST_IN_FLIGHT)
        elif wait := _LOAD_WAIT.search(line):
            # A wait on two counters has that of the loads in its high byte.
            count = min(count, int(wait[1] or wait[2], 0) >> 8 * ("_dscnt" in line))
        pending += [(each, count) for each in successors[position]]
    return in_flight
