"""learnkit as it is installed, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]

USER_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["timm", "torchvision", "sklearn", "onnx", "tensorboard", "pandas"]))

import callbacks, torch, learnkit, learnkit.callbacks
assert callbacks.OWNER == "the user"
assert learnkit.callbacks.__file__.startswith(sys.argv[1])
heavy = {"matplotlib", "fastprogress", "safetensors", "wandb", "mlflow"}
assert not heavy & sys.modules.keys(), "import learnkit must stay light"

learnkit.set_seed(0)
x = torch.randn(256, 4)
dls = learnkit.DataLoaders.from_arrays(x, (x[:, 0] > 0).long())
learn = learnkit.Learner(dls, torch.nn.Linear(4, 2), metrics=learnkit.accuracy).to_fp16()
learn.fit(10, 0.1)
assert learn.model.weight.dtype == torch.float16 and learn.validate()["accuracy"] > 0.9
try:
    import learnkit.vision
except ImportError as error:
    print(error)
"""

LIGHT_IMPORT = """
import sys, learnkit, learnkit.callbacks
assert learnkit.__file__.startswith(sys.argv[1])
assert not {"wandb", "mlflow", "tensorboard", "datasets", "transformers", "sklearn"} & sys.modules.keys()
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """What a clone holds of the package, so that no build writes into the checkout."""
    copy = tmp_path / "clone"
    for folder in ("learnkit", "callbacks"):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, copy)
    return copy


def from_wheel(source):
    run(sys.executable, "-m", "build", source)  # Makes the wheel from the sdist, and so tests both.
    return next(source.glob("dist/*.whl"))


def from_git(source):
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *step, cwd=source)
    return f"git+{source.as_uri()}"


def test_an_installed_copy_is_complete_and_trains_in_fp16(source, tmp_path):
    """A wheel and a git URL must install the same files, so one of the copies is enough to train with."""
    files = {path.relative_to(source): path for path in source.glob("learnkit/**/*.py")}
    files |= {"learnkit" / path.relative_to(source): path for path in source.glob("callbacks/**/*.py")}
    expected = {name: path.read_bytes() for name, path in files.items()}
    for requirement in (from_git, from_wheel):
        site = tmp_path / requirement.__name__
        run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, requirement(source))
        assert {path.relative_to(site): path.read_bytes() for path in site.rglob("*.py")} == expected
        assert (site / "learnkit/py.typed").exists()

    (tmp_path / "callbacks.py").write_text("OWNER = 'the user'")
    (tmp_path / "train.py").write_text(USER_SCRIPT)
    assert '".[vision]"' in run(sys.executable, "train.py", site, env={**os.environ, "PYTHONPATH": str(site)})


@pytest.mark.pretrained
@pytest.mark.parametrize("requirement", [from_git, from_wheel])
def test_the_readmes_snippets_run_on_an_installed_copy(requirement, source, tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement(source))
    for colour in ("red", "blue"):
        (tmp_path / "photos" / colour).mkdir(parents=True)
        for i in range(5):
            Image.new("RGB", (64 + i, 48), colour).save(tmp_path / "photos" / colour / f"{i}.png")
    photos, arrays = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    checks = "assert learn.precision == 'fp16' and learn.validate()['accuracy'] > 0.9\n"
    seed = "learnkit.set_seed(0)\n"
    (tmp_path / "readme.py").write_text(LIGHT_IMPORT + seed + photos + checks + seed + arrays + checks)
    run(sys.executable, "readme.py", site, env={**os.environ, "PYTHONPATH": str(site)})


def test_a_clone_in_which_the_link_is_a_text_file_imports(source):
    (source / "learnkit/callbacks").unlink()
    (source / "learnkit/callbacks").write_text("../callbacks")
    no_installed_copy = "import sys; sys.meta_path = [f for f in sys.meta_path if 'editable' not in str(f).lower()]"
    found = run(
        sys.executable, "-c", f"{no_installed_copy}; import learnkit.callbacks as c; print(c.__file__)", cwd=source
    )
    assert Path(found.strip()) == source / "callbacks/__init__.py"
