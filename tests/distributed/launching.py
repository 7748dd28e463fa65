"""Real processes on 127.0.0.1. They are forked from a server that has imported torch, which takes seconds."""

import faulthandler
import importlib
import multiprocessing
import os
import pickle
import random
import runpy
import signal
import socket
import sys
import time
import traceback
import warnings
from multiprocessing.connection import Pipe, wait
from pathlib import Path

ROOT = Path(__file__).parents[2]
TIMEOUT = 150
PRELOADED = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch.distributed.run",
    "pytest",
]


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


def start(function, arguments, log, **variables):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=_as_a_program, args=(function, arguments, log, environment(**variables)))
    process.start()
    return process


def _as_a_program(function, arguments, log, variables):
    import torch

    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # On busy cores, gloo's threads spin for a lock whose holder they have preempted.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    multiprocessing.set_start_method(None, force=True)
    multiprocessing.process._parent_process = None  # learnkit would take it for a loader's worker.
    with open(log, "w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    sys.stdout.reconfigure(line_buffering=True)
    function(*arguments)


def run_script(*arguments):
    sys.argv = list(map(str, arguments))
    sys.path.insert(0, str(Path(sys.argv[0]).absolute().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")


def _run_and_wait(*arguments):
    """The first rank holds the job's store here, and torchrun would keep that until all have ended."""
    run_script(*arguments)
    sys.modules["torch.distributed"].barrier()


def _torchrun(*arguments):
    from torch.distributed.run import main

    main(list(map(str, arguments)))


def two_ranks(arguments, log, **variables):
    """A script in two processes, with no launcher. They write to `{log}0.log` and `{log}1.log`."""
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2}
    return [start(_run_and_wait, arguments, f"{log}{rank}.log", RANK=rank, **variables) for rank in range(2)]


def torchrun(arguments, log, port, per_node=2, nodes=1, node=0):
    where = ["--master-addr", "127.0.0.1", "--master-port", port, "--nnodes", nodes, "--node-rank", node]
    return start(_torchrun, ["--nproc-per-node", per_node, *where, *arguments], log)


def stop(process):
    """SIGTERM first, at which torchrun ends its workers."""
    for end in (process.terminate, process.kill):
        end()
        process.join(40)


def finish(process):
    try:
        process.join(TIMEOUT)
        return process.exitcode
    finally:
        stop(process)


class Job:
    """Processes with the variables that torchrun sets. They are kept from test to test."""

    def __init__(self, size, folder, **variables):
        self.logs = [folder / f"{rank}.log" for rank in range(size)]
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": size}
        self.pipes, self.processes = [], []
        for rank, log in enumerate(self.logs):
            ours, theirs = Pipe()
            with theirs:
                self.processes.append(start(serve, [theirs], log, RANK=rank, LOCAL_RANK=rank, **variables))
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
            os.kill(self.processes[rank].pid, signal.SIGUSR1)
            time.sleep(1)
            failures.append(f"Process {rank} did not finish:\n{self.logs[rank].read_text()[-3000:]}")
        return "\n".join(failures)

    def close(self):
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            pipe.close()
            process.kill()
            process.join()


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
