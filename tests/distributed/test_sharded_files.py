"""The files of a sharded checkpoint: damage, backups, a full disk, and those of an earlier release."""

import errno
import shutil
from pathlib import Path

import pytest
import torch

from learnkit import CheckpointError
from learnkit.callbacks import Checkpoint
from tests.distributed.sharded import learner, weights
from tests.fixtures import released_runs
from tests.helpers import assert_same_bits


def on_first_rank(learn, work):
    learn.world.gather(None)
    if learn.world.rank == 0:
        work()
    learn.world.gather(None)


def trained():
    (learn := learner("fp32", bs=36).shard()).fit(1, cbs=Checkpoint("run.pth"))
    return learn


def test_damage_inside_a_shard_is_found(rank):
    learn = trained()
    values = weights(learn)["embed.weight"][-1].numpy().tobytes()  # The last rank has this row.

    def zero_one_row():
        file = next(file for file in Path("run.pth.shards").glob("*/*.distcp") if values in file.read_bytes())
        file.write_bytes(file.read_bytes().replace(values, bytes(len(values))))

    on_first_rank(learn, zero_one_row)
    with pytest.raises(CheckpointError, match=r"is damaged: .* does not match its checksum"):
        learner("fp32").load("run.pth")
    with pytest.raises(CheckpointError, match="is damaged"):
        trained()


def test_backups_still_load_after_training_continues(rank):
    learn = trained()
    expected, copies = weights(learn), ["backup.pth", "run.pth.bak", "elsewhere/run.pth"]

    def back_up():
        shutil.copytree("run.pth.shards", "elsewhere/run.pth.shards")
        for copy in copies:
            shutil.copy("run.pth", copy)

    on_first_rank(learn, back_up)
    for remaining in (copies, copies[1:]):
        learner("fp32", bs=36).shard().fit(2, cbs=Checkpoint("run.pth", resume=False))
        assert_same_bits([weights(learner("fp32").load(copy)) for copy in remaining], [expected] * len(remaining))
        on_first_rank(learn, lambda: Path("backup.pth").unlink(missing_ok=True))


@pytest.mark.parametrize("room", [0, 5000])
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint(rank, room):
    resource = pytest.importorskip("resource")
    learn = trained()
    expected, limits = weights(learn), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room if rank == 1 else limits[0], limits[1]))
    try:
        with pytest.raises(OSError, match=r"shards of .*run\.pth in process 1: File too large") as caught:
            learn.fit(1, cbs=Checkpoint("run.pth"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG and len(str(caught.value).splitlines()) <= 2
    assert_same_bits(weights(learner("fp32").load("run.pth")), expected)


def test_an_edit_of_a_sharded_model_is_refused(rank):
    trained()
    edited = learner("fp32", bs=36)
    edited.model.head.register_forward_hook(lambda module, args, output: 2 * output)
    with pytest.raises(CheckpointError, match="the model computes other values"):
        edited.shard().fit(1, cbs=Checkpoint("run.pth"))


def test_a_sharded_run_of_an_earlier_release_resumes_to_its_result(rank):
    learn, archive = released_runs.SHARDED.build(), Path(released_runs.__file__).parent / "runs-0.2.0/sharded.zip"
    on_first_rank(learn, lambda: shutil.unpack_archive(archive, "."))
    expected = torch.load("expected.pt")
    assert released_runs.train(released_runs.SHARDED, learn) == expected["steps_left"]
    torch.testing.assert_close(released_runs.results(learn), {key: expected[key] for key in ("losses", "preds")})
