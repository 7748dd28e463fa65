"""What a learner needs to predict, as one safetensors or ONNX file. `learnkit.loading` reads the former back."""

from learnkit.export.container import ExportError

__all__ = ["ExportError"]
