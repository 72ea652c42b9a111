"""Configures lit. The commands run through `python -m`, so that none of them has to be installed."""

import os
import shlex
import sys
from pathlib import Path

import lit.formats

config, lit_config = globals()["config"], globals()["lit_config"]  # lit defines these before it runs this file.
root = Path(__file__).resolve().parents[2]
python = shlex.quote(sys.executable)

config.name = "rockwise"
config.suffixes = [".mlir", ".test"]
config.excludes = ["Inputs"]
config.test_format = lit.formats.ShTest()  # Its shell has `not` built in.
config.test_source_root = str(root / "test" / "lit")
config.test_exec_root = lit_config.params.get("output", str(root / "build" / "lit"))

for command, module in {"rockwise": "rockwise", "rock-opt": "rockwise.cli.rock_opt", "FileCheck": "filecheck"}.items():
    config.substitutions.append((rf"(?<![\w./=-]){command}(?![\w./:-])", f"{python} -m {module}"))
config.substitutions.append(("%python", python))

inherited_path = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
config.environment["PYTHONPATH"] = os.pathsep.join([str(root / "python"), *inherited_path])
config.environment["ROCKWISE_CACHE_DIR"] = os.path.join(config.test_exec_root, "cache")
config.environment["OPENBLAS_NUM_THREADS"] = "1"  # Otherwise each import of NumPy starts a pool of spinning threads.
for name in ("HOME", "CUDA_HOME", "ROCM_PATH"):
    if name in os.environ:
        config.environment[name] = os.environ[name]
