"""The helpers of TensorRT-LLM's integration tests, under their own names."""
