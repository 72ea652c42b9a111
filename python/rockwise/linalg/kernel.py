"""From a module to a `Kernel`."""

from __future__ import annotations

import re
from typing import Any

from mlir import ir

from rockwise.base.errors import ArgumentError
from rockwise.fusion.graph_kernel import graph_kernel
from rockwise.graph.tensor import Tensor
from rockwise.ir.attributes import get_attribute
from rockwise.ir.rules.module import check_module
from rockwise.linalg.functions import entry_function
from rockwise.linalg.importer import import_function
from rockwise.linalg.scope import Scope, blaming
from rockwise.linalg.signature import signature_of
from rockwise.runtime.kernel import Kernel
from rockwise.targets.archs import find_arch


def linalg_kernel(module: ir.Operation) -> Kernel:
    """For the arch that the module records. The kernel takes the function's arguments, and returns its results."""
    check_module(module)
    if (recorded := get_attribute(module, "rock.arch")) is None:
        raise ArgumentError("the IR records no arch, so name one")
    arch, function = find_arch(recorded), entry_function(module)
    name = re.sub(r"\W|^(?=\d)|^$", "_", get_attribute(function, "sym_name"), flags=re.ASCII)

    def build(*arguments: Any) -> list[Tensor]:
        return import_function(Scope(arch), function, arguments)

    with blaming(function):
        parameters, requirements = signature_of(function, arch)
        return graph_kernel(name, parameters, build, arch, requirements=requirements)
