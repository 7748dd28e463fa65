"""An epoch of image files: threads decode what is not cached, and whole batches are augmented where they are."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from PIL import Image

from learnkit._utils.memory import giving_way
from learnkit.data.preparation import Preparation
from learnkit.data.sources.indexed import Indexed, Job
from learnkit.data.sources.threads import in_threads
from learnkit.data.sources.workers import Workers
from learnkit.state.rng import mix
from learnkit.vision.loaders.cache import Item, Parcel
from learnkit.vision.loaders.images import Images


@dataclass(eq=False)
class ImageSource(Indexed):
    """It gives the batches that its reader would. That reader's workers run any transforms of the user's."""

    workers: Workers

    def _images(self, augmenting: bool) -> Images | None:
        dataset = self.workers.reader.dataset_for(augmenting)
        return dataset if isinstance(dataset, Images) else None

    def batches(self, skip: int = 0, seed: int | None = None, pin: bool = False) -> Iterator[Any]:
        if (images := self._images(self.augmenting)) is None:
            return super().batches(skip, seed, pin)
        return self._read(lambda job: self._batch(images, job, images.on_host(job[0])), skip, seed)

    def prepared(self, prepare: Preparation, skip: int = 0, seed: int | None = None) -> Iterator[Any]:
        if (images := self._images(self.augmenting)) is None or (device := prepare.gpu) is None:
            return super().prepared(prepare, skip, seed)
        seed = self.epoch_seed(seed)
        parcels = self._read(lambda job: (job, images.missing_from(device, job[0])), skip, seed)
        return self._or_on_host(self._on_gpu(images, parcels, prepare, device), prepare, skip, seed)

    def _or_on_host(self, batches: Iterator[Any], prepare: Preparation, skip: int, seed: int) -> Iterator[Any]:
        """If the GPU has no room to augment a batch even without the caches, the host makes the rest of the epoch."""
        with suppress(torch.OutOfMemoryError):
            for batch in batches:
                yield batch
                skip += 1
            return
        yield from super().prepared(prepare, skip, seed)

    def _read(self, read: Any, skip: int, seed: int | None) -> Iterator[Any]:
        if count := self.workers.threads_for(self.n_batches - skip):
            Image.init()  # Pillow registers most formats at their first use, which is not thread-safe.
        return in_threads(read, self.jobs(skip, seed), count)

    def _on_gpu(
        self, images: Images, parcels: Iterator[tuple[Job, Parcel]], prepare: Preparation, device: torch.device
    ) -> Iterator[Any]:
        """Each batch's missing images are sent before the batch ahead of it is handed over, so its step hides that."""
        prepare.start_pass((cache := images.cache).gpu)
        send = partial(giving_way, cache.send, device)

        def batch(job: Job, sent: dict[int, Item]) -> Any:
            if gone := cache.not_on(device, [row for row in job[0] if row not in sent]):  # The cache has given way.
                sent = sent | send(images.missing_from(device, gone))
            return prepare(self._batch(images, job, cache.on_gpu(device, job[0], sent)))

        arrivals = ((job, send(parcel)) for job, parcel in parcels)
        arrived = next(arrivals, None)
        while arrived is not None:
            ready = giving_way(batch, *arrived)
            arrived = next(arrivals, None)
            yield ready

    def _batch(self, images: Images, job: Job, items: list[Item]) -> Any:
        rows, seed, augmenting = job
        generator = torch.Generator().manual_seed(mix(seed, 0))  # As `seed_globals` seeds torch's for the reader.
        batch, augment = images.batch(rows, items, generator), self.workers.reader.augment
        return augment(batch, generator) if augmenting and augment else batch

    def for_new_items(self, source: Indexed) -> Indexed:
        """For `test_dl`: new files are augmented as these are, so that they too stay on the GPU for `tta`."""
        images, data = self._images(True), source.data
        if images is None or source.workers is None or not self.augments or getattr(data, "item_names", None) is None:
            return source
        augmented = images.of_files([data.raw_item(i) for i in range(len(data))])
        workers = Workers(replace(source.workers.reader, augmented=augmented), source.workers.count)
        return ImageSource(**vars(replace(source, workers=workers)))
