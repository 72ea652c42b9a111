"""`rockwise gen`, `run` and `archs`: what they print, and their exit status."""

import pytest

import rockwise as rw
from rockwise.cli import archs_command, rock_opt, run_command
from rockwise.cli.main import main
from rockwise.runtime import launch_stage

SMALL_CONV = "conv --channels 8 --out-channels 8 --arch sm_80"


@pytest.fixture
def rockwise(capsysbinary, monkeypatch):
    for command in (archs_command, run_command):
        monkeypatch.setattr(command, "find_gpu", lambda: None)

    def run(command_line):
        status = main(command_line.split())
        output, errors = capsysbinary.readouterr()
        return status, output.decode("latin-1"), errors.decode()

    return run


def test_archs(rockwise):
    status, output, _ = rockwise("archs")
    assert status == 0 and [line.split()[0] for line in output.splitlines()[1:]] == list(rw.archs())


def test_gen_prints_what_the_python_interface_gives(rockwise):
    kernel = rw.gemm_kernel(None, 512, 64, "bf16", "gfx942", batch=2, a_layout="km", b_layout="nk", out_dtype="f32")
    flags = "-n 512 -k 64 -t bfloat16 --arch GFX942 --batch 2 --a-layout km --b-layout NK --out-dtype f32"
    assert rockwise(f"gen gemm {flags}") == (0, kernel.ir("blockwise"), "")


def test_gen_writes_a_binary(rockwise, tmp_path):
    assert rockwise(f"gen gemm --arch gfx942 --emit binary -o {tmp_path / 'gemm.hsaco'}") == (0, "", "")
    assert (tmp_path / "gemm.hsaco").read_bytes().startswith(b"\x7fELF")


def test_the_config_that_resources_shows_can_be_passed_back(rockwise):
    status, output, _ = rockwise("gen gemm --arch gfx942 --emit resources --config stages=1")
    figures = dict(line.split(": ") for line in output.splitlines())
    assert status == 0 and int(figures["registers"]) > 0 and "stages=1" in figures["config"].split(",")
    expected = rw.gemm_kernel(arch="gfx942", config={"stages": 1}).ir()
    assert rockwise(f"gen gemm --arch gfx942 --config {figures['config']}") == (0, expected, "")


def test_run_says_where_it_ran(rockwise):
    status, output, _ = rockwise("run gemm -m 24 -n 40 -k 72 -t bf16 --batch 2 --a-layout km")
    assert output.splitlines()[:2] == [
        "gemm 2 x 24 x 40 x 72, bf16 to bf16, for sm_90a",
        "ran in the simulator, since there is no GPU",
    ]
    assert status == 0 and "PASS" in output


def test_gen_conv(rockwise):
    kernel = rw.conv_kernel(4, (None, 9), 16, 32, (3, 1), "bf16", "gfx942", stride=2, padding=(1, 0), direction="data")
    flags = "--batch 4 --sizes ?x9 --channels 16 --out-channels 32 --taps 3x1 -t bf16 --stride 2 --padding 1x0"
    assert rockwise(f"gen conv {flags} --direction data --arch gfx942") == (0, kernel.ir(), "")


def test_gen_reduce_and_softmax(rockwise):
    kernel = rw.reduce_kernel((None, 8, 64), (0, 2), "max", "bf16", "gfx942")
    for flags in "--shape ?x8x64 --axes 0,2", "--shape ?,8,64 --axes 0 -1":
        assert rockwise(f"gen reduce {flags} --op max -t bf16 --arch gfx942") == (0, kernel.ir(), "")
    status, output, _ = rockwise("gen softmax --shape ?x4096 --emit resources")
    assert status == 0 and "scheduler=normalization" in output and "spill_bytes: 0" in output


