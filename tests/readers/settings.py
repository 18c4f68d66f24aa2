"""Edited settings, in a TOML file and in the environment."""

import os
import tomllib
import warnings
from unittest import mock

from tests.readers.edits import edited_bytes
from tracegrad.configuration import Config

# How each is written in a file, and in a variable; and its value.
GOOD = {
    "threads": ("3", "3", 3),
    "mode": ('"debug"', "debug", "debug"),
    "default_float": ("'float32'", "float32", "float32"),
    "device": ('"cuda:1"', "cuda:1", "cuda:1"),
    "deterministic": ("true", "on", True),
    "warn_float64": ('"raise"', "raise", "raise"),
    "exclude_passes": ('["hoist", "fusion"]', "hoist, fusion", ("fusion", "hoist")),
    "progress": ("false", "0", False),
    "cache": ('"/var/cache/x"', "/var/cache/x", "/var/cache/x"),
    "cache_size": ('"1.5 GB"', "1.5gb", 1_500_000_000),
}
ODD = ["-1", "0", "1e400", "nan", "inf", "0x10", "1_0", "2.5", "true", "[]", "[1]", "[[]]", "{a = 1}", "1979-05-27"]
ODD += [
    "9" * 400,
    "9" * 5000,
    "0x" + "f" * 5000,
    "[" * 3000 + "]" * 3000,
    '""',
    '"~\\u0000"',
    '"~nobody-at-all"',
    '"²"',
]
ODD += ['"٣"', '"1e9 GB"', f'"{"9" * 400} GB"', '". MB"', '"\\ud800"', "07:32:00", '"\\n"']


def _read(variables, culprit):
    with mock.patch.dict(os.environ, variables), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            config = Config()
        except ValueError as error:
            assert culprit in str(error), f"the message does not name its source: {error}"
            return None
    for name, value in dict(vars(config)).items():  # each value is one that code could have set
        if not name.endswith("_passes"):  # whose names wait for a call
            setattr(config, name, value)
        assert getattr(config, name) == value
    return config


def toml(seed, rng, path):
    lines = {name: GOOD[name][0] for name in rng.sample(sorted(GOOD), rng.randint(1, 4))}
    if seed % 2:
        lines[rng.choice(sorted(lines))] = rng.choice([*ODD, *(spelt for spelt, _, _ in GOOD.values())])
    text = "".join(f"{name} = {spelt}\n" for name, spelt in lines.items()).encode()
    path.write_bytes(text if seed % 2 else edited_bytes(text, rng))
    if not (config := _read({"TRACEGRAD_CONFIG": str(path)} | {"TRACEGRAD_CACHE": ""}, str(path))):
        return "refused"
    for name, value in tomllib.loads(path.read_text("utf-8-sig")).items():
        if name in GOOD and repr(value) == repr(tomllib.loads(f"x = {GOOD[name][0]}")["x"]):
            assert getattr(config, name) == GOOD[name][2]


def environment(seed, rng, path):
    name = rng.choice(sorted(GOOD))
    _, spelt, value = GOOD[name]
    text = rng.choice(ODD).strip('"') if seed % 2 else os.fsdecode(edited_bytes(spelt.encode(), rng)).replace("\0", "")
    variable = f"TRACEGRAD_{name.upper()}"
    if not (config := _read({variable: text, "TRACEGRAD_CONFIG": "off"}, variable)):
        return "refused"
    assert text.strip() != spelt or getattr(config, name) == value
