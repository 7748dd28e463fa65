"""What is fatal on a GPU, or refused there."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from timm import create_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from learnkit import Mask
from learnkit.callbacks import Checkpoint
from learnkit.vision import ImageDataLoaders, SegmentationDataLoaders, unet_learner, vision_learner
from tests.helpers import assert_same_bits, at, exact_state, throw

TINY, CODES = "test_resnet", ["blue", "green", "red"]


class OnlyDeterministicKernels(TorchDispatchMode):
    """Refuses what CUDA refuses, since a simulated GPU does not."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        assert name not in ("nll_loss2d_forward", "upsample_bilinear2d_backward", "upsample_bicubic2d_backward")
        return op(*args, **kwargs or {})


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    with OnlyDeterministicKernels():
        yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.cuda
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_deterministic_loss_for_masks_is_torchs(reduction, request):
    pred, y = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))
    soft = F.one_hot(y).movedim(-1, 1).float()
    expected = (
        F.cross_entropy(pred, y, ignore_index=2, reduction=reduction),
        F.cross_entropy(pred, soft, None, reduction=reduction),
    )
    request.getfixturevalue("deterministic")
    found = [Mask(ignore_index=2).loss(reduction)(pred.cuda(), labels.cuda()).cpu() for labels in (y, soft)]
    torch.testing.assert_close(tuple(found), expected)


@pytest.mark.cuda
def test_a_unet_resumes_to_the_same_bits_with_deterministic_kernels(scenes, deterministic):
    def fit(*cbs):
        torch.manual_seed(0)
        dls = SegmentationDataLoaders.from_folders(*scenes, codes=CODES, size=32, bs=5, num_workers=0)
        learn = unet_learner(dls, TINY, False, device="cuda")
        learn.fit(1, cbs=list(cbs))
        return exact_state(learn)

    with pytest.raises(RuntimeError, match="power cut"):
        fit(Checkpoint("run.pth", every=1), at(before_batch=throw(RuntimeError("power cut"), lambda run: run.step)))
    assert_same_bits(fit(Checkpoint("run.pth", every=1)), fit())


def test_a_head_with_too_few_outputs_is_named_before_it_is_solved_for(photos, device):
    save_file(create_model(TINY).state_dict(), "weights.safetensors")
    dls = ImageDataLoaders.from_folder(photos, size=32, num_workers=0)
    learn = vision_learner(dls, TINY, "weights.safetensors", n_out=2, device=device)
    with pytest.raises(ValueError, match="label 2"):
        learn.fit_head()
    assert learn.predict(photos / "red/red0.png")[2].shape == (2,)


def test_a_unet_with_too_few_outputs_names_the_code(scenes, device):
    dls = SegmentationDataLoaders.from_folders(*scenes, codes=CODES, size=32, num_workers=0)
    learn = unet_learner(dls, TINY, False, n_out=2, device=device)
    with pytest.raises(ValueError, match="label 2"):
        learn.fit(1)
    assert learn.predict("images/0.png")[0].shape == (32, 32)


def test_rows_are_declared_independent_only_where_no_code_of_the_users_sees_the_batch(photos):
    def declared(**options):
        return vision_learner(ImageDataLoaders.from_folder(photos, size=32), TINY, False, **options).independent_rows

    assert declared() and declared(loss_func=nn.CrossEntropyLoss()) and declared(loss_func=F.cross_entropy)
    assert not declared(loss_func=lambda pred, y: pred[y].mean()) and not declared(step=lambda run: None)
    assert not declared(independent_rows=False)
