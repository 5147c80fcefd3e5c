# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # CoLa-DCE: paint the change, concept by concept
#
# A swap points at regions, but its result is a collage that no one could photograph. **Can we see
# the same bird, in the same pose, as the other species, and know which of the classifier's
# concepts changed?** LDCE {cite:p}`farid2023` paints such a picture with a diffusion model.
# CoLa-DCE {cite:p}`motzkus2025` limits the painting to a few concepts, and shows them.
#
# ```{admonition} Goals
# - Steer a diffusion model with a classifier's gradient, and filter that gradient by consensus.
# - Choose a target that is near the photo, as the classifier sees it.
# - Confine the change to $k$ concepts, and each concept to its place.
#
# About 25 minutes to read, and one or two to run in the `demo` profile.
# ```

# %% tags=["parameters"]
profile = "demo"  # the data, models and sizes [demo|photos|paper]
data = ""  # the profile's data folder; empty draws or downloads it
seed = 0  # which photos are explained, and with which distractors [0..1000000]
queries = 0  # photos behind a row of a table; 0 is the profile's number [0..100000]
example = 0  # which of the surest queries the pictures follow [0..100]
k = 20  # the number of concepts that may change [1..512]

# %% tags=["imports"]
from itertools import pairwise

import torch
from IPython.display import HTML

from cfxlib.course.lab import Lab
from cfxlib.course.showing import compare, curves, say, show, show_results, value
from cfxlib.course.tables import stored
from cfxlib.data.geometry import resized
from cfxlib.diffusion.concepts import class_gradient, select_concepts
from cfxlib.diffusion.relevance import References
from cfxlib.diffusion.sampler import generate, paint, seeded_noise, timesteps
from cfxlib.diffusion.targets import choose_target
from cfxlib.models.labels import known_labels
from cfxlib.models.predicting import predict
from cfxlib.plots.painting import difference, painting_figure, painting_player
from cfxlib.plots.style import sheet
from cfxlib.words import short

# %%
lab = Lab(profile, data, seed, queries, family="diffusion")
clf, model, query = lab.clf, lab.painter, lab.examples[example]
image, target = query.sample.view(clf.geometry).image[None], query.target
references = References(clf, lab.data.train)
painted = paint(model, clf, image, [target], lab.settings("cola-dce", k=k), keep_frames=True)

# %% tags=["remove-input"]
show(
    painting_figure(painted, clf.classes, references),
    f"A counterfactual and its strongest concepts, after the paper's Figures 1, 2 ({lab.about}).",
)

# %% [markdown]
# The top row is the explanation. Each row under it is one **concept**: a channel of a late layer of
# the classifier. The bar says whether the target needs more or less of it, the next picture says
# where, and the strip shows what the channel responds to in other photos. The rest of the chapter
# builds this figure.
#
# ## Diffusion in brief
#
# A *latent* diffusion model has two parts {cite:p}`rombach2022`. An autoencoder squeezes a photo
# into a small grid $z_0$, the **latent**, and back. A **denoiser** is trained to look at a noised
# latent and guess the noise $\epsilon$ that was added:
#
# $$
# z_t = \sqrt{\bar\alpha_t}\, z_0 + \sqrt{1 - \bar\alpha_t}\, \epsilon
# $$ (noising)
#
# The share of signal $\bar\alpha_t$ falls from 1 to 0 as the time $t$ grows. Given a guess of
# $\epsilon$, {eq}`noising` can be solved for a guess of the clean $z_0$, and then written again for
# a slightly earlier time. That is one step of the DDIM sampler {cite:p}`song2021`. Many steps turn
# pure noise into a picture. The denoiser can be told a class, or left without one.

# %% tags=["hide-input"]
if model.classes:  # a model that takes prompts has no list of classes
    labels = list(range(len(model.classes)))[:12]
    show(
        sheet(generate(model, labels, steps=15).split(6), [model.classes[n] for n in labels]),
        f"One unselected sample a class, from pure noise ({lab.data.name}, {model.size} pixels). "
        "This is a small model that trains on a CPU.",
    )

