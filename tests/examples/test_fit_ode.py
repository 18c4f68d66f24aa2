import numpy as np
from scipy.integrate import solve_ivp

from examples import fit_ode
from examples.fit_ode import DT, START, STEPS, TRUE_RATES


def test_the_solver_agrees_with_scipy():
    a, b, c, d = TRUE_RATES
    times = DT * np.arange(STEPS)
    exact = solve_ivp(
        lambda _, u: u * [a - b * u[1], c * u[0] - d], (0, times[-1]), START, t_eval=times, rtol=1e-10, atol=1e-12
    )
    np.testing.assert_allclose(fit_ode.simulate(TRUE_RATES), exact.y.T, rtol=1e-6)


def test_it_finds_the_rates_and_plots(tmp_path, capsys):
    fit_ode.main(tmp_path / "fit.png")
    fitted = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[:4]]
    np.testing.assert_allclose(fitted, TRUE_RATES, rtol=0.05)
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")
