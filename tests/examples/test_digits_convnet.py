from tests.test_examples import percentage, run


def test_it_learns_the_digits():
    done = run("examples/digits_convnet.py", "--epochs", "5")
    assert percentage(done.stdout) >= 98
    assert "5/5" in done.stderr
