"""How much each concept counts towards a prediction, and the photos in which it counts most."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from cfxlib.cache import cached_images
from cfxlib.concepts.channels import as_maps, concept_layer, masked, watching
from cfxlib.data.dataset import Sample
from cfxlib.data.geometry import blurred, resized, square_at
from cfxlib.device import full_precision
from cfxlib.models.classifier import Classifier
from cfxlib.models.predicting import per_sample

CROP = 0.3  # the share of a photo's side that a reference shows: about one part


class Relevance:
    """LRP for ResNets and VGGs. The rest, for which zennit has no rules: gradient x activation."""

    def __init__(self, clf: Classifier, layer: str = "") -> None:
        from torchvision.models import VGG, ResNet

        self.clf, self.layer = clf, concept_layer(clf, layer)
        # zennit's canonizers know torchvision's classes only, and fail silently on look-alikes.
        self.is_lrp = type(clf.network) in (VGG, ResNet)

    @cached_property
    def _network(self) -> nn.Module:
        network = copy.deepcopy(self.clf.network)  # canonizers rewrite weights
        for module in network.modules():
            if isinstance(module, nn.ReLU):
                module.inplace = False
        return network

    @contextmanager
    def _rules(self) -> Iterator[nn.Module]:
        if not self.is_lrp:
            yield self.clf.network
            return
        from zennit.composites import EpsilonGammaBox
        from zennit.torchvision import ResNetCanonizer, VGGCanonizer

        low, high = self.clf.normalise(torch.arange(2.0).view(2, 1, 1, 1)).split(1)
        canonizer = ResNetCanonizer if hasattr(self._network, "layer4") else VGGCanonizer
        composite = EpsilonGammaBox(low, high, gamma=0.1, canonizers=[canonizer()])
        with composite.context(self._network) as network:
            yield network

    @contextmanager
    def _forward(self, images: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The network's inputs, the layer's output and the logits, while the rules hold."""
        with self._rules() as network, torch.enable_grad(), full_precision():
            inputs = self.clf.normalise(images).requires_grad_()
            with watching(network, self.layer) as seen:
                logits = self.clf.logits(network(inputs))
            yield inputs, seen[0], logits

    def _flow(self, source: Tensor, start: Tensor, end: Tensor) -> Tensor:
        """The relevance that arrives at `end`, when `start` of it sets out from `source`."""
        flow = torch.autograd.grad(source, end, start)[0]
        return flow if self.is_lrp else flow * end.detach()

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each concept's summed activation and relevance (N, 2, C), and the predicted classes."""
        with self._forward(images) as (_, output, logits):
            top, predicted = logits.max(1)
            start = top.detach() if self.is_lrp else torch.ones_like(top)
            both = output.detach(), self._flow(top, start, output)
        return torch.stack([as_maps(maps).sum((2, 3)) for maps in both], 1).cpu(), predicted.cpu()

    def heatmaps(self, images: Tensor, channel: int) -> Tensor:
        """(N, H, W): one concept's activation, traced back to the pixels."""
        with self._forward(images) as (inputs, output, _):
            only = torch.arange(as_maps(output).shape[1], device=output.device) == channel
            start = masked(output.detach(), only[:, None, None])
            start = start.clamp(min=0) if self.is_lrp else start  # a ReLU drops the rest
            return self._flow(output, start, inputs).sum(1).cpu()


class References:
    """A set of photos as the classifier perceives them."""

    def __init__(self, clf: Classifier, samples: Sequence[Sample], layer: str = "") -> None:
        self.clf, self.samples, self.layer = clf, samples, layer

    @cached_property
    def relevance(self) -> Relevance:
        """Made when first needed, since not every network has a layer to read concepts at."""
        return Relevance(self.clf, self.layer)

    @cached_property
    def encoded(self) -> tuple[Tensor, Tensor]:
        """`Relevance.encode` for all of the photos, through the cache."""

        def as_rows(images: Tensor) -> Tensor:
            encodings, predicted = self.relevance.encode(images)
            return torch.column_stack([encodings.flatten(1), predicted])

        rows = per_sample(self.clf, self.samples, f"encoded at {self.relevance.layer}", as_rows)
        return rows[:, :-1].unflatten(1, (2, -1)), rows[:, -1].long()

    def pictures(self, channel: int, count: int = 4) -> Tensor:
        """The photos in which a concept is most relevant, cropped to it: (count, 3, S, S)."""
        best = self.encoded[0][:, 1, channel].topk(min(count, len(self.samples))).indices
        images = torch.stack([self.samples[i].image(self.clf.geometry) for i in best])
        # LRP back to the pixels costs some 15 forward passes, and a figure is often drawn twice.
        key = f"{self.clf.key()} {self.relevance.layer} {channel}"
        trace = partial(self.relevance.heatmaps, channel=channel)
        shape, heat = images.shape[2:], cached_images("heatmaps", key, images, trace).clamp(min=0)
        side, crops = int(min(shape) * CROP), []
        # Blurred, so that the peak is a part and not a sharp speck.
        for image, density in zip(images, blurred(heat, side / 6), strict=True):
            y, x = divmod(int(density.argmax()), shape[1])
            crops.append(square_at(image, x, y, side))
        return resized(torch.stack(crops), min(shape))
