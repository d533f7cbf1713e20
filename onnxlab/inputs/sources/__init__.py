"""The user's data as a stream of samples: arrays, tables, files and folders, with or without `preprocess`."""
