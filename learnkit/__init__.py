"""A fastai-style Learner for PyTorch whose `to_fp16()` simply works."""

__version__ = "0.1.0"
