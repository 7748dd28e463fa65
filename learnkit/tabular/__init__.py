"""Loaders and a learner for tables. Needs the `tabular` extra."""

from typing import TYPE_CHECKING

from learnkit._utils.extras import require
from learnkit._utils.fastai_hints import missing_from

require("tabular", "pandas")

from learnkit.tabular import application as application
from learnkit.tabular.table_learner import tabular_learner
from learnkit.tabular.table_loaders import TabularDataLoaders

__all__ = ["TabularDataLoaders", "tabular_learner"]

if not TYPE_CHECKING:  # A type checker would take any name for present.
    __getattr__ = missing_from(__name__)
