"""Train for a few steps in each precision, note their time and memory, and undo it all."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Integral
from statistics import median, median_high
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.cancel import CancelEpochException, CancelFitException
from learnkit._utils.errors import NonFiniteError, is_out_of_memory
from learnkit._utils.notices import say
from learnkit._utils.torch_private import watching_results
from learnkit._utils.tree import count_rows, tensors
from learnkit.callbacks import MixedPrecision
from learnkit.checkpoint.trial import trial
from learnkit.engine.events import Callback, Run
from learnkit.engine.graphs.report import report
from learnkit.engine.loop import Loop
from learnkit.engine.optim import groups as optim
from learnkit.precision import DTYPES, Precision, pins_of, precision_of, set_precision
from learnkit.precision.cpu_kernels.overrides import has_cpu_arithmetic

WARM_UP = 5  # The audit, the optimizer's state, any compiling and the capture of CUDA graphs fall into these steps.
WATCHED = 2  # Steps whose memory is counted. One of them may be an epoch's short last batch.


@dataclass
class Measured:
    """A step's median seconds, the wait for its data, and its peak bytes; or else why training `failed`."""

    seconds: float = float("nan")
    waited: float = float("nan")
    memory: int = 0
    rows: int = 0
    pins: int = 0
    skipped: int = 0
    failed: str = ""
    graphs: tuple[str, ...] = ()  # Sentences on what CUDA graphs replayed.


class Benchmark(dict[str, Measured]):
    """What was measured, by precision."""

    device: torch.device

    def _cells(self) -> list[list[str]]:
        table, base = [["precision", "step", "data", "items/s", "peak memory", "time", "memory", ""]], self.get("fp32")
        for name, found in self.items():
            cells = [""] * 6
            if not found.failed:
                cells[:2] = f"{found.seconds * 1e3:,.2f} ms", f"{found.waited * 1e3:,.2f} ms"
                cells[2:4] = f"{found.rows / (found.seconds + found.waited):,.0f}", f"{found.memory / 1e6:,.2f} MB"
                if base is not None and not base.failed:
                    cells[4:] = f"{found.seconds / base.seconds:.2f}×", f"{found.memory / base.memory:.2f}×"
            notes = [f"{n} {what}" for n, what in ((found.pins, "pinned"), (found.skipped, "skipped")) if n]
            table.append([name, *cells, found.failed or ", ".join(notes)])
        return table

    def _caption(self) -> str:
        text = f"Training steps on {self.device}. Data is the wait for batches; time and memory are over fp32's."
        lacking = [name for name in self if name != "fp32" and not has_cpu_arithmetic(DTYPES[name])]  # type: ignore[index]
        if self.device.type == "cpu" and lacking:
            text += f"\nThis CPU has no {' or '.join(lacking)} arithmetic: half precision can save memory, not time."
        reports = {name: found.graphs for name, found in self.items() if found.graphs}
        if len(set(reports.values())) == 1:
            return "\n".join([text, *next(iter(reports.values()))])
        return "\n".join([text, *(f"{name}: {line}" for name, lines in reports.items() for line in lines)])

    def __repr__(self) -> str:
        table = self._cells()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), note]).rstrip()
            for name, *cells, note in table
        ]
        return "\n".join([*lines, self._caption()])

    def _ipython_display_(self) -> None:
        """`benchmark` has printed it, so at the end of a cell it would show twice. `print` shows it again."""


def benchmark(
    new_loop: Callable[[], Loop],
    lr: optim.PerGroup | None,
    wd: optim.PerGroup | None,
    steps: int,
    precisions: Precision | Iterable[Precision],
) -> Benchmark:
    chosen = [precisions] if isinstance(precisions, str) else list(precisions)
    if not chosen or not all(name in DTYPES for name in chosen):
        raise ValueError(f"The precisions must be among {', '.join(map(repr, DTYPES))}, not {chosen}.")
    if not isinstance(steps, Integral) or steps < 1:
        raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}.")
    found = Benchmark()
    for precision in chosen:
        loop, stopwatch = new_loop(), _Stopwatch(steps)
        run, found.device, switches = loop.run, loop.run.device, precision != precision_of(loop.run.model)
        try:
            with trial(loop):
                if switches:
                    set_precision(run.model, precision)
                    run.cbs = [cb for cb in run.cbs if cb.half_settings is None]
                    run.cbs += [] if precision == "fp32" else [MixedPrecision(precision)]
                optim.set_hypers(run.opt, lr, wd)
                run.n_epochs, run.cbs = WARM_UP + steps + WATCHED, [stopwatch, *run.cbs]
                loop.fit()
                found[precision] = stopwatch.result(len(pins_of(run.model)) if precision != "fp32" else 0)
                found[precision].graphs = () if loop.graphs is None else tuple(report(loop.graphs))
        except (RuntimeError, MemoryError, NonFiniteError) as error:
            if not switches and not is_out_of_memory(error):
                raise
            found[precision] = Measured(failed=f"{type(error).__name__}: {error}".splitlines()[0][:200])
    say(repr(found))
    return found


