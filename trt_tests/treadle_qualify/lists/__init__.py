"""TensorRT-LLM's test lists, which choose and order tests, and its waives, which excuse them."""
