"""An export of each application, written by learnkit 0.2.0, opens whole and predicts what it did then."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from learnkit import ExportError, load_learner
from tests.export.models import description_of, rewritten
from tests.fixtures import released_exports
from tests.helpers import exact_state

FOLDER = Path(__file__).parents[1] / "fixtures" / "exports-0.2.0"
EXPECTED = torch.load(FOLDER / "expected.pt")


@pytest.mark.parametrize("name", EXPECTED)
def test_it_holds_every_weight_and_predicts_as_it_did(name, device):
    file, expected = FOLDER / f"{name}.safetensors", dict(EXPECTED[name])
    learn = load_learner(file, device=device, precision="fp32")
    stored, loaded = load_file(file), exact_state(learn)
    constants = description_of(file)["tensors"]["constants"]
    assert all(loaded[key].equal(t.to(loaded[key].dtype)) for key, t in stored.items() if key not in constants)
    found = released_exports.answers(name, learn)
    torch.testing.assert_close(found.pop("values"), expected.pop("values"), atol=1e-4, rtol=1e-4)
    assert found == expected


@pytest.mark.parametrize("name", EXPECTED)
def test_its_fingerprint_is_still_checked(name):
    file = FOLDER / f"{name}.safetensors"
    description = description_of(file)
    description["fingerprint"] = [value * 1.05 for value in description["fingerprint"]]
    with pytest.raises(ExportError, match="off by 5%"):
        load_learner(rewritten(file, description))
