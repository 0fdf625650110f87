"""Run Triton's real JIT and launcher on a machine without a GPU, against a CUDA driver that does nothing.

No kernel runs, so results are garbage, but the host does all of its work up to the driver. It needs Linux and gcc.
"""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.backends.nvidia import driver as nvidia

import hf_mhc.kernels.triton
from hf_mhc.kernels import dispatch

_CAPABILITY, _STREAM = (9, 0), 7
# Triton uses the answers of these calls. All the driver's other functions only report success.
_ANSWERS = """
#include <stdint.h>
typedef struct { unsigned grid[3], block[3], shared_bytes; void *stream; } Config;
void (*listener)(const Config *, void *, void **);
static uintptr_t handles;

int cuCtxGetCurrent(uintptr_t *context) { *context = 1; return 0; }
int cuModuleLoadData(uintptr_t *module, void *image) { *module = ++handles; return 0; }
int cuModuleGetFunction(uintptr_t *function, void *module, char *name) { *function = ++handles; return 0; }
/* Attribute 0 is the most threads of a block. */
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = attribute ? 0 : 1024; return 0; }
/* Triton compares only the size of shared memory. */
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 200 << 10; return 0; }
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { *value = pointer; return 0; }
int cuLaunchKernelEx(const Config *config, void *function, void **parameters, void **extra) {
    if (listener) listener(config, function, parameters);
    return 0;
}
"""


class Config(ctypes.Structure):
    """The first fields of CUDA's `CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


_Listener = ctypes.CFUNCTYPE(None, ctypes.POINTER(Config), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


class StubDriver:
    """Makes this process run connections on CPU tensors with the Triton backend. This cannot be undone."""

    def __init__(self) -> None:
        self.stream = _STREAM
        # The folder must stay, because Triton links each new launcher to the library in it.
        self._folder = tempfile.TemporaryDirectory()
        self._library = ctypes.CDLL(str(_build(Path(self._folder.name))), ctypes.RTLD_GLOBAL)
        os.environ.update({"TRITON_LIBCUDA_PATH": self._folder.name, dispatch.BACKEND_VARIABLE: "triton"})
        driver = nvidia.CudaDriver()
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: self.stream
        driver.get_device_capability = lambda device: _CAPABILITY
        triton.runtime.driver.set_active(driver)
        hf_mhc.kernels.triton.DEVICES = ("cpu",)
        dispatch._triton_objection = lambda streams, further_logits: None

    def listen(self, listener: Callable[[Config, int, Any], None]) -> None:
        """Call `listener` at each launch with its config, its function's handle, and each parameter's address."""
        self._listener = _Listener(lambda config, function, parameters: listener(config[0], function, parameters))
        ctypes.c_void_p.in_dll(self._library, "listener").value = ctypes.cast(self._listener, ctypes.c_void_p).value


def _build(folder: Path) -> Path:
    """Compile a `libcuda.so.1` that has every function which Triton's own C code names."""

    def functions(code: str) -> set[str]:
        return set(re.findall(r"\bcu[A-Z]\w*(?=\()", code))

    sources = (Path(nvidia.__file__).with_suffix(suffix).read_text() for suffix in (".c", ".py"))
    # CUDA's header renames some functions to a later version.
    wanted = {name + version for name in functions("".join(sources)) for version in ("", "_v2", "_v3")}
    code = _ANSWERS + "".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(wanted - functions(_ANSWERS)))
    library = folder / "libcuda.so.1"
    command = ["gcc", "-x", "c", "-", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", str(library)]
    subprocess.run(command, input=code, text=True, check=True)
    return library
