"""Print `cfxlib/diffusion/hypernyms.txt`: the part of WordNet 3.0 above ImageNet's classes."""

import argparse
import re
from pathlib import Path

from timm.data import ImageNetInfo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("nouns", type=Path, help="the file data.noun of WordNet 3.0")
lines = parser.parse_args().nouns.read_text().splitlines()
entries = {f"n{line[:8]}": line for line in lines if line[0] != " "}
imagenet = ImageNetInfo()
by_gloss: dict[str, list[str]] = {}
for synset, line in entries.items():
    by_gloss.setdefault(line.partition("| ")[2].strip(), []).append(synset)


def parents_of(synset: str) -> list[str]:
    return [f"n{offset}" for offset in re.findall(r" @i? (\d{8}) n", entries[synset])]


def in_this_copy(synset: str) -> str:
    """Ids are byte offsets, which shift in a patched copy such as Debian's."""
    gloss = imagenet.label_name_to_description(synset, detailed=True).partition(": ")[2]
    return (
        synset
        if synset in entries
        else min(by_gloss[gloss], key=lambda s: abs(int(s[1:]) - int(synset[1:])))
    )


official = {in_this_copy(synset): synset for synset in imagenet.label_names()}
found, waiting = set(), list(official)
while waiting:
    found.add(synset := waiting.pop())
    waiting += parents_of(synset)
print("# Each line is a synset and its hypernyms, from WordNet 3.0, under this licence:")
print(
    *(f"# {line.strip().partition(' ')[2]}".strip() for line in lines if line[0] == " "), sep="\n"
)
for synset in sorted(found):
    print(*(official.get(name, name) for name in [synset, *parents_of(synset)]))
