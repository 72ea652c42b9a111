"""The rock dialect in Python: op views and builders, analyses of values, and verifiers."""

from rockwise.base.signals import holding_signals

# A dialect's module registers its ops, so one whose import was interrupted can never be imported again. The bindings
# would otherwise import some of these at the first op that they wrap.
with holding_signals():
    from mlir.dialects import (  # noqa: F401, I001
        affine, amdgpu, arith, builtin, cf, func, gpu, index, irdl, llvm, math, memref, nvvm, rocdl, scf, ub, vector,
    )  # fmt: skip
