"""Image loaders, and learners built on timm's networks. Needs the `vision` extra."""

from typing import TYPE_CHECKING

from learnkit._utils.extras import require
from learnkit._utils.fastai_hints import missing_from

require("vision", "PIL", "pandas", "tifffile", "timm", "torchvision")

from learnkit.vision import application as application
from learnkit.vision.augmentation.transforms import aug_transforms
from learnkit.vision.files import get_image_files, verify_images
from learnkit.vision.learners import unet_learner, vision_learner
from learnkit.vision.loaders.image_loaders import ImageDataLoaders
from learnkit.vision.loaders.item_tfms import Resize
from learnkit.vision.loaders.segmentation import SegmentationDataLoaders
from learnkit.vision.models import build_model
from learnkit.vision.preprocess import preprocess_from_json
from learnkit.vision.reader import ImageError, load_image

__all__ = [
    "ImageDataLoaders",
    "ImageError",
    "Resize",
    "SegmentationDataLoaders",
    "aug_transforms",
    "build_model",
    "get_image_files",
    "load_image",
    "preprocess_from_json",
    "unet_learner",
    "verify_images",
    "vision_learner",
]

if not TYPE_CHECKING:  # A type checker would take any name for present.
    __getattr__ = missing_from(__name__)
