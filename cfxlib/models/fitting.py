"""Teaching a pretrained classifier the classes of a data set."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cfxlib.cache import cached_rows, progress
from cfxlib.data.dataset import Dataset, Sample
from cfxlib.device import half_precision
from cfxlib.errors import CfxError
from cfxlib.models.classifier import Classifier
from cfxlib.models.loading import load_classifier
from cfxlib.models.split import last_linear, sharing_weights


def per_sample(
    clf: Classifier, samples: Sequence[Sample], kind: str, compute: Callable[[Tensor], Tensor]
) -> Tensor:
    """One cached row for each sample, which `compute` makes from a batch of images."""

    def from_samples(batch: list[Sample]) -> Tensor:
        return compute(torch.stack([clf.geometry.image(sample.load().photo) for sample in batch]))

    key = f"{clf.key(whole=True)} {clf.geometry} {kind}"
    listed = progress(samples, "reading photos")
    return torch.stack(
        list(cached_rows("rows", key, listed, lambda s: [s.content()], from_samples))
    )


def predict(clf: Classifier, samples: Sequence[Sample]) -> Tensor:
    """Class probabilities (N, classes), on the CPU."""
    return per_sample(clf, samples, "logits", lambda images: _logits(clf, images)).softmax(1)


def _logits(clf: Classifier, images: Tensor) -> Tensor:
    return clf.head(torch.stack(list(clf.cached_features(images))))


def fit_head(clf: Classifier, data: Dataset, penalty: float = 1.0) -> Classifier:
    """A new classifier whose last layer is a logistic regression on the train split.

    `penalty` is the weight of the L2 term, for inputs scaled to a mean square of 1.
    """
    missing = set(range(len(data.classes))) - {sample.label for sample in data.train}
    if missing or len(data.classes) < 2:
        names = ", ".join(data.classes[label] for label in sorted(missing))
        raise CfxError(f"Fitting needs 2 classes or more, each with training photos. {names}")

    def embed(images: Tensor) -> Tensor:
        seen = []
        layer = clf.head.get_submodule(last_linear(clf.head))
        with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            _logits(clf, images)
        return seen[0].flatten(1)

    labels = torch.tensor([sample.label for sample in data.train])
    problem = (per_sample(clf, data.train, "embedding", embed), labels, len(data.classes), penalty)
    # Cached not for speed alone: the fit's last digits vary with the number of threads.
    [fitted] = cached_rows(
        "heads", "", [problem], list, lambda _: logistic_regression(*problem)[None]
    )
    linear = nn.Linear(fitted.shape[1] - 1, len(fitted), device="meta")
    linear.load_state_dict(
        {"weight": fitted[:, :-1].clone(), "bias": fitted[:, -1].clone()}, assign=True
    )
    network = sharing_weights(clf.network)
    network.set_submodule(last_linear(network), linear)
    known: dict = {"classes": data.classes, "wordnet_ids": data.wordnet_ids}
    return Classifier(network, device=clf.device, **clf.settings() | known)


def logistic_regression(inputs: Tensor, labels: Tensor, classes: int, penalty: float) -> Tensor:
    """Weights (classes, D + 1), the last column being the bias."""
    mean = inputs.mean(0)
    scale = (inputs - mean).square().mean().sqrt()
    scaled = ((inputs - mean) / scale).double()
    weight = scaled.new_zeros(classes, inputs.shape[1], requires_grad=True)
    bias = scaled.new_zeros(classes, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=300, history_size=10, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimiser.zero_grad()
        error = cross_entropy(scaled @ weight.T + bias, labels)
        loss = error + penalty * weight.square().sum() / (2 * len(labels))
        loss.backward()
        return loss

    optimiser.step(closure)
    folded = weight.detach().float() / scale
    return torch.column_stack([folded, bias.detach().float() - folded @ mean])


def fine_tune(
    clf: Classifier,
    data: Dataset,
    epochs: int = 30,
    learning_rate: float = 1e-4,
    batch_size: int = 32,
    seed: int = 0,
) -> Classifier:
    """A new classifier with every layer trained, starting from a fitted head."""
    from torchvision.transforms import v2

    start = fit_head(clf, data)
    network = copy.deepcopy(start.network).requires_grad_(True)  # batch norm keeps its statistics
    crop = v2.RandomResizedCrop(clf.geometry.crop, scale=(0.4, 1.0))
    augment = v2.Compose([crop, v2.RandomHorizontalFlip(), v2.PILToTensor()])
    train = data.train
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        batches = [b for _ in range(epochs) for b in torch.randperm(len(train)).split(batch_size)]
        optimiser = torch.optim.AdamW(network.parameters(), learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(batches))
        for batch in progress(batches, "fine-tuning"):
            images = torch.stack([augment(train[i].load().photo) for i in batch]) / 255
            labels = torch.tensor([train[i].label for i in batch], device=clf.device)
            with half_precision(clf.device):
                loss = cross_entropy(network(clf.normalise(images)), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    network.zero_grad()
    return Classifier(network, device=clf.device, **start.settings())


def classifier_for(model: str | Path | Classifier, data: Dataset) -> Classifier:
    """The model as it is when it knows the data's classes, else with a head fitted to them."""
    clf = model if isinstance(model, Classifier) else load_classifier(model)
    return clf if known_labels(clf, data) else fit_head(clf, data)


def known_labels(clf: Classifier, data: Dataset) -> list[int]:
    """The classifier's number for each class of the data, or nothing if it lacks one."""
    if clf.classes == data.classes:
        return list(range(len(data.classes)))
    names = data.wordnet_ids if clf.wordnet_ids and data.wordnet_ids else data.classes
    matches = [clf.classes_named(name) for name in names]
    labels = [match[0] for match in matches if len(match) == 1]
    return labels if len(set(labels)) == len(names) else []
