"""The transforms that users call: trace, run a pass, hand over."""

from tracegrad.places import ipython_shell

if ipython_shell():
    from tracegrad.transforms.reloading import teach_autoreload

    teach_autoreload()
