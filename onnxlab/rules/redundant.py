"""Rules that take out nodes which change nothing."""

redundant_casts = """\
# A cast to the type that a tensor has already.
y = Cast/CastLike(x, ...)
where dtype(y) == dtype(x)
=>
y = x
---
# A round trip through a type that holds every value. One through a narrower type rounds, and stays.
wide = Cast(x)
y = Cast(wide)
where lossless(x, wide), dtype(wide) != dtype(x), dtype(y) == dtype(x)
=>
y = x
---
# A detour through such a type on the way to a float.
wide = Cast(x)
y = Cast<...>(wide)
where lossless(x, wide), floating(y), single_use(wide)
where dtype(wide) != dtype(x), dtype(y) != dtype(x), dtype(y) != dtype(wide)
=>
y = Cast<...>(x)
---
# A detour on the way to an integer type that holds every value too.
wide = Cast(x)
y = Cast<...>(wide)
where lossless(x, wide), lossless(x, y), not floating(y), single_use(wide)
where dtype(wide) != dtype(x), dtype(y) != dtype(x), dtype(y) != dtype(wide)
=>
y = Cast<...>(x)
"""

redundant_transposes = """\
# Two transpositions that undo each other.
turned = Transpose<perm=$first>(x)
y = Transpose<perm=$second>(turned)
where unmoved(x, $first, $second)
=>
y = x
---
# Any other two in a row are one.
turned = Transpose<perm=$first>(x)
y = Transpose<perm=$second>(turned)
where not unmoved(x, $first, $second), single_use(turned)
=>
$both = Gather($first, $second)
y = Transpose<perm=$both>(x)
---
# One that moves no axis.
y = Transpose<perm=$only>(x)
where unmoved(x, $only)
=>
y = x
"""
