"""A sample as a sequence of calls, in which each side is fed its own state.

`interfaces` finds what each side feeds back and what follows from its tokens. `sequences` makes the feeds of
a generation or a stream, `driver` runs one side through them, and `stepping` runs both and reads each step.
`tracing` finds the step that blame should look into. Without `steps`, `warming` has A make its own state.
"""
