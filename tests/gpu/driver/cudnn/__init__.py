"""The real cuDNN, but for the functions that need a handle. Those are computed by NumPy, from the real descriptors."""

import ctypes
from functools import cache

from tests.gpu.driver import headers
from tests.gpu.driver.cudnn import convolution, handles, layers, recurrent
from tests.gpu.driver.cudnn.descriptors import real
from tests.gpu.driver.machine import Refusal

FUNCTIONS = {
    name: function
    for module in (handles, convolution, layers, recurrent)
    for name, function in vars(module).items()
    if name.startswith("cudnn")
}


class StandIn:
    """Passes for a `ctypes.CDLL`. As for the driver, signatures come from the headers."""

    def __init__(self, driver):
        self._driver = driver
        vars(self).update({name: self._callback(name) for name in FUNCTIONS})

    def __getattr__(self, name):
        return getattr(real(), name)

    def _callback(self, name):
        known = headers.constants()

        def call(*arguments):
            machine = self._driver.machine
            with machine.lock:
                try:
                    if machine.injected.get(name):
                        raise Refusal(machine.injected[name].pop())
                    FUNCTIONS[name](machine, *[argument or 0 for argument in arguments])
                except Refusal as refusal:
                    return known.get(f"CUDNN_STATUS_{refusal.args[0]}", known["CUDNN_STATUS_EXECUTION_FAILED"])
                except BaseException as error:  # it cannot pass through C
                    machine.raised = error
                    return known["CUDNN_STATUS_INTERNAL_ERROR"]
            return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *headers.parameters(name))(call)


stand_in = cache(StandIn)
