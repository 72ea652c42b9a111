"""Finds GPUs, and opens each one's context."""

from __future__ import annotations

import functools

from rockwise.base.errors import DeviceError
from rockwise.base.forks import delaying_forks
from rockwise.base.signals import holding_signals
from rockwise.runtime.context import DeviceContext
from rockwise.runtime.memory import Device


@functools.cache
def open_device(device: Device) -> DeviceContext:
    # Each vendor's bindings are slow to import, and may be absent.
    try:
        with delaying_forks, holding_signals():
            if device.kind == "cuda":
                from rockwise.runtime.cuda import CudaDevice

                return CudaDevice(device.ordinal)
            from rockwise.runtime.hip import HipDevice

            return HipDevice(device.ordinal)
    except ImportError as error:
        package = "cuda-bindings" if device.kind == "cuda" else "hip-python, which is in Rockwise's 'amd' extra"
        raise DeviceError(f"{device} needs the package {package} ({error})") from None


def first_gpu(ordinal: int = 0) -> Device:
    """The GPU with this number, of whichever vendor has one. Raises `DeviceError` with the reasons if none has."""
    reasons = []
    for device in (Device("cuda", ordinal), Device("hip", ordinal)):
        try:
            open_device(device)
        except DeviceError as error:
            reasons.append(str(error))
        else:
            return device
    raise DeviceError("found no GPU: " + "; ".join(reasons))


def find_gpu() -> Device | None:
    """The first GPU, if there is one."""
    try:
        return first_gpu()
    except DeviceError:
        return None
