"""Triton's private names."""

from collections.abc import Callable
from typing import Any

import triton


def direct_launcher(compiled: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """Return a function that launches a compiled kernel on the current stream of the device that is current now.

    It takes all of the kernel's arguments, constants too. PyTorch's compiler launches its own kernels the same way.
    """
    driver = triton.runtime.driver.active
    knobs = triton.knobs.runtime
    x, y, z = (*grid, 1, 1)[:3]
    # These are looked up once, because each lookup would add to the time of every launch.
    device = driver.get_current_device()
    current_stream = driver.get_current_stream
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata

    def launch(*arguments: object) -> None:
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        # A profiler's hooks need Triton's full launch. A hook is a list of `calls`, a plain function, or None.
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            compiled[x, y, z](*arguments)
        else:
            run(x, y, z, current_stream(device), function, metadata, None, None, None, *arguments)

    return launch
