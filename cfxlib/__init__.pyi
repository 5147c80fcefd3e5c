from .auditing.audit import audit as audit
from .comparing import compare as compare
from .concepts.tracing import trace_concepts as trace_concepts
from .data.geometry import Geometry as Geometry
from .data.loading import load_dataset as load_dataset
from .diffusion.model import load_diffusion as load_diffusion
from .diffusion.sampler import guide as guide
from .errors import CfxError as CfxError
from .evaluation.runs import evaluate as evaluate
from .explaining import explain as explain
from .method import Change as Change
from .models.fitting import fit_head as fit_head
from .models.loading import load_classifier as load_classifier
from .surveying import survey as survey
from .swap.cells import swap_cells as swap_cells
from .swap.search import search_edits as search_edits

__version__: str
