"""From a checkpoint to a bundle, or to one ONNX file."""
