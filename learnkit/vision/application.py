"""What an export needs in order to rebuild a vision learner."""

from functools import partial

from learnkit.export.applications import Application
from learnkit.vision.learners import TimmLearner, encoder_groups
from learnkit.vision.models import Classifier, build_model
from learnkit.vision.preprocess import ReadImage, preprocess_from_json
from learnkit.vision.unet import PointFinder, UNet

APPLICATION = Application(
    classes=(Classifier, UNet, PointFinder, ReadImage),
    build_model=build_model,
    preprocess_from_json=preprocess_from_json,
    make_learner=partial(TimmLearner, splitter=encoder_groups),
)
