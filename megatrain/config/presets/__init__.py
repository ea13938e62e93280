"""Named sets of settings: the kinds of model that `--model` names, and known models with a recipe."""
