"""Loaders and a learner for tables. Needs the `tabular` extra."""

from learnkit._utils.extras import require

require("tabular", "pandas")

from learnkit.tabular import application as application
from learnkit.tabular.table_learner import tabular_learner
from learnkit.tabular.table_loaders import TabularDataLoaders

__all__ = ["TabularDataLoaders", "tabular_learner"]
