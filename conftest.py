"""Runs before anything imports tracegrad: a developer's own settings files must not reach the tests."""

import os

os.environ["TRACEGRAD_CONFIG"] = "off"