@pytest.mark.parametrize(
    "flags, title",
    [
        ("reduce --shape 5x70", "sum of 5 x 70 over axes 1, f32 to f32"),
        ("reduce --shape 300 --op prod -t f16", "prod of 300 over axes 0, f16 to f16"),
        ("reduce --shape 3,5,8 --axes 0,2 --op argmax -t i8", "argmax of 3 x 5 x 8 over axes 0,2, i8 to i64"),
        ("softmax --shape 70x5 --axes 0 -t bf16", "softmax of 70 x 5 over axes 0, bf16 to bf16"),
        (
            "attention --queries 9 --keys 20 --kv-heads 1 --head-size 32 --causal bottom-right --arch sm_80",
            "attention of 1 x 2 x 9 x 32 over 1 x 20 keys, f16",
        ),
        (
            f"{SMALL_CONV} --sizes 5x6 --stride 2x1 --padding 0:1x1 --bias -t i8",
            "conv 2x8x5x6 by 8x8x3x3 stride 2x1 padding 0:1x1 i8 nhwc forward",
        ),
        *(
            pytest.param(f"{SMALL_CONV} {flags}", "conv 2x8x", marks=pytest.mark.long)
            for flags in [
                "--sizes 9 --stride 2 --dilation 2 --groups 2 --direction data -t tf32",
                "--sizes 3x4x5 --padding same --taps 2 --layout nchw --direction weight -t bf16",
                "--sizes 6x7 --groups 8 --layout nchw --bias",
            ]
        ),
    ],
)
def test_run_other_kinds(rockwise, monkeypatch, flags, title):
    status, output, _ = rockwise(f"run {flags}")
    assert status == 0 and output.startswith(title) and "PASS" in output
    monkeypatch.setattr(launch_stage, "run_simulated", lambda *arguments: None)
    assert rockwise(f"run {flags}")[0] == 1


def test_run_refuses_too_much_work_and_names_its_flag(rockwise):
    status, _, errors = rockwise("run gemm --arch gfx942 --work-limit 10")
    assert status == 1 and errors.endswith("pass more to --work-limit\n")


def test_run_fails_when_the_kernel_writes_nothing(rockwise, monkeypatch):
    monkeypatch.setattr(launch_stage, "run_simulated", lambda *arguments: None)
    status, output, _ = rockwise("run gemm -m 3 -n 5 -k 7")
    assert status == 1 and "FAIL: 15 of 15 elements are wrong" in output


@pytest.mark.parametrize(
    "command_line, message",
    [
        ("", "required: COMMAND"),
        ("gen", "required: KERNEL"),
        ("gen fft", "invalid choice: 'fft'"),
        ("gen conv --sizes 2x? --taps 3", "weights that span 3 do not fit the size 2"),
        ("gen conv --padding 1x1x1", "padding must be one width"),
        ("run conv --groups 3", "3 groups do not divide"),
        ("gen gemm -m -4", "'-4' is not a whole number"),
        ("gen gemm --emit sass", "invalid choice: 'sass'"),
        ("gen gemm --arch gfx9000", "unknown arch 'gfx9000'; the archs are gfx908"),
        ("run gemm -t f17", "unknown dtype 'f17'"),
        ("run gemm -t tf32 --precision fast", "cannot have 'fast' too"),
        ("gen gemm --config colour=red", "--config has no option 'colour'"),
        ("gen gemm --config stages=two", "takes an integer"),
        ("gen gemm --config stages=99", "config does not fit f16 on sm_90a"),
        ("run reduce --shape ?x8", "a run needs them all"),
        ("gen reduce --shape 4xx8", "'' is not a whole number"),
        ("gen reduce --op median", "unknown reduction 'median'"),
        ("run softmax --axes 2", "not distinct axes"),
        ("gen reduce --axes last", "'last' is not axes"),
        ("run reduce --shape 4x0 --op min", "min has no result over the empty axes"),
        ("cache empty", "invalid choice: 'empty'"),
        ("gen gemm -o no/such/folder/gemm.mlir", "cannot write no/such/folder/gemm.mlir"),
    ],
)
def test_bad_usage(rockwise, command_line, message):
    status, output, errors = rockwise(command_line)
    assert (status, output) == (2, "") and message in errors


@pytest.mark.parametrize(
    "error, message",
    [
        (rw.UnsupportedError("no fp8 here"), "rockwise: error: no fp8 here\n"),
        (rw.SimulationError("race", "threads 0 and 32"), "rockwise: error: race: threads 0 and 32\n"),
        (MemoryError(), "rockwise: error: out of memory\n"),
        (KeyError("tile"), "rockwise: internal error: KeyError: 'tile'\n"),
    ],
)
def test_failures_print_no_traceback(rockwise, monkeypatch, error, message):
    def fail(options):
        raise error

    monkeypatch.setattr(archs_command, "run", fail)
    status, _, errors = rockwise("archs")
    assert status == 1 and errors.startswith(message) and "Traceback" not in errors


@pytest.mark.parametrize(("name", "run"), [("rockwise", main), ("rock-opt", rock_opt.run)])
def test_the_version(name, run, capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out == f"{name} {rw.__version__}\n"
