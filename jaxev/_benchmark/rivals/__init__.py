"""Other samplers, each a function of `model.flat()`, a seed and an effort that returns log Z and its error."""
