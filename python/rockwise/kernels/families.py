"""The families. A new kind of kernel is one more folder, and one more entry here."""

from __future__ import annotations

from rockwise.graph.groups import Group
from rockwise.kernels.attention.block_lists import BlockListsFamily
from rockwise.kernels.attention.family import AttentionFamily
from rockwise.kernels.convolution.depthwise import DepthwiseFamily
from rockwise.kernels.convolution.depthwise_gradient import DepthwiseGradientFamily
from rockwise.kernels.convolution.family import ConvolutionFamily
from rockwise.kernels.convolution.few_channels import FewChannelsFamily, FewChannelsGradientFamily
from rockwise.kernels.convolution.weight_gradient import WeightGradientFamily
from rockwise.kernels.family import Family
from rockwise.kernels.gemm.blocks_family import BlockGemmFamily
from rockwise.kernels.gemm.family import GemmFamily
from rockwise.kernels.gemm.grouped import GroupedRowsFamily, GroupedTermsFamily
from rockwise.kernels.gemm.packed_family import PackedGemmFamily
from rockwise.kernels.gemm.pairs import PairFamily
from rockwise.kernels.gemm.prologues import PrologueFamily
from rockwise.kernels.gemm.scaled_family import ScaledGemmFamily
from rockwise.kernels.gemm.side_by_side import SideBySideFamily
from rockwise.kernels.given import GivenKernelFamily
from rockwise.kernels.literals import LiteralsFamily
from rockwise.kernels.pointwise.family import PointwiseFamily
from rockwise.kernels.reduction.family import ReductionFamily
from rockwise.kernels.scan.family import ScanFamily
from rockwise.kernels.sort.family import SortFamily

FAMILIES: list[Family] = [
    PointwiseFamily(),
    ReductionFamily(),
    ScanFamily(),
    SortFamily(),
    GemmFamily(),
    PackedGemmFamily(),
    PairFamily(),
    SideBySideFamily(),
    PrologueFamily(),
    GroupedRowsFamily(),
    GroupedTermsFamily(),
    ConvolutionFamily(),
    DepthwiseFamily(),
    DepthwiseGradientFamily(),
    WeightGradientFamily(),
    FewChannelsFamily(),
    FewChannelsGradientFamily(),
    ScaledGemmFamily(),
    BlockGemmFamily(),
    AttentionFamily(),
    BlockListsFamily(),
    LiteralsFamily(),
    GivenKernelFamily(),
]


def family_of(group: Group) -> Family | None:
    return next((family for family in FAMILIES if family.accepts(group)), None)
