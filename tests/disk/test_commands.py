import re

import numpy as np
import pytest

import tracegrad as tg
from tracegrad.__main__ import main
from tracegrad.disk import store


def test_list_and_clear(cache, capsys):
    def printed(action):
        main(["cache", action])
        return capsys.readouterr().out

    def loss(w):
        return (w * w).sum()

    assert printed("list") == f"0 entries, 0 B of at most 500 MB in {cache}\n"
    loss.__name__ += "\x1b[2J\n"
    tg.jit(loss, dynamic={"w": 0})(np.ones((2, 3), "float32"))
    folder = next(cache.iterdir())
    (folder / ("0" * 64)).write_text("rubbish")
    (folder / "notes.txt").write_text("not ours")
    listed = printed("list")
    assert re.search(r"kB  loss\\x1b\[2J\\n\(.*f32\[\?, 3\].*\) in test_commands\.py\n", listed)
    assert "(damaged)" in listed
    assert printed("clear").startswith(f"removed {listed.count(chr(10)) - 1} entries")
    assert ([path.name for path in folder.iterdir()], store.files()) == (["notes.txt"], [])

    folder.chmod(0o777)
    with pytest.raises(SystemExit, match="only this user can write to"):
        printed("list")
    with tg.config(cache="off"):
        assert printed("list") == printed("clear") == "off\n"
