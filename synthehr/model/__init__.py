"""The generator's network and its optimisation loop. Works on token arrays, with torch, numpy and safetensors alone.

Data flows from `corpus` through `windows` to `generator`, which joins `embedding`, `transformer` and `heads`.
"""
