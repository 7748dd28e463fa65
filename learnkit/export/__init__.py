"""What a learner needs to predict, as one safetensors or ONNX file."""

from learnkit.export.container import ExportError

__all__ = ["ExportError"]
