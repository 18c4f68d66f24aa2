"""A tiny shared library that passes for libcuda.so.1 and for cuBLAS, and hands every call to Python.

The callbacks take their signatures from NVIDIA's headers, so a wrong prototype in tracegrad sends wrong arguments.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.gpu.driver import calls, cublas_calls, headers, memory_calls
from tests.gpu.driver.machine import Refusal

FUNCTIONS = {
    name: function
    for module in (calls, memory_calls, cublas_calls)
    for name, function in vars(module).items()
    if name.startswith("cu")
}
_CUBLAS = [name for name in FUNCTIONS if name.startswith("cublas")]
_SOURCE = """
#include <stdint.h>
#include <string.h>
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status) {
    *out = strcmp(name, "cuGetProcAddress") ? lookup(name) : (void *)cuGetProcAddress_v2;
    if (status) *status = !*out;
    return 0;
}
"""
# An indirect function is resolved when it is looked up, so it needs no signature here.
_EXPORT = (
    'static void *find_{0}(void) {{ return lookup("{0}"); }}\nvoid {0}(void) __attribute__((ifunc("find_{0}")));\n'
)


class Library:
    machine = None  # between tests there is none, and CUDA sees no device

    def __init__(self):
        self._callbacks = {name: self._callback(name) for name in FUNCTIONS}
        addresses = {name.encode(): ctypes.cast(call, ctypes.c_void_p).value for name, call in self._callbacks.items()}
        self._lookup = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(addresses.get)
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "libcuda.so.1"))
            source = _SOURCE + "".join(map(_EXPORT.format, _CUBLAS))
            command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", path]
            subprocess.run(command, input=source, text=True, check=True)
            self.dll = ctypes.CDLL(path)
        ctypes.c_void_p.in_dll(self.dll, "lookup").value = ctypes.cast(self._lookup, ctypes.c_void_p).value
        # The loader prefers a library of that name that is already loaded, so no path changes, here or in children.
        assert ctypes.CDLL("libcuda.so.1")._handle == self.dll._handle, "the real driver was loaded before the stand-in"

    def _callback(self, name):
        known = headers.constants()
        prefix, unexpected = ("CUBLAS_STATUS_", "INTERNAL_ERROR") if name in _CUBLAS else ("CUDA_ERROR_", "UNKNOWN")

        def call(*arguments):
            machine = self.machine
            if machine is None:
                return known["CUDA_ERROR_NO_DEVICE"]
            with machine.lock:
                try:
                    if machine.injected.get(name):
                        raise Refusal(machine.injected[name].pop())
                    if not machine.started and name not in ("cuInit", "cuDriverGetVersion"):
                        raise Refusal("NOT_INITIALIZED")
                    FUNCTIONS[name](machine, *[argument or 0 for argument in arguments])
                except Refusal as refusal:
                    return known.get(prefix + refusal.args[0], known["CUBLAS_STATUS_EXECUTION_FAILED"])
                except BaseException as error:  # it cannot pass through C
                    machine.raised = error
                    return known[prefix + unexpected]
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *headers.parameters(name))(call)


install = cache(Library)
