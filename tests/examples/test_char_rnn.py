import re

from tests.test_examples import run


def test_it_learns_and_writes():
    done = run("examples/char_rnn.py", "--steps", "150")
    bits, baseline = map(float, re.search(r"([\d.]+) bits per character, against ([\d.]+)", done.stdout).groups())
    assert bits < baseline - 1
    samples = re.findall(r"sample: (.{101})\n", done.stdout)
    assert len(set(samples)) == 3
    assert "150/150" in done.stderr
