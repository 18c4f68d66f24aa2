import re

import matplotlib.pyplot as plt
import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from examples import gaussian_process


def test_the_fit_is_scikit_learns(tmp_path, capsys):
    gaussian_process.main(tmp_path / "fit.png")
    printed = dict(re.findall(r"(likelihood|length|signal|noise) (-?[\d.]+)", capsys.readouterr().out))

    x, y = gaussian_process.measurements()
    model = GaussianProcessRegressor(kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel()).fit(
        x[:, None], y
    )
    signal, length, noise = np.exp(model.kernel_.theta * [0.5, 1, 0.5])
    want = [model.log_marginal_likelihood(), length, signal, noise]
    np.testing.assert_allclose([*map(float, printed.values())], want, atol=2e-3)

    places = np.linspace(-7, 7, 9)
    mean, deviation = gaussian_process.predict(np.log([length, signal, noise]), x, y, places)
    np.testing.assert_allclose((mean, np.hypot(deviation, noise)), model.predict(places[:, None], True), atol=1e-6)
    assert plt.imread(tmp_path / "fit.png").std() > 0
