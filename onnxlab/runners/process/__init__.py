"""The worker process, which keeps a crash or a hang away from the kernel."""
