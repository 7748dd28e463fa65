"""JupyterLab on this machine's loopback, in a headless Chromium."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def jupyter_lab(folder):
    """Yields a function that opens a notebook of `folder` and returns the page."""
    from playwright.sync_api import sync_playwright

    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "Install Chromium, or put its path in CHROMIUM."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    settings = {name: str(folder / ".jupyter") for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    command += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    env = {**os.environ, **settings, "JUPYTER_TOKEN": token, "PYTHONPATH": str(ROOT)}
    server = subprocess.Popen(command, cwd=folder, env=env)
    try:
        _wait_for(port, server)
        with (
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=chromium, args=FLAGS) as browser,
        ):

            def open_notebook(name, height=3000):
                page = browser.new_page(viewport={"width": 1100, "height": height})
                page.set_default_timeout(120_000)
                page.goto(f"http://127.0.0.1:{port}/doc/tree/{name}?token={token}")
                page.wait_for_function(f"{KERNEL}?.status === 'idle'")
                return page

            yield open_notebook
    finally:
        server.terminate()
        server.wait(30)


KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"


def command(page, name):
    page.evaluate("name => { window.jupyterapp.commands.execute(name) }", name)


def _wait_for(port, server):
    for _ in range(240):
        assert server.poll() is None, "JupyterLab did not start."
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)
    raise TimeoutError("JupyterLab did not answer.")