# %% [markdown]
# ## LDCE: let the classifier steer
#
# LDCE noises the photo part of the way, and denoises it while the classifier pushes. The danger is
# that a classifier's gradient is mostly *adversarial*: it points to faint patterns that fool this
# one network and mean nothing. So LDCE asks for a second opinion. The denoiser's guess with the
# target class, minus its guess with none, is its own direction towards the target:
#
# $$
# \Delta = \epsilon_c - \epsilon_u
# $$
#
# At each position of the latent, the **consensus filter** keeps the classifier's push only if it
# is within an angle $\gamma$ of $\Delta$. Call what is left $u$. With $g_d$ the gradient of the
# distance to the original, the sampler steps with
#
# $$
# \hat\epsilon = \epsilon_u + s\, \lVert\Delta\rVert
# \Big(\lambda_c \frac{u}{\lVert u \rVert} + \lambda_d \frac{g_d}{\lVert g_d \rVert}\Big)
# $$ (ldce)
#
# $\Delta$ gates and scales the push, but is never added: the change is the classifier's.

# %% tags=["nbval-check-output"]
s = lab.settings("ldce", sampler="paper", steps=2, angle=70)  # the paper takes 191 steps
no_class, wanted = (model.conditions(clf.classes, [c]) for c in (None, target))
times, z0 = timesteps(model, s.signal, s.steps), model.encode(image)
a = model.signal(times[0])
z = a**0.5 * z0 + (1 - a) ** 0.5 * seeded_noise(z0.shape[1:], [0]).to(z0)
for now, then in pairwise(times):
    z, a, b = z.detach().requires_grad_(), model.signal(now), model.signal(then)
    free = model.noise(z, now, no_class)
    delta = (model.noise(z, now, wanted) - free).detach()
    guess = resized(model.decode((z - (1 - a) ** 0.5 * free) / a**0.5), 224).clamp(0, 1)
    [g_c] = torch.autograd.grad(clf(guess).log_softmax(1)[0, target], z, retain_graph=True)
    [g_d] = torch.autograd.grad((guess.cpu() - image).abs().sum(), z)
    u = -g_c * (torch.cosine_similarity(-g_c, delta, eps=1e-20).acos().rad2deg() <= s.angle)
    push = s.class_weight * u / u.norm() + s.distance_weight * g_d / g_d.norm()
    noise = free + s.scale * delta.norm() * push
    z = b**0.5 * (z - (1 - a) ** 0.5 * noise) / a**0.5 + (1 - b) ** 0.5 * noise

ours = resized(model.decode(z), 224).clamp(0, 1).cpu()
assert (paint(model, clf, image, [target], s).images - ours).abs().mean() < 0.005
print("latent:", tuple(z.shape), "- times:", times)

# %% [markdown]
# From here on the `demo` and `photos` profiles use the library's fast settings of this sampler,
# which chapter 7 explains and compares with the paper's. The slider shows the sampler's guess of
# the finished picture at each step, beside what has changed so far. The probability under it can
# jump about, because the classifier is shown each guess moved a little.

# %%
HTML(painting_player(painted, clf.classes))

# %% [markdown]
# ## Local targets
#
# Which class should the photo become? LDCE draws one of its four nearest classes in the WordNet
# taxonomy (for data without WordNet ids, we draw from the class's family). CoLa-DCE asks the
# classifier instead. It describes each photo by one number a channel, and finds the **near miss**:
# the nearest reference photo that is classified differently. The numbers are either the channels'
# activations or their *relevance*: the share of the predicted score that layer-wise relevance
# propagation, LRP {cite:p}`bach2015`, traces back to each.

# %%
for kind in ("wordnet", "activation", "attribution"):
    chosen = choose_target(kind, clf, image[0], references, lab.data, seed)
    print(f"{kind:>12}: {short(clf.classes[query.source])} -> {short(clf.classes[chosen])}")

# %% [markdown]
# The three need not agree, and chapter 6 measures them. Elsewhere we keep the targets of the swap
# chapters, so that both families answer the same questions.
#
# ## Concepts, and their places
#
# Take the gradient of the target's score at the concept layer, once, on the original photo. Sum it
# over space, and keep the $k$ channels with the largest absolute sums. The **spatial mask** also
# drops the positions at which a channel's gradient is under 0.4 of its peak. During sampling, only
# the gradient that passes this mask $\theta$ goes on towards the image:
#
# $$
# g_c = \Big(\theta \circ \frac{\partial \log p(c' \mid x)}{\partial A}\Big)
# \frac{\partial A}{\partial x}
# $$ (concepts)

