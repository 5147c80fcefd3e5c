"""How the commands and the scripts end, and what other libraries may print meanwhile."""

import logging
import os
import sys
import warnings
from collections.abc import Callable

from cfxlib.errors import CfxError


def guarded(work: Callable[[], object]) -> int:
    """Run a command. A problem that the user can mend gets one line and a non-zero status."""
    quiet_libraries()
    try:
        work()
    except (CfxError, OSError, UnicodeError) as error:
        print("cfx:", " ".join(str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def quiet_libraries() -> None:
    """Keep the hub's retries and other libraries' deprecations out of what a reader sees."""
    for name in ("HF_HUB_VERBOSITY", "TRANSFORMERS_VERBOSITY", "DIFFUSERS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    logging.getLogger("huggingface_hub").setLevel(os.environ["HF_HUB_VERBOSITY"].upper())
    noisy = "huggingface_hub|diffusers|torchmetrics|pycocotools|tqdm|torch.jit"
    warnings.filterwarnings("ignore", module=noisy)
