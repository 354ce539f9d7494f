"""An op declared outside the library. Generate `linear_attention.ops` with:

python -m framework.codegen linear_attention/ops.yaml --out linear_attention/ops.py
"""