# %% tags=["nbval-check-output"]
targets = torch.tensor([target], device=clf.device)
concepts = select_concepts(clf, image, targets, k, spatial=0.4)
x, seen = image.clone().requires_grad_(), []
layer = clf.network.get_submodule(concepts.layer)
with layer.register_forward_hook(lambda _m, _i, output: seen.append(output) or output.clone()):
    logits = clf.network(clf.normalise(x))
[slope] = torch.autograd.grad(logits[0, target], seen[0], retain_graph=True)  # (1, C, 7, 7)
theta = slope.abs() >= 0.4 * slope.abs().amax((2, 3), keepdim=True)
theta[:, slope[0].sum((1, 2)).abs().argsort(descending=True)[k:]] = False
[at_layer] = torch.autograd.grad(logits.log_softmax(1)[0, target], seen[0], retain_graph=True)
[g_c] = torch.autograd.grad(seen[0], x, theta * at_layer)

theirs, _ = class_gradient(clf, image, targets, concepts)
assert torch.equal(theta, concepts.mask)
assert torch.allclose(g_c / g_c.norm(), theirs / theirs.norm(), atol=1e-4)
print("layer:", concepts.layer, "- strongest concept:", int(concepts.channels[0, 0]))

# %% [markdown]
# The last gradient starts from the layer's own tensor. Zeroing the gradient with a hook would not
# do in a ResNet, where most of it flows *around* the layer through the skip connection.
#
# ## How many concepts?
#
# Fewer concepts are easier to read, but leave the classifier less to push with. The paper's Figure
# 4 shows pictures as $k$ grows.

# %% tags=["hide-input"]
sizes = (1, 5, 20, 200)
grown = [paint(model, clf, image, [target], lab.settings("cola-dce", k=n)) for n in sizes]
titles = [f"k = {n}: {p.after[0, target]:.0%}" for n, p in zip(sizes, grown, strict=True)]
show(
    sheet([[image[0], *(p.images[0] for p in grown)]], ["original", *titles]),
    f"More concepts, and the probability of {short(clf.classes[target])} ({lab.about}).",
)

# %% [markdown]
# For a change as simple as one part's colour, a single concept can be enough. The paper's
# Figure 3a plots $k$ against the *flip ratio*, the share of photos that reach the target, and
# against FID, a distance between edited and unedited photos that chapter 6 explains. We add a
# panel of our own: whether a **judge**, a second classifier that never guides, also sees the
# target. A flip that only the guiding classifier believes may be adversarial noise.

# %% tags=["hide-input"]
counts = lab.table("concepts", ["2, spatial", "20, spatial", "200, spatial"])
show(
    curves(counts, ["flip_rate", "judge_rate", "fid"], "concepts k", log=True),
    f"This run, with 95% bands ({lab.about}, n = {lab.n}).",
)

# %% tags=["remove-input"]
larger = stored("concepts", data="toybirds")
show(
    curves(larger, ["flip_rate", "judge_rate", "fid"], "concepts k", log=True),
    f"Stored results, without and with spatial masks (toybirds, n = {larger['n'].iloc[0]}).",
)
say(compare(larger, "flip_rate", "2, spatial", "200, spatial"))

# %% [markdown]
# On ImageNet the paper's flip ratio climbs from 0.74 to 0.90 as $k$ goes from 10 to 200. Our stored
# curves are much flatter. Toybirds differ in few ways, and the fast sampler lets the denoiser shape
# the push. Also, the mask is lifted for the last steps, which the first exercise looks into.

# %% [markdown]
# ## Where the change goes
#
# The paper's Figure 5 compares difference maps. Below are the first queries of the run, as they
# come, with the same brightness scale throughout.

# %% tags=["hide-input"]
batch = lab.queries[:2]
originals = torch.stack([one.sample.view(clf.geometry).image for one in batch])
variants = {
    "LDCE": lab.settings("ldce"),
    "CoLa-DCE": lab.settings("cola-dce", k=k, spatial=0.0, confine=0.0),
    "with spatial masks": lab.settings("cola-dce", k=k),
}
made = [
    paint(model, clf, originals, [q.target for q in batch], v).images for v in variants.values()
]
rows = [
    [original, *(panel for m in made for panel in (m[n], difference(original, m[n])))]
    for n, original in enumerate(originals)
]
show(
    sheet(
        rows,
        ["original", *(title for name in variants for title in (name, "its change"))],
        [f"to {short(clf.classes[one.target])}" for one in batch],
        width=10,
    ),
    f"Counterfactuals and their difference maps ({lab.about}).",
)

