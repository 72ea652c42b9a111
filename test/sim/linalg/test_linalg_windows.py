"""Convolutions, pooling and other windowed maps, against upstream MLIR. Small integers keep every sum exact."""

import random
import re

import numpy as np
import pytest
from mlir.dialects import linalg

import rockwise as rw
from support.sweeps import sampled
from support.upstream_linalg import NUMPY_TYPES, run_upstream

NAMED_OPS = [name for name in dir(linalg) if re.match(r"(conv|depthwise_conv|pooling)_", name)]
SPATIAL = "dhw"


def layouts_of(name):
    """The letters of the axes of the images, the weights and the result."""
    if plain := re.fullmatch(r"conv_(\d)d", name):
        return [SPATIAL[-int(plain[1]) :]] * 3
    if name.startswith("pooling"):
        images = name.split("_")[1]
        return images, "".join(x for x in images if x in SPATIAL), images
    images, weights = name.removesuffix("_q").split("_")[-2:]
    return images, weights, images + "m" * ("m" in weights) if "depthwise" in name else images.replace("c", "f")


def tensor(shape, element):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def integers(shape, element):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(NUMPY_TYPES[element])


def kernels_in(kernel):
    return re.findall(r"gpu\.func @(\w+)", kernel.ir())


def assert_as_upstream(kernel, text, *arguments):
    (expected,) = run_upstream(text, *arguments)
    np.testing.assert_array_equal(kernel(*arguments, out=np.full_like(expected, 101)), expected)


class Layer:
    """One named op. `dynamic` has the letters of its run-time sizes, and "t" for the taps."""

    def __init__(self, name, elements, taps, strides, dilations, padding=None, dynamic="", fill=0, **sizes):
        self.layouts, self.elements, self.padding = layouts_of(name), (elements[0], *elements), padding or {}
        axes = [x for x in self.layouts[0] if x in SPATIAL]
        self.windows = {x: window for x, *window in zip(axes, taps, strides, dilations, strict=False)}
        self.sizes = {"n": 2, "c": 8, "f": 8, "g": 2, "m": 2, "d": 2, "h": 3, "w": 4} | sizes
        self.scalars = [1, -2] if name.endswith("_q") else []
        images, weights, result = (
            [
                "?" if ("t" if place == 1 and x in SPATIAL else x) in dynamic else size
                for x, size in zip(*pair, strict=True)
            ]
            for place, pair in enumerate(zip(self.layouts, self.shapes(), strict=True))
        )
        widths = [self.padding.get(x, (0, 0)) for x in self.layouts[0]]
        padded = [size if size == "?" else size + sum(pair) for size, pair in zip(images, widths, strict=True)]
        x, p, w, y = map(tensor, (images, padded, weights, result), (elements[0], *self.elements))
        steps = ", ".join(
            f"{key} = dense<{list(values[: len(axes)])}> : tensor<{len(axes)}xi64>"
            for key, values in (("strides", strides), ("dilations", dilations))
        )
        low, high = map(list, zip(*widths, strict=True))
        self.text = f"""
        func.func @f(%x: {x}, %w: {w}, %y: {y}{", %a: i32, %b: i32" * bool(self.scalars)}) -> {y} {{
          %fill = arith.constant {fill}{".0" * ("f" in elements[0])} : {elements[0]}
          %padded = tensor.pad %x low{low} high{high} {{
          ^bb0({", ".join(f"%{axis}_: index" for axis in self.layouts[0])}):
            tensor.yield %fill : {elements[0]}
          }} : {x} to {p}
          %0 = linalg.{name} {{{steps}}}
            ins({"%padded" if padding else "%x"}, %w{", %a, %b" * bool(self.scalars)}
                : {p}, {w}{", i32, i32" * bool(self.scalars)})
            outs(%y : {y}) -> {y}
          return %0 : {y}
        }}"""

    def shapes(self, spare=0, **sizes):
        """The spatial sizes are the result's. The images have `spare` more than it reads."""
        result = self.sizes | sizes
        images = {
            x: (result[x] - 1) * stride + (taps - 1) * dilation + 1 + spare - sum(self.padding.get(x, ()))
            for x, (taps, stride, dilation) in self.windows.items()
        }
        weights = {x: window[0] for x, window in self.windows.items()}
        return [
            [(result | own)[x] for x in axes] for axes, own in zip(self.layouts, (images, weights, {}), strict=True)
        ]

    def check(self, kernel, **sizes):
        assert_as_upstream(kernel, self.text, *map(integers, self.shapes(**sizes), self.elements), *self.scalars)


def layer_of(name, draw, **options):
    elements = draw.choice([("f16", "f32"), ("f32", "f32"), ("i8", "i32")])
    elements = ("i8", "i32") if name.endswith(("_q", "unsigned")) else elements
    taps, strides, dilations = ([draw.choice(x) for _ in SPATIAL] for x in ((1, 2, 3, 3), (1, 2), (1, 1, 2)))
    if re.fullmatch(r"conv_\dd", name):
        strides = dilations = [1, 1, 1]
    return Layer(name, elements, taps, strides, dilations, **options)


