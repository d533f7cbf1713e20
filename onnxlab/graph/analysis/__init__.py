"""What a model's tensors hold, where their values come from and what reads them, without running it.

Each answer is worked out on first use and kept with the model. `traits` is the one table of operators.
"""