# %% tags=["remove-input"]
both = stored("painting")
metrics = ["flip_rate", "judge_rate", "l1", "fid", "truth_share"]
show_results(
    both,
    metrics,
    "Stored results with ResNet-18. L1 is the mean change of a pixel. The true parts are those in "
    "which two species of toybirds differ. Chapter 7 explains the other rows.",
)
say(
    "Take the toybirds. "
    + compare(both[both["data"] == "toybirds"], "truth_share", "ldce", "cola-dce")
)

# %% [markdown]
# Give the credit where it is due. The concept layer's 7 × 7 grid is too coarse to single out a
# small part. So with the fast sampler, spatial conditioning also *confines* the change in the
# picture: changes much weaker than the strongest are undone. The row without that step shows what
# the paper's masks achieve alone.

# %% [markdown]
# ## A mistake, explained
#
# When the classifier is wrong, make the *true* class the target. The counterfactual then shows
# what the model was missing, as in the paper's Figure 6.

# %%
labels, tests = known_labels(clf, lab.data), lab.data.test
beliefs = predict(clf, tests)
truths = torch.tensor([labels[sample.label] for sample in tests])
worst_first = beliefs[range(len(tests)), truths].argsort()
wrong = tests[worst_first[(beliefs.argmax(1) != truths).sum() // 2]]  # the median mistake
truth, photo = labels[wrong.label], wrong.view(clf.geometry).image[None]
mended = paint(model, clf, photo, [truth], lab.settings("cola-dce", k=k))
show(
    painting_figure(mended, clf.classes, references, shown=2),
    f"A typical mistake in {len(tests)} test photos: it is a {clf.classes[truth]} ({lab.about}).",
)

# %% [markdown]
# Read the concepts with care. Each is a channel that the target's score depends on, and its strip
# need not show the part that changed: small parts, such as beaks, seldom have a channel of their
# own at this depth.
#
# ## Where it fails
#
# A flip is not proof of a real change, and a small diffusion model cannot paint what it has not
# learnt. Colours change readily. Shapes, such as a beak or a tail, often come out as a smudge.

# %% tags=["remove-input"]
real = both[both["data"] != "toybirds"]
say(
    f"On real birds CoLa-DCE flips {value(real, 'cola-dce', 'flip_rate'):.0%} of the photos, and "
    f"the judge agrees on {value(real, 'cola-dce', 'judge_rate'):.0%}. The rest are pictures that "
    "convince only the classifier that guided them."
)

# %% [markdown]
# ## What to take away
#
# - LDCE denoises a photo while the classifier pushes, and keeps only the push that the denoiser
#   agrees with.
# - CoLa-DCE is LDCE with a mask on that push, so each change can be traced to a few channels.
# - Always ask a judge that took no part in the guidance.
#
# ## Exercises
#
# **1.** CoLa-DCE lifts its mask for the last few steps. The paper does not say so, but its author's
# code appears to, and we follow it; the fast sampler lifts it for about the last quarter. In those
# steps *any* concept may change. Compare lifting with not lifting, for a single concept.

# %% tags=["solution"]
for lift in (0, lab.settings("cola-dce").lift_below):
    one = paint(model, clf, image, [target], lab.settings("cola-dce", k=1, lift_below=lift))
    say(f"With lift_below={lift}, the target reaches {one.after[0, target]:.0%}.")

# %% [markdown]
# **2.** Choose the concepts yourself. Break the method by allowing only the three that matter
# least.

# %% tags=["solution"]
weakest = select_concepts(clf, image, targets, k=10_000).channels[0, -3:].tolist()
own = paint(model, clf, image, [target], lab.settings("cola-dce", concepts=weakest, lift_below=0))
say(
    f"With concepts {weakest} the target reaches {own.after[0, target]:.0%}, against "
    f"{painted.after[0, target]:.0%} with the top {k}. The push has the same length either "
    "way, so even weak concepts change pixels. Only the probability says whether it helped."
)
