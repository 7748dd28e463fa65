"""What an export needs in order to rebuild a tabular learner."""

from collections.abc import Mapping
from typing import Any

from learnkit.export.applications import Application
from learnkit.tabular.encoding import Encoding
from learnkit.tabular.table_learner import make_learner
from learnkit.tabular.table_model import TabularModel


def build_model(recipe: Mapping[str, Any]) -> TabularModel:
    return TabularModel(**{key: value for key, value in recipe.items() if key != "kind"})


APPLICATION = Application((TabularModel, Encoding), build_model, Encoding.from_json, make_learner)
