"""Download, verify and unpack CUB (with masks and attributes), Stanford Dogs or ants-bees."""

import argparse
from pathlib import Path

from cfxlib.console import guarded
from cfxlib.data.downloads import ARCHIVES, download

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=ARCHIVES)
parser.add_argument("--out", type=Path, help="a new folder; by default data/NAME")
args = parser.parse_args()
raise SystemExit(guarded(lambda: print(download(args.name, args.out or Path("data", args.name)))))
