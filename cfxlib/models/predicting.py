"""What a classifier says of a data set's photos, through the cache."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from cfxlib.cache import cached_images, cached_rows, progress
from cfxlib.data.dataset import Sample
from cfxlib.data.geometry import Geometry
from cfxlib.models.classifier import Classifier, keys_held


def per_sample(
    clf: Classifier,
    samples: Sequence[Sample],
    kind: str,
    compute: Callable[[Tensor], Tensor],
    geometry: Geometry | None = None,
) -> Tensor:
    """One cached row for each sample, which `compute` makes from a batch of images.

    The images are what the model sees, unless `geometry` is given.
    """
    seen = geometry or clf.geometry

    def from_samples(batch: list[Sample]) -> Tensor:
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # decoding frees the interpreter
            images = list(pool.map(lambda sample: sample.image(seen), batch))
        return compute(torch.stack(images))

    key, listed = f"{clf.key()} {seen!r} {kind}", progress(samples, "reading photos")
    rows = cached_rows("rows", key, listed, lambda sample: [sample.content()], from_samples)
    return torch.stack(list(rows))


def cached_logits(clf: Classifier, images: Tensor) -> Tensor:
    """Logits (N, classes) on the CPU, kept by the pictures and not by the photos behind them."""
    return cached_images("logits", clf.key(), images, clf)


@keys_held()
def predict(clf: Classifier, samples: Sequence[Sample]) -> Tensor:
    """Class probabilities (N, classes), on the CPU."""
    # A few photos may be a method's, which knows only their pictures and will ask again.
    compute = partial(cached_logits, clf) if len(samples) <= 100 else clf
    return per_sample(clf, samples, "logits", compute).softmax(1)
