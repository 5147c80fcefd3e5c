import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_package_matches_the_architecture_page():
    rows = re.findall(
        r"^\| (\d) \| (.*?) \|", (ROOT / "book/reference/architecture.md").read_text(), re.M
    )
    layers = {name: int(layer) for layer, cell in rows for name in re.findall(r"`(\w+)", cell)}
    owners = {
        path: Path(path.relative_to(ROOT / "cfxlib").parts[0]).stem
        for path in ROOT.glob("cfxlib/**/*.py")
    }
    assert set(owners.values()) == {*layers, "__init__"}
    for path, owner in owners.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                owner in layers
                and isinstance(node, ast.ImportFrom)
                and node.module.startswith("cfxlib.")
            ):
                used = node.module.split(".")[1]
                assert layers[used] <= layers[owner], (path, used)
                assert len({used, owner} & {"swap", "diffusion", "graft"}) < 2, (path, used)
