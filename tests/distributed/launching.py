"""Real processes on 127.0.0.1. Run as a program, this is one of them, and runs the tests that it is sent."""

import faulthandler
import importlib
import os
import pickle
import random
import signal
import socket
import subprocess
import sys
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT = 150


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**variables):
    """On CPUs, since two processes cannot share a GPU."""
    path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    usual = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback}
    return os.environ | usual | {name: str(value) for name, value in variables.items()}


def start(arguments, log, pass_fds=(), **variables):
    with open(log, "w") as output:
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment(**variables),
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=pass_fds,
        )


def torchrun(arguments, log, port, per_node=2, nodes=1, node=0, **variables):
    where = ["--master-addr", "127.0.0.1", "--master-port", port, "--nnodes", nodes, "--node-rank", node]
    return start(["-m", "torch.distributed.run", "--nproc-per-node", per_node, *where, *arguments], log, **variables)


def stop(process):
    """SIGTERM first, at which torchrun ends its workers."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(subprocess.TimeoutExpired):
            process.send_signal(number)
            process.wait(40)


def finish(process):
    try:
        return process.wait(TIMEOUT)
    finally:
        stop(process)


class Job:
    """Processes with the variables that torchrun sets. They are kept from test to test, since a start takes seconds."""

    def __init__(self, size, folder, **variables):
        self.logs = [folder / f"{rank}.log" for rank in range(size)]
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size}
        self.pipes, self.processes = [], []
        for rank, log in enumerate(self.logs):
            ours, theirs = Pipe()
            with theirs:
                arguments = ["-m", "tests.distributed.launching", theirs.fileno()]
                self.processes.append(start(arguments, log, [theirs.fileno()], RANK=rank, LOCAL_RANK=rank, **variables))
            self.pipes.append(ours)

    def run(self, module, name, arguments, folder):
        """What went wrong, if anything did."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((module, name, arguments, folder)))
        waiting, deadline, failures = list(self.pipes), time.monotonic() + TIMEOUT, []
        while waiting and (ready := wait(waiting, deadline - time.monotonic())):
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = f"It ended:\n{self.logs[self.pipes.index(pipe)].read_text()[-3000:]}"
                if failure:
                    failures.append(f"Process {self.pipes.index(pipe)}: {failure}")
                    deadline = min(deadline, time.monotonic() + 3)
        for rank in map(self.pipes.index, waiting):
            self.processes[rank].send_signal(signal.SIGUSR1)
            time.sleep(1)
            failures.append(f"Process {rank} did not finish:\n{self.logs[rank].read_text()[-3000:]}")
        return "\n".join(failures)

    def close(self):
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            pipe.close()
            process.kill()
            process.wait()


def serve(pipe):
    import numpy as np
    import torch

    faulthandler.register(signal.SIGUSR1)
    while True:
        module, name, arguments, folder = pickle.loads(pipe.recv_bytes())
        os.chdir(folder)
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "The processes' weights had drifted")  # It would hide a fault.
                getattr(importlib.import_module(module), name)(rank=int(os.environ["RANK"]), **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
