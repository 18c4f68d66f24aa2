"""What tracegrad spells out of cuDNN's interface is what the headers say, and all of it is used."""

import gc
import re
from pathlib import Path

import numpy as np
import pytest

import tracegrad as tg
from tests.gpu.compare import on_gpu
from tests.gpu.comparing import normal
from tests.gpu.driver import cudnn, headers
from tracegrad.cuda.devices import get_device
from tracegrad.cudnn import api


def test_prototypes():
    declared = {
        name: (headers.cudnn_result(f"cudnn{name}"), headers.parameters(f"cudnn{name}")) for name in api.PROTOTYPES
    }
    assert declared == api.PROTOTYPES


def test_constants():
    ours = {name: int(value) for name, value in api.Constant.__members__.items()}
    assert ours == {name: headers.constants()[f"CUDNN_{name}"] for name in ours}
    source = "".join(path.read_text() for path in Path(api.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"Constant\.(\w+)", source)) == set(ours)


@pytest.mark.parametrize("direction", ["Fwd", "BwdData", "BwdFilter"])
def test_structs(direction):
    assert list(api.Performance._fields_) == headers.fields(f"cudnnConvolution{direction}AlgoPerf_t")


def test_the_stand_in_leaves_descriptors_to_the_real_library():
    with_handles = {name for name, declared in headers._declarations().items() if "cudnnHandle_t" in declared}
    bound = {f"cudnn{name}" for name in api.PROTOTYPES}
    assert set(cudnn.FUNCTIONS) == bound & with_handles | {"cudnnSetSpatialTransformerNdDescriptor"}


def test_the_version():
    assert 90000 <= tg.dnn.version() == tg.dnn.version(raises=False) < 100000
    with tg.config(cudnn="off"):
        assert tg.dnn.version(raises=False) == -1
        with pytest.raises(tg.cuda.CudaError, match="switched off"):
            tg.dnn.version()


def test_every_bound_function_is_reached(calls, monkeypatch):
    device = get_device()
    monkeypatch.setattr(device, "libraries", {})

    def loss(x, w, theta, params):
        x = tg.nn.conv(tg.nn.spatial_transform(x, theta), w, algo="time_once")
        x, running = tg.nn.batch_norm(tg.nn.local_response_norm(x, 3), None, None)
        y, _ = tg.nn.gru(params, tg.nn.pool(x, (1, 3), mode="sum")[..., 0])
        fixed, _ = tg.nn.batch_norm(x, None, None, tg.stop_gradient(running), training=False)
        return np.sum(np.sin(tg.nn.softmax(y))) + np.sum(fixed**2)

    params = tg.nn.init_recurrent(tg.random.key(0), "gru", 3, 2, dtype=np.float32)
    on_gpu(tg.value_and_grad(loss, (0, 1, 2, 3)))(normal(2, 1, 4, 4), normal(2, 1, 2, 2), normal(2, 2, 3), params)
    with pytest.raises(tg.cuda.CudaError, match="cudnnSetLRNDescriptor failed with CUDNN_STATUS_BAD_PARAM"):
        on_gpu(lambda x: tg.nn.local_response_norm(x, 17))(normal(2, 3))
    device.libraries.pop("cudnn")._recent.clear()
    gc.collect()
    assert set(api.PROTOTYPES) - set(calls) == {"GetVersion"}  # which loading has called
    kinds = [name.removeprefix("Destroy") for name in calls if name.startswith("Destroy")]
    assert [calls[f"Create{kind}"] for kind in kinds] == [calls[f"Destroy{kind}"] for kind in kinds]
