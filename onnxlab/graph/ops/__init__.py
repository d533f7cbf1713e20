"""What operators mean: their schemas, types, families and constant results."""
