"""Teaching a pretrained classifier the classes of a data set."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cfxlib.cache import agreed, progress
from cfxlib.data.loading import load_dataset
from cfxlib.device import half_precision
from cfxlib.errors import CfxError
from cfxlib.hashing import digest
from cfxlib.models.checkpoints import reshape_layer
from cfxlib.models.classifier import Classifier
from cfxlib.models.predicting import per_sample


@torch.inference_mode(False)
@torch.no_grad()
def fit_head(clf: Classifier, data: Any, penalty: float = 1.0) -> Classifier:
    """A new classifier whose last layer is a logistic regression on the train split.

    :param clf: The classifier, whose other layers are kept. It is not changed.
    :param data: Anything that `load_dataset` takes.
    :param penalty: The weight of the L2 term, for inputs scaled to a mean square of 1.
    """
    data = load_dataset(data)
    missing = set(range(len(data.classes))) - {sample.label for sample in data.train}
    if missing or len(data.classes) < 2:
        names = ", ".join(data.classes[label] for label in sorted(missing))
        raise CfxError(f"Fitting needs 2 classes or more, each with training photos. {names}")
    last, labels = _last_layers(clf), torch.tensor([sample.label for sample in data.train])

    def embed(images: Tensor) -> Tensor:
        runs = _layer_runs(clf, images)
        return torch.cat([runs[name][0].flatten(1) for name in last], 1)

    def fit() -> Tensor:
        return logistic_regression(per_sample(clf, data.train, "embedding", embed), labels, penalty)

    # The last digits of a fit vary with the threads, so processes must share one.
    photos = [digest(sample.content()) for sample in data.train]
    fitted = agreed("heads", digest(clf.key(), clf.geometry, photos, labels, penalty), fit)
    shared = chain(clf.network.parameters(), clf.network.buffers())
    network = copy.deepcopy(clf.network, {id(tensor): tensor for tensor in shared})
    for name, weight in zip(last, fitted[:, :-1].chunk(len(last), 1), strict=True):
        layer: Any = network.get_submodule(name)
        weight = len(last) * weight.reshape(len(weight), *layer.weight.shape[1:])
        layer.bias = nn.Parameter(torch.empty(0))  # it may have had none
        reshape_layer(layer, weight, fitted[:, -1].clone())
    known: dict[str, Any] = {"classes": data.classes, "wordnet_ids": data.wordnet_ids}
    return replace(clf, network=network, is_named=True, origin="own", fitted_on=data.name, **known)


def _layer_runs(clf: Classifier, images: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """The input and output of each layer that gives one vector an image, in the order run."""
    runs: dict[str, tuple[Tensor, Tensor]] = {}
    names = {
        m: name for name, m in clf.network.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)
    }

    def keep(layer: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        if inputs[0][0].numel() == layer.weight[0].numel() and output[0].numel() == len(
            layer.weight
        ):
            runs[names[layer]] = inputs[0], output.flatten(1).clone()

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(keep))
        clf(images)
    return runs


def _last_layers(clf: Classifier) -> list[str]:
    """The layer that gives the scores, or the two whose mean does, as in a distilled DeiT."""
    runs = _layer_runs(clf, clf.probe)
    scores = clf.logits.scores(clf.network(clf.normalise(clf.probe)))
    names = [name for name, (_, output) in runs.items() if output.shape == scores.shape]
    if not names:
        raise CfxError("The network ends in no linear layer that could be fitted.")
    mean = torch.stack([runs[name][1] for name in names[-2:]]).mean(0)
    return names[-2:] if torch.allclose(mean, scores, atol=1e-3) else names[-1:]


def logistic_regression(inputs: Tensor, labels: Tensor, penalty: float) -> Tensor:
    """Weights (classes, D + 1), the last column being the bias."""
    from sklearn.linear_model import LogisticRegression

    mean, is_binary = inputs.mean(0), labels.max() == 1
    scale = (inputs - mean).square().mean().sqrt().clamp(min=1e-12)
    # For two classes scikit-learn fits the difference of their weights, whose penalty is double.
    model = LogisticRegression(C=(2 if is_binary else 1) / penalty, tol=1e-7, max_iter=5000)
    model.fit(((inputs - mean) / scale).double().numpy(), labels.numpy())
    weight = torch.from_numpy(model.coef_).float() / scale
    fitted = torch.column_stack(
        [weight, torch.from_numpy(model.intercept_).float() - weight @ mean]
    )
    return torch.cat([-fitted / 2, fitted / 2]) if is_binary else fitted


def fine_tune(
    clf: Classifier,
    data: Any,
    epochs: int = 30,
    learning_rate: float = 1e-4,
    batch_size: int = 32,
    seed: int = 0,
) -> Classifier:
    """A new classifier with every layer trained, starting from a fitted head.

    :param clf: The classifier to start from. It is not changed.
    :param data: Anything that `load_dataset` takes. Its photos are cropped and mirrored at random.
    :param epochs: Passes over the train split.
    :param learning_rate: AdamW's at the start; it falls to 0 along a cosine.
    :param batch_size: Photos in each step.
    :param seed: For the order of the photos, and their crops.
    """
    from torchvision.transforms import v2

    start, train = fit_head(clf, data), load_dataset(data).train
    network = copy.deepcopy(start.network).requires_grad_(True)  # batch norm keeps its statistics
    crop = v2.RandomResizedCrop(clf.geometry.shape, scale=(0.4, 1.0))
    augment = v2.Compose([crop, v2.RandomHorizontalFlip(), v2.PILToTensor()])
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        batches = [b for _ in range(epochs) for b in torch.randperm(len(train)).split(batch_size)]
        optimiser = torch.optim.AdamW(network.parameters(), learning_rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, len(batches))
        for batch in progress(batches, "fine-tuning"):
            images = torch.stack([augment(train[i].load().photo) for i in batch]) / 255
            labels = torch.tensor([train[i].label for i in batch], device=clf.device)
            with half_precision(clf.device):
                loss = cross_entropy(start.logits(network(clf.normalise(images))), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    network.zero_grad()
    return replace(start, network=network)
