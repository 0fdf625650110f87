"""Triton's private names."""

from collections.abc import Callable
from typing import Any

import triton


def direct_launcher(compiled: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """Return a function that launches a compiled kernel on the current stream of the device that is current now.

    It takes all of the kernel's arguments, constants too. PyTorch's compiler launches its own kernels the same way.
    """
    driver, knobs, (x, y, z) = triton.runtime.driver.active, triton.knobs.runtime, (*grid, 1, 1)[:3]
    device, current_stream = driver.get_current_device(), driver.get_current_stream
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launch(*arguments: object) -> None:
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        # Each is a chain of calls, unless someone has put a function or None in its place.
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            compiled[x, y, z](*arguments)
        else:
            run(x, y, z, current_stream(device), function, metadata, None, None, None, *arguments)

    return launch
