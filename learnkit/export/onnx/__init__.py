"""`learn.export_onnx`."""
