"""A real Jupyter kernel, in this Python and with none of the user's profiles."""

import os
import tempfile
import textwrap
from contextlib import contextmanager
from pathlib import Path

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

ROOT = Path(__file__).parents[2]


@contextmanager
def started_kernel(folder):
    with tempfile.TemporaryDirectory() as private:  # a socket's path must be short
        specs = KernelSpecManager(kernel_dirs=[])
        manager = KernelManager(kernel_spec_manager=specs, transport="ipc", ip=f"{private}/socket")
        manager.connection_file = f"{private}/kernel.json"
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        manager.start_kernel(cwd=str(folder), env={**os.environ, "IPYTHONDIR": private, "PYTHONPATH": path})
        try:
            yield manager
        finally:
            manager.shutdown_kernel(now=True)


class Cells:
    """Calling it runs a cell, and gives its result as text; an exception's is its name and message."""

    def __init__(self, client, folder):
        self.client, self.folder = client, folder

    def __call__(self, source):
        self.messages = []
        reply = self.client.execute_interactive(textwrap.dedent(source), output_hook=self.messages.append, timeout=120)
        self.number = reply["content"]["execution_count"]
        if reply["content"]["status"] != "ok":
            return f"{reply['content']['ename']}: {reply['content']['evalue']}"
        self.data = next((x["content"]["data"] for x in self.messages if x["msg_type"] == "execute_result"), {})
        return self.data.get("text/plain")
