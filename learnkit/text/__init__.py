"""Text loaders, and learners built on Hugging Face's models. Needs the `text` extra."""

from typing import TYPE_CHECKING

from learnkit._utils.extras import require
from learnkit._utils.fastai_hints import missing_from

require("text", "pandas", "peft", "tokenizers", "transformers")

from learnkit.text import application as application
from learnkit.text.classifier import text_classifier_learner
from learnkit.text.data.text_loaders import TextDataLoaders
from learnkit.text.language_model import language_model_learner
from learnkit.text.metrics import Perplexity

__all__ = ["Perplexity", "TextDataLoaders", "language_model_learner", "text_classifier_learner"]

if not TYPE_CHECKING:  # A type checker would take any name for present.
    __getattr__ = missing_from(__name__)
