"""Convolutions with few filters a group, in both layouts."""

import numpy as np
import pytest

from tests.gpu.compare import assert_like_cpu
from tests.nn.test_convolution import arrays_for
from tests.passes.test_thin_convolutions import LAYERS, channels_last, in_layout

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("layout", [np.positive, channels_last])
@pytest.mark.parametrize("name", ["last layer", "in bands"])
def test_values_and_gradients(name, layout):
    assert_like_cpu(in_layout(layout, LAYERS[name][2]), *arrays_for(*LAYERS[name], np.float32))
