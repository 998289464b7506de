"""Every private torch name that fshard uses, behind typed functions: where to look when torch moves.

In and out: torch's own objects, and plain Python values. It may import only `errors`.
"""
