"""The parts that the explorer and the pattern lab are both built from."""
