"""Each engine in a file that needs only NumPy and that engine.

The worker imports such a file, another environment's interpreter runs it, and a bug report's `repro.py` holds
its text. So it imports nothing of onnxlab, and keeps to what older Pythons understand. It has two functions:

- `describe(settings)` gives the engine's name and version, and its device and precision.
- `load(path, settings)` gives a function from a feed to the list of outputs, both in the model's order.

`settings` holds the fields of a `Runtime` as plain values.
"""
