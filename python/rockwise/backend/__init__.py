"""From the target stage to a binary: conversion to the LLVM dialect, code generation, assembling and linking."""
