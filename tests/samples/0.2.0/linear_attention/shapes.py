from framework import MetaTensor
from framework.infermeta import checks


def infer(query, key, value):
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.rank(name, tensor, "[batch, length, head size]")
    dtype = checks.one_float_dtype(query=query, key=key, value=value)
    batch = checks.agree("batch size", query=query.shape[0], key=key.shape[0], value=value.shape[0])
    checks.agree("length", key=key.shape[1], value=value.shape[1])
    checks.agree("head size", query=query.shape[2], key=key.shape[2])
    return MetaTensor((batch, query.shape[1], value.shape[2]), dtype)