class _Stopwatch(Callback):
    """Times whole optimizer steps, and then watches the memory of further ones."""

    predictable = True

    def __init__(self, steps: int) -> None:
        self.steps, self.done = steps, 0
        self.timings: list[tuple[float, float, int]] = []
        self.seconds = self.waited = 0.0
        self.rows = self.skipped = self.peak = 0
        self.watch, self.watching = ExitStack(), False

    def result(self, pins: int) -> Measured:
        if not self.watching:
            raise ValueError("A callback cancelled the fit before there were steps to measure. Remove it for now.")
        usual = median_high(rows for *_, rows in self.timings)
        seconds, waited, rows = map(median, zip(*(step for step in self.timings if step[2] >= usual), strict=True))
        return Measured(seconds, waited, self.peak, int(rows), pins, self.skipped)

    def around_run(self, run: Run) -> Iterator[None]:
        with self.watch:
            yield

    def before_train(self, run: Run) -> None:
        self.last = time.perf_counter()

    def before_batch(self, run: Run) -> None:
        if self.done == WARM_UP + self.steps and not self.watching:
            self.watching = True
            self.watch.enter_context((self._cuda_peak if run.device.type == "cuda" else self._tensor_peak)(run))
        self.waited += self._lap(run.device)
        self.rows += count_rows(run.xb)

    def batch_done(self, run: Run) -> None:
        self.seconds += self._lap(run.device)
        self.skipped += run.skipped
        if run.will_step:
            self._step_done()

    def after_train(self, run: Run) -> None:
        if self.rows:  # The epoch ended with a step on accumulated gradients.
            self.seconds += self._lap(run.device)
            self._step_done()
        raise CancelEpochException

    def _step_done(self) -> None:
        if self.done + 1 == WARM_UP + self.steps + WATCHED:
            raise CancelFitException
        if self.done >= WARM_UP and not self.watching:
            self.timings.append((self.seconds, self.waited, self.rows))
        self.done, self.seconds, self.waited, self.rows = self.done + 1, 0.0, 0.0, 0

    def _lap(self, device: torch.device) -> float:
        if device.type in ("cuda", "mps"):
            torch.accelerator.synchronize(device)
        before, self.last = self.last, time.perf_counter()
        return self.last - before

    @contextmanager
    def _cuda_peak(self, run: Run) -> Iterator[None]:
        """What torch reserves, since the activations in a CUDA graph do not count as allocated."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(run.device)
        yield
        self.peak = torch.cuda.max_memory_reserved(run.device)

    @contextmanager
    def _tensor_peak(self, run: Run) -> Iterator[None]:
        """Only CUDA's allocator keeps a peak, so elsewhere count what each op returns for as long as it lives."""
        alive = {0: _bytes_held(run)}

        def note(args: Any, result: Any) -> None:
            given = {id(storage) for storage in _storages(args)}
            for storage in _storages(result):
                if id(storage) not in given and id(storage) not in alive:
                    alive[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, alive.pop, id(storage)).atexit = False
                    self.peak = max(self.peak, sum(alive.values()))

        with torch.compiler.set_stance("force_eager"), watching_results(note):
            yield


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    return [t.untyped_storage() for t in tensors(tree) if t.layout == torch.strided and not t.is_meta]


def _bytes_held(run: Run) -> int:
    """On the device, before a step: the weights, the optimizer's state and the batch."""
    model = run.model
    held: list[Tensor] = tensors([*model.parameters(), *model.buffers(), *run.opt.state.values()])
    here = [t for t in (*held, *tensors((run.xb, run.yb))) if t.device.type == run.device.type]
    return sum(t.numel() * t.element_size() for t in dict.fromkeys(here))
