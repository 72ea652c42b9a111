"""From the target stage to a binary: conversion to the LLVM dialect, code generation, assembling and linking."""

import rockwise.ir  # noqa: F401  (It loads MLIR, and has to be the first to.)
