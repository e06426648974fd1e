"""`LLM`: loads a model, owns the one loop that steps its engine, converts and builds."""
