"""What a learner needs to predict, as one safetensors or ONNX file. `learnkit.export.load` reads the former back."""

from learnkit.export.container import ExportError

__all__ = ["ExportError"]
