"""examples/serve.py answers concurrent requests as one thread would."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from PIL import Image

from learnkit import load_learner
from learnkit.vision import ImageDataLoaders, vision_learner

SERVE = Path(__file__).parents[1] / "examples/serve.py"


def post(url, body):
    with build_opener(ProxyHandler({})).open(url, body, timeout=60) as response:
        return json.load(response)


def test_concurrent_requests_to_a_half_export():
    files = [Path(f"photos/{'ab'[i % 2]}/{i}.png") for i in range(10)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.randint(256, size=(40, 40, 3), dtype=np.uint8)).save(file)
    dls = ImageDataLoaders.from_folder("photos", valid_pct=0.2, size=32, bs=4)
    export = vision_learner(dls, "resnet10t", pretrained=False, device="cpu").to_fp16().export()
    alone = load_learner(export, precision="fp16")
    expected = [alone.predict(file) for file in files]

    command = [sys.executable, SERVE, export, "--port", "0", "--precision", "fp16"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            assert url.startswith("http://127.0.0.1:")
            with ThreadPoolExecutor(8) as pool:
                answers = list(pool.map(lambda file: post(url, file.read_bytes()), files * 5))
            with pytest.raises(HTTPError) as refusal:
                post(url, b"not a picture")
        finally:
            server.kill()
    assert refusal.value.code == 400
    for answer, (label, _, probs) in zip(answers, expected * 5, strict=True):
        assert answer == {"label": label, "probabilities": pytest.approx(probs.tolist(), abs=1e-5)}
