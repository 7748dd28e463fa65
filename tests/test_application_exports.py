"""The applications' exports predict in a new process, with no network and none of the files they were built from."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from learnkit.tabular import TabularDataLoaders, tabular_learner
from learnkit.text import TextDataLoaders, text_classifier_learner
from learnkit.vision import ImageDataLoaders, vision_learner
from tests.text import tiny

SERVE = """
import json, sys, learnkit
print(json.dumps([learnkit.load_learner(file).predict(item)[2].tolist() for file, item in json.loads(sys.argv[1])]))
"""


def test_each_rebuilds_itself(pytestconfig):
    rng = np.random.default_rng(0)
    Path("photos").mkdir()
    for name in ("item", *(f"photos/{i}" for i in range(8))):
        Image.fromarray(rng.integers(256, size=(40, 48, 3), dtype=np.uint8)).save(f"{name}.png")
    images = ImageDataLoaders.from_path_func("photos", lambda file: "ab"[int(file.stem) % 2], size=32)
    df = pd.DataFrame({"area": rng.uniform(30, 200, 60), "town": rng.choice(["North", "South"], 60)})
    df = df.assign(sold=pd.date_range("2020-01-01", periods=60), price=3000 * df.area)
    row = json.loads(df.iloc[0].to_json(date_format="iso"))
    texts, encoder = TextDataLoaders.from_df(tiny.questions(48), bs=16), tiny.encoder()
    cases = [  # Each with an item, and the tolerance between fp16 and the fp32 of the loaded export.
        (tabular_learner(TabularDataLoaders.from_df(df, "price")), row, {"rel": 2e-3}),
        (vision_learner(images, "test_resnet", False), os.path.abspath("item.png"), {"abs": 2e-3}),
        (text_classifier_learner(texts, encoder), "my pin is lost", {"abs": 1e-2}),
        (text_classifier_learner(texts, encoder, lora=4, mean_pooled=True), "my pin is lost", {"abs": 1e-2}),
    ]
    jobs, expected = [], []
    for i, (learn, item, tolerance) in enumerate(cases):
        learn.to_fp16().fine_tune(1)
        jobs.append((str(learn.export(f"{i}.safetensors").absolute()), item))
        expected.append(pytest.approx(learn.predict(item)[2].tolist(), **tolerance))
    for folder in ("photos", encoder):
        shutil.rmtree(folder)
    command, env = [sys.executable, "-c", SERVE, json.dumps(jobs)], os.environ | {"HF_HUB_OFFLINE": "1"}
    assert json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath, env=env)) == expected
