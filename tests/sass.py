"""Reads a compiled kernel's machine code."""

import re
import subprocess
import tempfile
from typing import NamedTuple


class Instruction(NamedTuple):
    address: int
    conditional: bool
    name: str
    operands: str


def _dump(image, flag):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True)


def spilled_bytes(image):
    return int(re.search(r"STACK:(\d+)", _dump(image, "-res-usage"))[1])


def instructions(image):
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([A-Z][\w.]*)\s*(.*?)\s*;", _dump(image, "-sass"))
    return [Instruction(int(address, 16), bool(guard), name, operands) for address, guard, name, operands in lines]


def spills_in_loops(code):
    """Uses of the stack within an innermost loop of matrix products."""
    jumps = (line for line in code if line.name.startswith("BRA"))
    spans = [(int(re.findall(r"0x[0-9a-f]+", line.operands)[-1], 16), line.address) for line in jumps]
    faults = set()
    for product in (line for line in code if re.match("[HIQ]G?MMA", line.name)):
        around = [span for span in spans if span[0] <= product.address <= span[1]]
        first, last = min(around, key=lambda span: span[1] - span[0], default=(0, 0))
        if last - first < 16 * 400:  # a longer one is over tiles, or is the way back from a wait
            faults |= {line for line in code if first <= line.address <= last and line.name[:3] in ("LDL", "STL")}
    return faults


def overlapped_wgmma(code):
    """Whether the assembler lets products run in groups. When it cannot prove that safe, it waits after each."""
    products = [line for line in code if line.name[1:].startswith("GMMA")]
    return any("gsb0" not in line.operands for line in products)


def writes_to_operands_in_flight(code):
    """Instructions that, on some path, overwrite weights which an unfinished `wgmma` may still read."""
    index_at = {line.address: index for index, line in enumerate(code)}
    faults, seen, frontier = set(), set(), [(0, (frozenset(),))]
    while frontier:
        index, groups = state = frontier.pop()
        if state in seen:
            continue
        seen.add(state)
        line = code[index]
        if line.name[1:].startswith("GMMA"):
            first = int(re.findall(r"\bR(\d+)", line.operands)[1])
            groups = (*groups[:-1], groups[-1] | set(range(first, first + 4)))
            groups += (frozenset(),) * ("gsb0" in line.operands)
        elif line.name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(line.operands.split()[-1], 16) :]
        elif target := re.match(r"(?:P\w+, )?R(\d+)\b", line.operands):
            count = 4 if ".128" in line.name else 2 if re.search(r"\.64|WIDE|CS2R", line.name) else 1
            if set(range(int(target[1]), int(target[1]) + count)) & set().union(*groups):
                faults.add(line)
        if line.name.startswith("BRA"):
            frontier.append((index_at[int(re.findall(r"0x[0-9a-f]+", line.operands)[-1], 16)], groups))
        if line.conditional or "," in line.operands or not line.name.startswith(("BRA", "EXIT")):
            frontier += [(index + 1, groups)] * (index + 1 < len(code))
    return faults
