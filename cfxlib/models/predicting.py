"""What a classifier says of a data set's photos, through the cache."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from cfxlib.cache import cached_rows, progress
from cfxlib.data.dataset import Sample
from cfxlib.data.geometry import Geometry
from cfxlib.models.classifier import Classifier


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


def predict(clf: Classifier, samples: Sequence[Sample]) -> Tensor:
    """Class probabilities (N, classes), on the CPU."""
    return per_sample(clf, samples, "logits", clf).softmax(1)
