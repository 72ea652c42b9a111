"""Operands for products on a GPU, made with PyTorch.

They hold small random integers, whose sums are exact in f32, so a result must equal the rounded float64 product.
"""

DEVICE = "cuda"


def poisoned(torch, shape, dtype, *, transposed=False, offset=0, padding=0):
    """A matrix or a batch of them inside NaN, and the whole of that memory.

    It starts `offset` elements past an aligned address, and `padding` elements follow each contiguous line.
    """
    *batch, lines, length = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    padded = torch.Size((*batch, lines, length + padding))
    margin = 1024
    memory = torch.full((2 * margin + padded.numel(),), float("nan"), dtype=dtype, device=DEVICE)
    view = memory[margin + offset :][: padded.numel()].view(padded)[..., :length]
    return view.transpose(-1, -2) if transposed else view, memory


def operand(torch, shape, dtype, **placement):
    view, _ = poisoned(torch, shape, dtype, **placement)
    return view.copy_(torch.randint(-3, 4, shape, device=DEVICE))


def assert_is_product(c, a, b):
    wrong = (c != (a.double() @ b.double()).to(c.dtype)).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} of {c.numel()} elements are wrong, from {wrong[0]} to {wrong[-1]}"


def check_product(torch, multiply, m, n, k, *, dtype, layout="mk,kn", batch=(), out_dtype=None, **placement):
    """Checks `multiply(a, b, out=c)`, and that it writes nothing but c."""
    a = operand(torch, (*batch, m, k), dtype, transposed="km" in layout, **placement)
    b = operand(torch, (*batch, k, n), dtype, transposed="nk" in layout, **placement)
    c, memory = poisoned(torch, (*batch, m, n), out_dtype or dtype, **placement)
    multiply(a, b, out=c)
    assert_is_product(c, a, b)
    assert memory.isfinite().sum().item() == c.numel(), "memory around c was written"
