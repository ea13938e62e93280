"""GPT and Llama from one set of blocks, in plain torch, with no parallel code."""
