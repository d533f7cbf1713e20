"""From the figures of each output to the verdict and its sentence."""
