"""The examples, and the kernel language's tests from the simulator, on a GPU."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rockwise as rw
from sim.lang import test_atomics as atomics
from sim.lang import (
    test_control,
    test_index_tiles,
    test_lds,
    test_loaded_scalars,
    test_operators,
    test_packing,
    test_parts_of_tiles,
    test_reductions,
    test_scalars,
    test_tma,
    test_views,
)
from sim.lang.arrays import poisoned
from support.random_graphs import poisoned_outputs

pytestmark = pytest.mark.gpu

test_loops_and_branches = test_control.test_loops_and_branches
test_grid_of_three_axes = test_control.test_grid_of_three_axes
test_tiles_visits_each_tile_once = test_control.test_tiles_visits_each_tile_once
test_convert_layout_at_every_width = test_lds.test_convert_layout_at_every_width
test_fills_with_tails = test_lds.test_fills_with_tails
test_fill_of_a_part = test_lds.test_fill_of_a_part
test_buffers_share_space = test_lds.test_buffers_share_space_only_when_their_lifetimes_are_apart
test_promotion_and_broadcasting = test_operators.test_promotion_and_broadcasting
test_tiles_with_scalars = test_operators.test_tiles_with_scalars
test_scalars_compute_as_python_does = test_operators.test_scalars_compute_as_python_does
test_narrow_floats_with_numbers = test_scalars.test_a_number_keeps_its_digits_beside_a_narrow_float
test_indices_do_not_overflow = test_scalars.test_indices_do_not_overflow
test_tiles_of_indices_do_not_overflow = test_scalars.test_tiles_of_indices_do_not_overflow
test_all_variants_give_one_value = test_index_tiles.test_all_variants_give_one_value
test_shifts_and_divisions_of_tiles = test_scalars.test_shifts_and_divisions_of_tiles
test_shifts_and_divisions_of_scalars = test_scalars.test_shifts_and_divisions_of_scalars
test_casts_to_integers_saturate = test_scalars.test_casts_to_integers_saturate
test_plain_loads_from_a_ring = test_tma.test_plain_loads_from_a_ring
test_the_im2col_mode = test_tma.test_the_im2col_mode_serves_only_what_it_can
test_rows_and_partials = test_reductions.test_rows_and_partials
test_max_then_sum_of_65_negative_values = test_reductions.test_max_then_sum_of_65_negative_values
test_every_axis = test_reductions.test_every_axis
test_every_method_on_floats = test_reductions.test_every_method_on_floats
test_every_method_on_integers = test_reductions.test_every_method_on_integers
test_tuples = test_reductions.test_tuples
test_tuples_of_bytes_and_bools = test_reductions.test_tuples_of_bytes_and_bools
test_second_output = test_reductions.test_second_output_has_its_own_distribution
test_copies_count_once = test_reductions.test_copies_count_once
test_reduction_in_a_loop = test_reductions.test_in_a_loop
test_views_with_run_time_sizes = test_views.test_views_with_run_time_sizes
test_views_of_register_tiles = test_views.test_views_of_register_tiles
test_arrays_without_axes = test_views.test_arrays_without_axes
test_atomics = test_views.test_atomics
test_update_in_place_with_a_barrier = test_views.test_update_in_place_with_a_barrier
test_im2col = test_views.test_an_im2col_view_with_run_time_sizes
test_loaded_scalars_out_of_range = test_loaded_scalars.test_a_loaded_scalar_out_of_range_is_masked
test_loaded_bounds_and_conditions = test_loaded_scalars.test_bounds_conditions_and_every_kind_of_element
test_scalars_that_change = test_loaded_scalars.test_a_scalar_from_lds_and_from_an_array_that_changes
test_a_gathered_view_is_prefetched = test_loaded_scalars.test_a_gathered_view_is_prefetched
test_loads_and_stores_through_take = test_loaded_scalars.test_loads_and_stores_through_take
test_slices = test_parts_of_tiles.test_slices
test_joins = test_parts_of_tiles.test_joins
test_scans = test_parts_of_tiles.test_scans
test_sorts = test_parts_of_tiles.test_sorts
test_unsigned_arithmetic = test_packing.test_unsigned_arithmetic
test_unpack = test_packing.test_unpack
test_bitcast_changes_the_width = test_packing.test_bitcast_changes_the_width
test_updates_reach_copies = test_packing.test_an_update_reaches_the_copy_that_feeds_a_gemm
test_every_atomic_method = atomics.test_every_method_gives_the_old_values
test_tickets_are_distinct = atomics.test_tickets_are_distinct
test_rows_and_copies_count_once = atomics.test_rows_and_copies_count_once
test_work_from_a_counter = atomics.test_blocks_take_their_work_from_a_counter


@pytest.fixture
def arch():
    """The simulator's tests of an arch's assembly are not repeated here."""


@pytest.fixture
def run():
    """Copies the arrays to the GPU, where they are contiguous, and copies them back afterwards."""

    def call(kernel, *arguments):
        copies = [rw.to_device(x) if isinstance(x, np.ndarray) else x for x in arguments]
        kernel(*copies)
        for array, copy in zip(arguments, copies, strict=True):
            if isinstance(array, np.ndarray):
                array[...] = copy.numpy()

    return call


@pytest.fixture
def run_once(run):
    return run


def test_prefetch_outside_a_loop_and_shared_rings(run):
    test_lds.test_prefetch_outside_a_loop_and_shared_rings(run)


@pytest.mark.parametrize("arch", ["sm_90a"], indirect=True)
def test_reduction_across_a_cluster(run, arch):
    test_reductions.test_across_a_cluster(run)


@pytest.mark.parametrize(
    ("arch", "instruction"), [("sm_90a", "wgmma"), ("sm_80", "mma"), ("sm_80", "fma")], indirect=["arch"]
)
def test_reductions_of_accumulators(run, arch, instruction):
    test_reductions.test_accumulators(run, arch, instruction)


def test_transpose_of_any_strides(torch):
    x = torch.randn(400, 720, device="cuda")
    for view in (x, x[1:380, 3:], x[::2, ::3], x.T, x[:0], x[:1].expand(50, 720)):
        assert torch.equal(test_views.transpose(view), view.T)


def example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))[name]


def operands(m, n, k):
    random = np.random.default_rng(0)
    a, b = ((random.standard_normal(shape) / 2).astype(np.float16) for shape in [(m, k), (k, n)])
    return a, b, a.astype(np.float64) @ b.astype(np.float64)


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@pytest.mark.parametrize("sizes", [(2500, 3000, 520), (301, 263, 199)])
def test_gemm_example(run, sizes):
    a, b, product = operands(*sizes)
    run(example("gemm"), a, b, c := poisoned(product.shape, np.float16))
    assert_allclose(c, product, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("columns", [1000, 333])
def test_softmax_example(run, columns):
    x = np.random.default_rng(0).standard_normal((3001, columns)).astype(np.float32)
    run(example("softmax"), x, 0.5, y := poisoned(x.shape))
    assert_allclose(y, softmax(0.5 * x.astype(np.float64)), rtol=1e-5)


@pytest.mark.parametrize("sizes", [(3000, 104, 200), (131, 77, 45)])
def test_gemm_softmax_example(run, sizes):
    a, b, product = operands(*sizes)
    run(example("gemm_softmax"), a, b, y := poisoned(product.shape))
    assert_allclose(y, softmax(product), rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("int4_gemm", (100, 2048, 16)),
        ("int4_gemm", (3, 1001, 5)),
        ("paged_attention", ((1000, 0, 64, 1, 333, 4097, 65, 128), 8, 4)),
        ("row_scan", (1001, 3000)),
        ("histogram", (5_000_001,)),
    ],
)
def test_examples_with_a_problem(run, name, sizes):
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    arguments, expected = names["problem"](*sizes)
    outputs = () if name == "histogram" else (poisoned(expected.shape, arguments[0].dtype),)
    run(names[name], *arguments, *outputs)
    result = (*arguments, *outputs)[-1]
    assert_allclose(result, expected, *((2e-3, 1e-2) if result.dtype == np.float16 else (1e-5, 1e-5)))


def test_the_grouped_example(torch):
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grouped_gemm.py"))
    arguments, expected = names["problem"]((700, 0, 0, 1, 127, 129, 3000, 128, 5), 1032, 520)
    with poisoned_outputs():
        result = names["grouped_gemm"](*(torch.from_numpy(x).cuda() for x in arguments))
    assert_allclose(result.cpu().numpy(), expected, 2e-3, 1e-2)
