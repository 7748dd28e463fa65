"""Images are decoded once, stay on the GPU or in host memory, and are augmented there as on the CPU."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

from learnkit import Boxes, Learner, Picture, Points
from learnkit._utils.host_copies import host_copy
from learnkit._utils.memory import release_caches
from learnkit._utils.tree import map_tensors
from learnkit.callbacks import Checkpoint
from learnkit.vision import ImageDataLoaders, ImageError, SegmentationDataLoaders, aug_transforms, load_image
from tests.data.gpu_counts import counting, free_memory
from tests.helpers import assert_same_bits, at, exact_state, throw

SIZE, N = 32, 24
PIXELS = 3 * SIZE * SIZE
SHAPES = [(60, 80), (80, 60), (45, 100), (20, 24)]
LABELS = {
    "classes": lambda i: ("ab"[i % 2], {}),
    "masks": lambda i: (f"masks/{i}.png", {}),
    "pictures": lambda i: (f"mixed/{i}.png", {"target": Picture()}),
    "points": lambda i: ([(5, 6 + i % 5), (12, 9)], {"target": Points()}),
    "boxes": lambda i: (([[2, 3, 15, 18]] * (i % 3), ["cat"] * (i % 3)), {"target": Boxes()}),
}


@pytest.fixture(autouse=True)
def mixed(save):
    """Smooth photos of four shapes, and their masks."""
    release_caches()
    rng = np.random.default_rng(0)
    for i in range(N):
        shape = SHAPES[i % 4][::-1]
        save(f"mixed/{i}.png", Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize(shape))
        save(f"masks/{i}.png", Image.fromarray(rng.integers(3, size=(4, 4), dtype=np.uint8)).resize(shape, 0))


@pytest.fixture
def opened(monkeypatch):
    files, original = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file: files.append(os.path.relpath(file)) or original(file))
    return files


def loaders(device, kind="classes", **options):
    files, (labels, more) = [f"mixed/{i}.png" for i in range(N)], zip(*map(LABELS[kind], range(N)), strict=True)
    options = {"size": SIZE, "bs": 4, "valid_pct": 0, "num_workers": 0, **more[0], **options}
    if kind == "masks":
        dls = SegmentationDataLoaders.from_pairs(list(zip(files, labels, strict=True)), codes=list("abc"), **options)
    else:
        dls = ImageDataLoaders.from_lists(".", files, labels, **options)
    return Learner(dls, nn.Linear(1, 1), device=device).dls


def epoch(dl, seed=1, **options):
    return [map_tensors(torch.Tensor.cpu, batch) for batch in dl.exact(seed=seed, **options)]


def assert_alike(found, expected):
    """Devices round differently, which may move a pixel at the edge of a mask."""
    for batch, other in zip(found, expected, strict=True):
        if getattr(batch[1], "ndim", 0) == 3 and not batch[1].is_floating_point():
            assert (batch[1] != other[1]).float().mean() < 1e-3
            batch, other = batch[0], other[0]
        torch.testing.assert_close(batch, other, atol=1e-4, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("augment", [True, aug_transforms(flip_vert=True, min_scale=0.7)], ids=["default", "views"])
@pytest.mark.parametrize("kind", LABELS)
def test_after_the_first_epoch_no_file_is_read_and_no_pixel_is_sent(kind, augment, opened):
    dl, expected = (loaders(device, kind, augment=augment, num_workers=2).train for device in ("cuda", "cpu"))
    assert_alike(epoch(dl), epoch(expected))
    expected = epoch(expected, seed=2)
    opened.clear()
    assert_alike(epoch(dl, seed=2), expected)
    assert_alike(epoch(dl, seed=2, skip=4), expected[4:])
    assert not opened
    with counting() as counts:
        list(dl.exact())
    assert counts["h2d"] <= 100 * N and (counts["reads"], counts["blocking_h2d"], counts["now"]) == (0, 0, 0)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kind", "augment", "most"),
    [("classes", False, 4), ("classes", True, 10), ("masks", True, 10), ("classes", aug_transforms(), 29)],
)
def test_a_batch_takes_few_kernels_however_large_it_is(kind, augment, most):
    dl = loaders("cuda", kind, augment=augment, bs=N).train
    with counting() as first:
        list(dl.exact())
    with counting() as counts:
        ((_, y),) = dl.exact()
    assert counts["ops"] <= most and not (first["blocking_h2d"] or first["reads"])
    if kind == "classes":
        assert_same_bits(host_copy(y), y)


@pytest.mark.cuda
@pytest.mark.parametrize(("host_slots", "reopened"), [(N, 0), (10, 6), (0, 16)])
def test_what_the_gpu_has_no_room_for_is_kept_on_the_host_and_sent_a_batch_ahead(opened, host_slots, reopened):
    dl, expected = (loaders(device, cache_mb=host_slots * PIXELS / 2**20).train for device in ("cuda", "cpu"))
    dl.setting.gpu_share = 0.025
    with free_memory(400 * PIXELS):  # That is room for two batches.
        with counting() as first:
            epoch(dl)
        opened.clear()
        with counting() as second:
            found = epoch(dl, seed=2)
        assert len(opened) == reopened
        with counting() as ahead:
            next(dl.ordered().exact())
    assert first["now"] == 8 * PIXELS and second["h2d"] // PIXELS == N - 8 and not second["blocking_h2d"]
    assert ahead["h2d"] // PIXELS == sum(
        row not in dl.dataset.cache.kept_on(dl.setting.live.device) for row in range(8)
    )
    assert_alike(found, epoch(expected, seed=2))


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_a_release_in_mid_epoch_frees_the_memory_and_changes_no_bit(workers):
    dl = loaders("cuda", "masks", augment=aug_transforms(), num_workers=workers).train
    with counting() as filled:
        expected = epoch(dl)
    batches = dl.exact(seed=1)
    found = [map_tensors(torch.Tensor.cpu, next(batches))]
    with counting() as released:
        assert release_caches() and not release_caches()
    assert released["now"] == -filled["now"] < 0
    assert_same_bits([*found, *batches], expected)
    assert not release_caches()


@pytest.mark.cuda
def test_the_cache_gives_way_to_the_loaders_own_allocations():
    other, dl = loaders("cuda", size=4 * SIZE).train, loaders("cuda", augment=aug_transforms()).train
    expected = epoch(dl)
    for loader in (dl, loaders("cuda", augment=aug_transforms()).train):  # To augment, and to send.
        epoch(other)
        with free_memory(100):
            assert_same_bits(epoch(loader), expected)
    release_caches()
    with free_memory(100), pytest.raises(torch.OutOfMemoryError):
        epoch(dl)


@pytest.mark.cuda
def test_augmenting_takes_a_few_batches_of_memory_and_moves_to_the_host_if_that_is_too_much(save):
    for i in range(N):
        save(f"mixed/{i}.png", Image.open(f"mixed/{i}.png").resize((160, 120)))
    dl, on_cpu = (loaders(device, augment=aug_transforms(min_scale=0.35), bs=8).train for device in ("cuda", "cpu"))
    dl.setting.gpu_share, expected, batch = 0, epoch(on_cpu), 8 * PIXELS * 4
    with free_memory(6 * batch), counting() as counts:
        assert_alike(epoch(dl), expected)
    assert counts["h2d"] < 1.2 * 3 * batch  # Only the photos, and no batch from the host.
    batches = dl.exact(seed=1)
    found = [map_tensors(torch.Tensor.cpu, next(batches))]
    with free_memory(int(1.5 * batch)):
        assert_alike([*found, *(map_tensors(torch.Tensor.cpu, later) for later in batches)], expected)
    with free_memory(int(2.5 * batch)):
        assert_alike(epoch(dl), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["classes", "masks"])
def test_small_photos_of_many_sizes_take_few_kernels(kind, save):
    for i in range(N):
        save(f"mixed/{i}.png", (255, 0, 0), (20 + i // 2, 31 - i % 12))
        save(f"masks/{i}.png", Image.new("L", Image.open(f"mixed/{i}.png").size))
    dl = loaders("cuda", kind, augment=aug_transforms(), bs=N).train
    list(dl.exact())
    with counting() as counts:
        list(dl.exact())
    assert counts["ops"] <= 60


@pytest.mark.cuda
def test_files_that_change_take_no_more_memory():
    dl = loaders("cuda", bs=N).train
    with counting() as counts:
        for first in range(4):
            epoch(dl)
            for file in dl.dataset.files[first + 1 :]:
                os.utime(file, (first, first))
    assert counts["now"] == N * PIXELS and counts["h2d"] > 3 * N * PIXELS


@pytest.mark.parametrize(
    ("kind", "label", "edit"),
    [
        ("points", lambda: np.array([[5, 6], [12, 9]]), lambda points: points.fill(7)),
        ("points", lambda: torch.tensor([[5, 6], [12, 9]]), lambda points: points.numpy().fill(7)),
        ("boxes", lambda: ([[2, 3, 15, 18]], ["cat"]), lambda boxes: boxes[0][0].__setitem__(2, 19)),
        ("masks", lambda: np.zeros(SHAPES[0], np.uint8), lambda mask: mask.fill(2)),
    ],
)
def test_a_label_that_is_replaced_or_edited_is_read_again(device, kind, label, edit):
    dl, label = loaders(device, kind, augment=False).train.ordered(), label()
    epoch(dl)
    for change in (lambda label: dl.dataset.labels.__setitem__(0, label), edit):
        change(label)
        fresh = loaders("cpu", kind, augment=False).train.ordered()
        fresh.dataset.labels[0] = label
        assert_alike(epoch(dl), epoch(fresh))


@pytest.mark.parametrize("workers", [0, 2])
def test_only_the_image_or_mask_that_changed_is_read_again(device, workers, opened, save):
    dl = loaders(device, "masks", augment=False, num_workers=workers).train.ordered()
    epoch(dl)
    opened.clear()
    save("mixed/4.png", (255, 255, 255), SHAPES[0][::-1])
    save("masks/9.png", np.full(SHAPES[1], 2, np.uint8))
    for _ in range(2):
        x, y = map(torch.cat, zip(*epoch(dl), strict=True))
        assert (x[4] == 1).all() and (y[9] == 2).all()
    assert sorted(opened) == ["masks/4.png", "masks/9.png", "mixed/4.png", "mixed/9.png"]
    save("masks/9.png", np.full(SHAPES[1], 3, np.uint8))
    with pytest.raises(ImageError, match=r"9\.png holds the value 3"):
        epoch(dl)
    os.remove("mixed/0.png")
    with pytest.raises(FileNotFoundError, match=r"0\.png"):
        epoch(dl)


@pytest.mark.parametrize("augment", [True, aug_transforms()], ids=["default", "views"])
def test_a_fit_resumes_to_the_same_bits_with_an_empty_cache(device, augment):
    def fit(*cbs):
        torch.manual_seed(0)
        dls = loaders(device, augment=augment, num_workers=2, weights=[1, 5] * (N // 2))
        learn = Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, 2)), device=device)
        learn.fit(3, cbs=list(cbs))
        return exact_state(learn)

    cut = at(before_batch=throw(RuntimeError("power cut"), lambda run: run.step == 8))
    with pytest.raises(RuntimeError, match="power cut"):
        fit(Checkpoint("run.pth", every=1), cut)
    assert_same_bits(fit(Checkpoint("run.pth", every=1)), fit())


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("augment", [True, aug_transforms()], ids=["default", "views"])
def test_an_epoch_gives_the_batches_that_a_checkpoint_samples(kind, augment):
    source = loaders("cpu", kind, augment=augment).train.source
    assert_same_bits(list(source.batches(seed=1)), [source.workers.reader[job] for job in source.jobs(0, 1)])


def test_flips_of_a_batch_are_torchvisions_of_each_photo():
    together, singly = ([v2.RandomHorizontalFlip(0.4), *more] for more in ([], [v2.Identity()]))
    assert_same_bits(*(epoch(loaders("cpu", "masks", augment=steps).train) for steps in (together, singly)))


@pytest.mark.parametrize("resize", ["crop", "stretch", "pad"])
def test_a_view_with_no_changes_is_the_validation_image(device, resize, save):
    """A crop may lie anywhere along the photo, so these photos change only across it."""
    for i in range(N if resize == "crop" else 0):
        height, width = SHAPES[i % 4]
        ramp = np.linspace(0, 255, min(height, width)).astype(np.uint8)
        save(f"mixed/{i}.png", np.tile(ramp, (height, 1)) if height > width else np.tile(ramp[:, None], (1, width)))
    dl = loaders(device, augment=aug_transforms(do_flip=False, p_affine=0, max_lighting=0), resize=resize).train
    for (view, _), (plain, _) in zip(epoch(dl.augmented()), epoch(dl.ordered()), strict=True):
        if resize == "pad":  # So may the photo within its margins.
            view, plain = view.mean((2, 3)), plain.mean((2, 3))
        assert (view - plain).abs().mean() < 0.01


def test_images_of_16_bits_keep_their_depth_beside_others(device, save):
    deep = save("mixed/1.png", np.random.default_rng(0).integers(65536, size=(SIZE, SIZE), dtype=np.uint16))
    dl = loaders(device).train.ordered()
    for _ in range(2):
        x = epoch(dl)[0][0]
        assert_same_bits(x[1], load_image(deep))
        assert x.max() <= 1


@pytest.mark.cuda
@pytest.mark.parametrize("augment", [True, aug_transforms()], ids=["default", "views"])
def test_tta_decodes_new_files_once_for_all_its_augmented_passes(augment, opened):
    learn = Learner(loaders("cuda", augment=augment), nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, 2)))
    dl = learn.dls.test_dl([f"mixed/{i}.png" for i in range(N)])
    learn.tta(dl)
    assert opened.count(f"mixed/{N - 1}.png") == 2


def test_reading_threads_end_and_leave_torchs_thread_count_alone(monkeypatch):
    counts, original = set(), Image.open
    monkeypatch.setattr(Image, "open", lambda file: counts.add(torch.get_num_threads()) or original(file))
    torch.set_num_threads(2)
    batches, before = loaders("cpu", num_workers=3).train.exact(), set(threading.enumerate())
    next(batches)
    readers = set(threading.enumerate()) - before
    del batches
    for thread in readers:
        thread.join(30)
    with ThreadPoolExecutor(1) as pool:
        assert (counts, torch.get_num_threads(), pool.submit(torch.get_num_threads).result()) == ({1}, 2, 2)
    assert len(readers) == 3 and not any(thread.is_alive() for thread in readers)


@pytest.mark.cuda
@pytest.mark.parametrize("augment", [True, aug_transforms()], ids=["default", "views"])
def test_a_fit_that_needs_the_caches_memory_gets_it_and_ends_with_the_same_bits(augment):
    class Hungry(nn.Linear):
        def forward(self, x):
            x.new_empty(needs[0], dtype=torch.uint8)
            return super().forward(x.flatten(1))

    def fit(free):
        torch.manual_seed(0)
        learn, needs[0] = Learner(loaders("cuda", augment=augment, bs=2), Hungry(PIXELS, 2)), 0
        learn.fit(1)
        with free_memory(free):
            needs[0] = 100 * PIXELS
            learn.fit(2)
        return exact_state(learn), release_caches()

    needs = [0]
    (roomy, was_kept), (tight, _) = fit(10**9), fit(100 * PIXELS)
    assert_same_bits(tight, roomy)
    assert was_kept


def test_a_checkpoint_describes_aug_transforms_in_the_words_of_release_0_2_0():
    """Other words would refuse to resume that release's runs."""
    dls = loaders("cpu", augment=aug_transforms(), size=16)
    Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(768, 2))).fit(1, cbs=Checkpoint("run.pth"))
    assert torch.load("run.pth")["fits"][0]["facts"]["the augmentation"] == [
        "PhotoAugment(steps=[RandomView(do_flip=True, flip_vert=False, max_rotate=10.0, max_zoom=1.1, max_warp=0.2, "
        "p=0.75, min_scale=1.0), RandomLighting(max_lighting=0.2, p=0.75)], "
        "read=ReadImage(size=(16, 16), resize='crop'))"
    ]
