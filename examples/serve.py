"""Serve an exported learner over HTTP, on this machine only. One learner answers all of the server's threads.

    python examples/serve.py export.safetensors --port 8000
    curl --data-binary @cat.jpg http://127.0.0.1:8000/predict

The export must be of an image classifier. For a custom model class, pass `model=` to `load_learner`. This script needs
the `examples` extra.
"""

import argparse

from flask import Flask, request
from waitress import create_server

from learnkit import load_learner

LARGEST_REQUEST = 20 * 2**20


def make_app(learn):
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = LARGEST_REQUEST

    @app.post("/predict")
    def predict():
        try:
            label, _, probs = learn.predict(request.get_data())
        except (OSError, ValueError) as error:  # It is not an image.
            return {"error": str(error)}, 400
        return {"label": label, "probabilities": probs.tolist()}

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free port")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"])
    parser.add_argument("--threads", type=int, default=8)
    args = parser.parse_args()

    app = make_app(load_learner(args.export, device=args.device, precision=args.precision))
    server = create_server(
        app, host="127.0.0.1", port=args.port, threads=args.threads, max_request_body_size=LARGEST_REQUEST
    )
    print(f"Serving at http://127.0.0.1:{server.effective_port}/predict", flush=True)
    server.run()


if __name__ == "__main__":
    main()
