"""Runs hand-written target IR.

To keep the kernels short, `%c7` (index) and `%i7` (i32) are defined where used, `%t` and `%b` are the thread and
block ids, each array is a flat memref of its own name, and `#shared` is the workgroup address space.
"""

import re

import numpy as np
import pytest

from rockwise import simulator
from rockwise.abi.description import Launch, LaunchDescription, Pointer
from rockwise.base.dtypes import as_dtype
from rockwise.base.errors import SimulationError
from rockwise.targets.archs import find_arch


def random(shape, dtype="f32", seed=0):
    generator, dtype = np.random.default_rng(seed), as_dtype(dtype)
    if dtype.is_float:
        return generator.normal(size=shape).astype(dtype.numpy)
    limits = np.iinfo(dtype.numpy)
    return generator.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True)


def poisoned(shape, dtype="f32"):
    dtype = as_dtype(dtype)
    return np.full(shape, np.nan if dtype.is_float else -77, dtype.numpy)


def aligned(array, offset=0):
    """A copy that starts `offset` bytes past a multiple of 256."""
    raw = np.empty(array.nbytes + 512, np.uint8)
    copy = raw[-raw.ctypes.data % 256 + offset :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def module(body, parameters, attributions="", index_bits=64):
    constants = [f"%c{n} = arith.constant {n} : index" for n in set(re.findall(r"%c(\d+)\b", body))]
    constants += [f"%i{n} = arith.constant {n} : i32" for n in set(re.findall(r"%i(\d+)\b", body))]
    text = f"""#shared = #gpu.address_space<workgroup>
    module attributes {{rock.index_bits = {index_bits}}} {{ gpu.module @kernels {{
      gpu.func @main({", ".join(parameters)}) {attributions} kernel {{
        %t = gpu.thread_id x  %b = gpu.block_id x  {" ".join(sorted(constants))}
        {body}
        gpu.return
    }} }} }}"""
    return text


def run(
    body,
    arch="sm_90a",
    threads=32,
    blocks=1,
    *,
    attributions="",
    maps=(),
    workspaces=(),
    index_bits=64,
    work_limit=None,
    cluster=1,
    shared_bytes=0,
    **arrays,
):
    """Returns the number of bank conflicts. Workspaces are memrefs of f32, and the map of `x` is `%x_map`."""
    parameters = [f"%{name}: memref<?x{as_dtype(x.dtype).mlir.lstrip('u')}>" for name, x in arrays.items()]
    parameters += [f"%{x.name}: memref<?xf32>" for x in workspaces] + [f"%{x.array}_map: !llvm.ptr" for x in maps]
    arguments = (*map(Pointer, arrays), *(Pointer(x.name) for x in workspaces), *maps)
    launch = Launch("main", (str(blocks), "1", "1"), (threads, 1, 1), arguments, cluster, shared_bytes)
    text, description = module(body, parameters, attributions, index_bits), LaunchDescription((launch,), workspaces)
    [report] = simulator.run(text, description, find_arch(arch), arrays, {}, work_limit=work_limit)
    return report.bank_conflicts


def faults(kind, match=""):
    return pytest.raises(SimulationError, match=f"^{kind}: .*{match}")


def without(body, tag):
    """The kernel less the lines that end in `// tag`."""
    kept = [line for line in body.splitlines() if not line.endswith(f"// {tag}")]
    assert len(kept) < len(body.splitlines())
    return "\n".join(kept)


def per_lane(body, arch, result, threads, **operands):
    """Gives each lane a row of each operand, as a vector, and collects the vector `%result` into rows."""
    lines = []
    for name, rows in {**operands, "result": result}.items():
        element, width = as_dtype(rows.dtype).mlir.lstrip("u"), rows.shape[1]
        lines.append(f"%{name}_at = arith.muli %t, %c{width} : index")
        access = f"%{name}_rows[%{name}_at] : memref<?x{element}>, vector<{width}x{element}>"
        lines += [body, f"vector.store %result, {access}"] if name == "result" else [f"%{name} = vector.load {access}"]
    arrays = {f"{name}_rows": np.ascontiguousarray(rows) for name, rows in operands.items()}
    run("\n".join(lines), arch, threads, result_rows=result, **arrays)
    return result