@pytest.mark.parametrize("name", sampled(NAMED_OPS, "pooling_nchw_max"))
def test_each_named_op(name):
    layer = layer_of(name, draw := random.Random(name), c=draw.choice([3, 8]))
    layer.check(kernel := rw.compile_mlir(layer.text, draw.choice(["sm_90a", "gfx942"])))
    is_pointwise = "depthwise" in name and all(taps == 1 for taps, *_ in layer.windows.values())
    has_a_kernel = "conv" in name and not is_pointwise and not re.fullmatch(r"conv_\dd|.*_q", name)
    assert any("convolution" in x for x in kernels_in(kernel)) == has_a_kernel


@pytest.mark.parametrize("name", sampled(NAMED_OPS[1::3]))
def test_dynamic_sizes(name):
    draw = random.Random(name)
    dynamic, padding = draw.choice(["ndhw", "ndhw", "ndhwcfgm", "ndhwcfgmt"]), draw.choice([None, {"w": (0, 1)}])
    layer = layer_of(name, draw, dynamic=dynamic, padding=padding)
    kernel = rw.compile_mlir(layer.text, "sm_80")
    for sizes in [{}, {"n": 1, "h": 1, "w": 2, "c": 3, "m": 1}, {"n": 0}, {"d": 1, "h": 2, "c": 1, "f": 1, "g": 1}]:
        layer.check(kernel, spare=draw.randrange(2), **{x: size for x, size in sizes.items() if x in dynamic})


def test_zeros_around_the_images_become_the_padding_of_one_kernel():
    options = {"padding": {"h": (1, 1), "w": (0, 2)}, "dynamic": "nhw"}
    layer = Layer("conv_2d_nhwc_hwcf", ("f16", "f32"), (3, 3), (2, 1), (1, 2), **options)
    kernel = rw.compile_mlir(layer.text, "sm_90a")
    assert ["convolution" in name for name in kernels_in(kernel)] == [True]
    layer.check(kernel)
    layer.check(kernel, n=1, h=1, w=6, spare=1)
    x, w, y = map(integers, layer.shapes(), layer.elements)
    with pytest.raises(rw.ArgumentError, match=r"the kernel needs .*, but arg0_size1 = 4, arg2_size1 = 3"):
        kernel(x[:, 1:], w, y)


@pytest.mark.parametrize(
    ("name", "options"),
    sampled(
        [
            ("depthwise_conv_1d_nwc_wc", {"padding": {"w": (1, 1)}, "fill": 2}),
            ("conv_1d_nwc_wcf", {"padding": {"w": (1, 1)}, "fill": 2}),
            ("pooling_nwc_max", {"padding": {"w": (1, 1)}, "fill": -9, "dynamic": "nw"}),
        ],
        "depthwise_conv_1d_nwc_wc",
    ),
)
def test_other_padding_is_read(name, options):
    layer = Layer(name, ("f32", "f32"), [3], [2], [1], **options)
    layer.check(rw.compile_mlir(layer.text, "sm_80"))


@pytest.mark.parametrize(
    ("maps", "shapes", "is_convolution"),
    sampled(
        [
            ("(k, t, c), (c, 3 * t + 2 * p), (p, k)", [(8, 2, 3), (3, 13), (5, 8)], True),
            ("(p - t + 2, c), (t, c, k), (k, p)", [(7, 4), (3, 4, 8), (8, 5)], False),
            ("(p + t + 1, c), (t, c, k), (p, k)", [(9, 4), (3, 4, 8), (5, 8)], False),
            ("(p + t, 2 * c + 1, 1), (t, c, k), (p, k)", [(7, 8, 2), (3, 4, 8), (5, 8)], True),
            ("(p + t + c, c), (t, c, k), (p, k)", [(10, 4), (3, 4, 8), (5, 8)], False),
            ("(p + t, c), (p, t, c, k), (p, k)", [(7, 4), (5, 3, 4, 8), (5, 8)], False),
            ("(p + t, c, c), (t, c, k), (p, k)", [(7, 4, 4), (3, 4, 8), (5, 8)], False),
        ],
        "(k, t, c), (c, 3 * t + 2 * p), (p, k)",
        "(p - t + 2, c), (t, c, k), (k, p)",
    ),
)
def test_a_generic_with_windows(maps, shapes, is_convolution):
    a, b, c = (tensor(shape, "f32") for shape in shapes)
    maps = ", ".join(f"affine_map<(t, p, k, c) -> {x}>" for x in re.findall(r"\(.*?\)", maps))
    text = f"""
    func.func @f(%a: {a}, %b: {b}, %c: {c}) -> {c} {{
      %0 = linalg.generic {{indexing_maps = [{maps}],
                           iterator_types = ["reduction", "parallel", "parallel", "reduction"]}}
          ins(%a, %b : {a}, {b}) outs(%c : {c}) {{
      ^bb0(%x: f32, %y: f32, %sum: f32):
        %product = arith.mulf %x, %y : f32
        %next = arith.addf %sum, %product : f32
        linalg.yield %next : f32
      }} -> {c}
      return %0 : {c}
    }}"""
    assert_as_upstream(kernel := rw.compile_mlir(text, "sm_80"), text, *(integers(shape, "f32") for shape in shapes))
    assert any("convolution" in name for name in kernels_in(kernel)) == is_convolution
