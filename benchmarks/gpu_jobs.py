"""Seven whole jobs on a GPU, beside fastai or transformers' Trainer: in under 8 minutes and with no network.

    python benchmarks/gpu_jobs.py [--data FOLDER] [--jobs photos banking77] [--minutes 7.5]

Each is three epochs in fp16 with validation, from random weights, in a new process. FOLDER, by default $LEARNKIT_DATA,
may hold cifar10.tar.gz, camvid.tar.gz, housing.csv, banking77.csv and wikitext.txt. What it lacks is made up, at the
same size. It needs the `bench` extra. Without a GPU it makes a dry run on the CPU at tiny sizes, which
shows only that the command works.
"""

import os
import tempfile
from pathlib import Path
from statistics import geometric_mean, mean

import jobs
from report import Targets, gpu_command_line, gpu_run, heading, row, shown, summed_up
from trainers import installed
from workers import Failed, Workers


def in_a_new_process(args, function, *arguments):
    """Its result, or why there is none."""
    with Workers(args.threads, args.deadline) as workers:
        try:
            return workers[function].call(function, *arguments)
        except Failed as error:
            return str(error)


def compare(args, name, folder):
    """The peer's time over learnkit's: for the later epochs, and for the whole call."""
    job = jobs.JOBS[name]
    is_real = in_a_new_process(args, job.prepare, folder, args.data, args.size == "tiny")
    if isinstance(is_real, str):
        ours = theirs = is_real
    else:
        ours = in_a_new_process(args, jobs.timed, job.ours, folder, args.size == "tiny", args.device)
        theirs = f"missing: {job.peer}"
        if installed(job.peer):
            theirs = in_a_new_process(args, jobs.timed, job.theirs, folder, args.size == "tiny", args.device)
    if problem := next((times for times in (ours, theirs) if isinstance(times, str)), None):
        later = whole = problem
    else:
        later, whole = mean(theirs.epochs[1:]) / mean(ours.epochs[1:]), theirs.whole / ours.whole
    title = job.title if is_real else f"{job.title} (made up)"
    row(title, job.peer, _seconds(theirs), _seconds(ours), shown(later), shown(whole))
    return later, whole


def _seconds(times):
    if isinstance(times, str):
        return times
    return f"({times.set_up:.2f}) {', '.join(f'{seconds:.2f}' for seconds in times.epochs)}"


def main():
    parser = gpu_command_line(__doc__)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), default=os.environ.get("LEARNKIT_DATA"))
    parser.add_argument("--jobs", nargs="+", choices=jobs.JOBS, default=list(jobs.JOBS))
    os.environ["HF_HUB_OFFLINE"] = "1"
    with gpu_run(parser) as args, tempfile.TemporaryDirectory() as folder:
        if args.data is not None and not args.data.is_dir():
            parser.error(f"{args.data} is not a folder")
        title = "Seconds: in brackets to build the loaders and the model, and then for each epoch"
        heading(title, "job", "peer", "the peer", "learnkit", "later epochs, peer over learnkit", "the whole call")
        found = {name: compare(args, name, Path(folder)) for name in args.jobs}
        later, whole = ({name: ratios[i] for name, ratios in found.items()} for i in range(2))
        added = in_a_new_process(args, jobs.predict_overhead, args.size == "tiny", args.device)
        table = Targets(args.title)
        measure = "Later epochs: the peer's time over learnkit's, geometric mean"
        table.add(measure, summed_up(geometric_mean, later), "at least", 5)
        table.add("The same, for the worst job", summed_up(min, later), "at least", 3)
        table.add("The whole call of three epochs, for the worst job", summed_up(min, whole), "at least", 2)
        table.add("What `predict` adds to a bare half resnet18's call", added, "at most", 0.5, " ms")
        table.finish()


if __name__ == "__main__":
    main()
