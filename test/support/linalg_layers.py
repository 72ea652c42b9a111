"""relu(a @ b + bias) in bf16, in the ways that front ends write it."""

import re

_MATMUL = "linalg.matmul ins(%a, %b : A, B) outs(%init : C) -> C"
_ZEROS = "%init = linalg.fill ins(%zero : ACC) outs(%empty : C) -> C"
_EACH, _COLUMN = "affine_map<(m, n) -> (m, n)>", "affine_map<(m, n) -> (n)>"
_PARALLEL = 'iterator_types = ["parallel", "parallel"]'
_RELU = "%zeros = linalg.fill ins(%zero : ACC) outs(%empty : C) -> C\n"
_RELU += "%relu = linalg.max ins(%sum, %zeros : C, C) outs(%empty : C) -> C"

# The type of the product, and the ops.
WAYS = {
    "a generic after a filled product": (
        "f32",
        f"""{_ZEROS}
        %product = {_MATMUL}
        %narrow = tensor.empty() : OUT
        %out = linalg.generic {{indexing_maps = [{_EACH}, {_COLUMN}, {_EACH}], {_PARALLEL}}}
            ins(%product, %bias : C, BIAS) outs(%narrow : OUT) {{
        ^bb0(%p: f32, %x: bf16, %unused: bf16):
          %wide = arith.extf %x : bf16 to f32
          %sum = arith.addf %p, %wide : f32
          %relu = arith.maximumf %sum, %zero : f32
          %rounded = arith.truncf %relu : f32 to bf16
          linalg.yield %rounded : bf16
        }} -> OUT""",
    ),
    "the bias as the init": (
        "f32",
        f"""%wide = arith.extf %bias : BIAS to WIDE
        %init = linalg.broadcast ins(%wide : WIDE) outs(%empty : C) dimensions = [0]
        %sum = {_MATMUL}
        {_RELU}
        %out = arith.truncf %relu : C to OUT""",
    ),
    "named ops in bf16": (
        "bf16",
        f"""{_ZEROS}
        %product = {_MATMUL}
        %rows = linalg.broadcast ins(%bias : BIAS) outs(%empty : C) dimensions = [0]
        %sum = linalg.add ins(%product, %rows : C, C) outs(%empty : C) -> C
        {_RELU.replace("%relu", "%out")}""",
    ),
    "a generic contraction, and a select": (
        "f32",
        """%wide = arith.extf %bias : BIAS to WIDE
        %init = linalg.broadcast ins(%wide : WIDE) outs(%empty : C) dimensions = [0]
        %sum = linalg.generic {
            indexing_maps = [affine_map<(k, n, m) -> (k, n)>, affine_map<(k, n, m) -> (m, k)>,
                             affine_map<(k, n, m) -> (m, n)>],
            iterator_types = ["reduction", "parallel", "parallel"]} ins(%b, %a : B, A) outs(%init : C) {
        ^bb0(%y: bf16, %x: bf16, %total: f32):
          %0 = arith.extf %x : bf16 to f32
          %1 = arith.extf %y : bf16 to f32
          %2 = arith.mulf %0, %1 : f32
          %3 = arith.addf %2, %total : f32
          linalg.yield %3 : f32
        } -> C
        %zeros = arith.constant dense<0.0> : C
        %positive = arith.cmpf ugt, %sum, %zeros : C
        %relu = arith.select %positive, %sum, %zeros : FLAGS, C
        %out = arith.truncf %relu : C to OUT""",
    ),
}


def layer(way, m, n, k):
    accumulator, ops = WAYS[way]
    types = {"A": (m, k, "bf16"), "B": (k, n, "bf16"), "C": (m, n, accumulator), "OUT": (m, n, "bf16")}
    types |= {"BIAS": (n, "bf16"), "WIDE": (n, "f32"), "FLAGS": (m, n, "i1")}
    spellings = {name: f"tensor<{'x'.join(map(str, parts))}>" for name, parts in types.items()} | {"ACC": accumulator}
    text = f"""func.func @layer(%a: A, %b: B, %bias: BIAS) -> OUT {{
        %zero = arith.constant 0.0 : ACC
        %empty = tensor.empty() : C
        {ops}
        return %out : OUT
    }}"""
    return re.sub(r"\b[A-Z]+\b", lambda name: spellings[name[0]], text)
