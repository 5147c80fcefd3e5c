"""How much each concept counts towards a prediction, and the photos in which it counts most."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from cfxlib.concepts.channels import as_maps, concept_layer, masked, watching
from cfxlib.data.dataset import Sample
from cfxlib.data.photos import resized
from cfxlib.models.classifier import Classifier
from cfxlib.models.fitting import per_sample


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

    def _explain(
        self, images: Tensor, channel: int | None, to_pixels: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The layer's activation, the relevance there or in the pixels, and the class explained."""
        with self._rules() as network, torch.enable_grad():
            inputs = self.clf.normalise(images).requires_grad_()
            with watching(network, self.layer) as seen:
                logits = network(inputs)
            [output] = seen
            top = nn.functional.one_hot(logits.argmax(1), logits.shape[1]).to(logits)
            start, where = (top * logits.detach() if self.is_lrp else top), logits
            if channel is not None:
                only = torch.arange(as_maps(output).shape[1], device=output.device) == channel
                at_layer = torch.autograd.grad(logits, output, start, retain_graph=True)[0]
                start, where = masked(at_layer, only[:, None, None]), output
            end = inputs if to_pixels else output
            flow = torch.autograd.grad(where, end, start)[0]
        return output.detach(), flow if self.is_lrp else flow * end.detach(), logits.argmax(1)

    def encode(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each concept's summed activation and relevance (N, 2, C), and the predicted classes."""
        *both, predicted = self._explain(images, None, to_pixels=False)
        return torch.stack([as_maps(maps).sum((2, 3)) for maps in both], 1).cpu(), predicted.cpu()

    def heatmaps(self, images: Tensor, channel: int | None = None) -> Tensor:
        """(N, S, S): the relevance that reaches each pixel, through one concept or through all."""
        return self._explain(images, channel, to_pixels=True)[1].sum(1).cpu()


class References:
    """A set of photos as the classifier perceives them."""

    def __init__(self, clf: Classifier, samples: Sequence[Sample], layer: str = "") -> None:
        self.clf, self.samples, self.relevance = clf, samples, Relevance(clf, layer)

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
        images = torch.stack([self.samples[i].view(self.clf.geometry).image for i in best])
        size, crops = min(images.shape[2:]), []
        side = size * 2 // 5
        heat = self.relevance.heatmaps(images, channel).clamp(min=0)[:, None]
        # A window smaller than the crop finds the peak, and so centres it.
        dense = nn.functional.avg_pool2d(heat, side // 2, 2)[:, 0]
        for image, density in zip(images, dense, strict=True):
            peak = torch.tensor(divmod(int(density.argmax()), density.shape[1])) * 2
            top, left = (
                (peak - side // 4).minimum(torch.tensor(image.shape[1:]) - side).clamp(0).tolist()
            )
            crops.append(image[:, top : top + side, left : left + side])
        return resized(torch.stack(crops), size)
