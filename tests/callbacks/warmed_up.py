"""Importing this runs a fit, so that processes forked afterwards skip torch's slow first calls."""

import os
from tempfile import TemporaryDirectory

from tests.resuming import killed_script

with TemporaryDirectory() as folder:
    start = os.getcwd()
    killed_script(folder)
    os.chdir(start)
