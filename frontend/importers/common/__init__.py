"""What the importers of PyTorch and ONNX share."""
