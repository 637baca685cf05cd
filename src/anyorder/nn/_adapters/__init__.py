"""What the layers do for the tools around them: autocast, ONNX, Opacus and TorchScript."""
