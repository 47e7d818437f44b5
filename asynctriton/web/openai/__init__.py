"""OpenAI's API, over models with the inputs and outputs of `embedder` and `generator`."""
