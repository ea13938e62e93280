"""GPT, Llama and GLM from one set of blocks, in plain torch, with no parallel code."""
