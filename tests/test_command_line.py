import os
import subprocess
import sys

import pytest

import tracegrad as tg
from tracegrad.__main__ import main
from tracegrad.cuda.devices import Device


def run(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True, check=False)


def rows(text):
    return dict(line.strip().partition(" ")[::2] for line in text.splitlines())


def test_info_without_the_cuda_packages_says_what_to_install(tmp_path):
    (tmp_path / "settings.toml").write_text('default_float = "float32"\ncache = "compiled"')
    source = "import runpy, sys; sys.modules['cuda'] = None; runpy.run_module('tracegrad', run_name='__main__')"
    done = run("-c", source, "info", TRACEGRAD_CONFIG=str(tmp_path / "settings.toml"), TRACEGRAD_CACHE="")
    assert (done.returncode, done.stderr) == (0, "")
    found = rows(done.stdout)
    assert all('pip install "tracegrad[cuda13]"' in found[name] for name in ("driver", "cuBLAS", "cuDNN", "NCCL"))
    assert "through mpi4py" in found["library"] and "the size is 1" in found["launcher"]
    assert found["default_float"].split() == ["'float32'", f"({tmp_path / 'settings.toml'})"]
    assert found["folder"].strip() == str(tmp_path / "compiled")


def test_a_bad_file_gives_one_line(tmp_path):
    (path := tmp_path / "settings.toml").write_text("thread = 2")
    done = run("-m", "tracegrad", "info", TRACEGRAD_CONFIG=str(path))
    expected = f"tracegrad: {path}: there is no setting 'thread'; did you mean threads?\n"
    assert (done.returncode, done.stdout, done.stderr) == (1, "", expected)


@pytest.mark.simulated
def test_info_lists_gpus_and_says_why_one_is_of_no_use(gpu, capsys, monkeypatch):
    attribute = Device.attribute
    monkeypatch.setattr(Device, "attribute", lambda self, name: 6 if self.index else attribute(self, name))
    main(["info"])
    found = rows(capsys.readouterr().out)
    assert " GB" in found["cuda:0"] and "is sm_66. Use a GPU of sm_75" in found["cuda:1"]
    assert found["cuBLAS"].endswith("working") and "switched off" in found["cuDNN"]
    with tg.config(cudnn="auto"):
        main(["info"])
    assert rows(capsys.readouterr().out)["cuDNN"].endswith("working")
