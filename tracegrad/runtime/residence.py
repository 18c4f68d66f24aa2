"""Where a function runs, given where its arrays live."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tracegrad.cuda.array import DeviceArray, download, moved
from tracegrad.cuda.devices import Device, get_device
from tracegrad.ir.dtypes import HANDLE


def named(device: str | Device) -> Device | None:
    """None is the CPU."""
    return None if device == "cpu" else get_device(device)


def home_of(array: Any) -> Device | None:
    return array.contents.device if type(array) is DeviceArray else None


def gpu_for(arrays: Iterable[Any], asked: str | Device | None = None, default: str = "cpu") -> Device | None:
    """The device that was `asked` for, or else the one that has some of the arrays, or else the `default`."""
    if asked == "cpu":
        return None
    found = {home for array in arrays if (home := home_of(array))}
    if len(found) > 1:
        first, second, *_ = sorted(map(str, found))
        raise ValueError(
            f"these arrays are on both {first} and {second}; move them to one with tg.device_put(x, {first!r})"
        )
    if asked is None:
        return found.pop() if found else named(default)
    if found - {device := get_device(asked)}:
        raise ValueError(
            f"the function runs on {device}, but has an array on {found.pop()}; "
            f"move it with tg.device_put(x, {str(device)!r})"
        )
    return device


def on_host(array: Any) -> np.ndarray:
    return download(array) if type(array) is DeviceArray else array


def by_way_of_host(run: Callable[[list[Any]], Sequence[Any]], device: Device) -> Callable[[Sequence[Any]], list[Any]]:
    """Lets a function of NumPy arrays pass for one that runs on `device`. Lists stay on the host."""
    return lambda arrays: [x if x.dtype == HANDLE else moved(x, device) for x in run([*map(on_host, arrays)])]
