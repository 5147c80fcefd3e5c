"""Every swap method as a setting of the one search."""

from dataclasses import dataclass, replace
from typing import Literal

from cfxlib.settings import Settings


@dataclass(frozen=True)
class SwapSettings(Settings):
    """The defaults are Goyal's method. Equation numbers are WSAE-Net's."""

    max_distractors: int = 1  # how many of those given are used
    choose: Literal["search", "scout", "dervakos"] = "search"  # these two narrow the search
    # "sam" is prompted by keypoints where a photo has them; "sam-auto" never is.
    mask: Literal["none", "sam", "sam-auto", "dino", "true"] = "none"
    cover: float = 0.0  # the share of a query cell that the mask must cover; 0 is any overlap
    distractor_cover: float = 0.3  # a cell that is put in should show a fair piece of the object
    sam_weights: str = "facebook/sam-vit-base"
    sam_size: int = 224  # the side of SAM's input, in pixels
    weighted_map: bool = False  # Eq. 3, 4
    sequence: bool = False  # Eq. 6 to 8; ranks by the weighted map
    selection: bool = True  # Eq. 9
    t: float = 0.5  # the share of the map's weight that the sequence keeps
    distractor_mask: bool = True  # these three apply the mask, map and sequence to distractors
    distractor_map: bool = False
    distractor_sequence: bool = False
    similarity: Literal["none", "dino", "own", "parts"] = "none"  # Eq. 10, or partswap's match
    weight: float = 0.4  # lambda in Eq. 12
    temperature: float = 0.1  # of the similarity's softmax
    u: float = 0.2  # the share of the allowed pairs, the most similar ones, that is kept
    salience: float = 0.5  # with "parts", the weight of DINOv2's attention beside the match
    finish: float = 0.0  # added to the score of an edit that flips the class
    shortlist: int = 0  # pairs scored for each edit; 0 is the exact search
    max_edits: int = 0  # 0 is no limit

    SHARES = ("cover", "distractor_cover", "t", "u")
    POSITIVE = ("max_distractors", "temperature", "t", "u")


GOYAL = SwapSettings()
VANDENHENDE = replace(GOYAL, max_distractors=20, similarity="dino")
SWAP_METHODS = {
    "goyal": GOYAL,
    "vandenhende": VANDENHENDE,
    "scout": replace(GOYAL, choose="scout", max_edits=1),
    "dervakos": replace(GOYAL, choose="dervakos", max_distractors=20),
    "wsae": replace(VANDENHENDE, weight=0.1, mask="sam", weighted_map=True, sequence=True),
    "partswap": replace(
        VANDENHENDE,
        similarity="parts",
        weight=0.5,
        temperature=0.07,
        u=1.0,
        finish=0.3,
        shortlist=64,
    ),
}
