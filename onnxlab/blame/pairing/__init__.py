"""Let the measured values confirm, refute and add pairs of tensors."""
