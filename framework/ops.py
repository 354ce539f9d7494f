# Generated from 'ops.yaml'. Edit the spec, not this file.
from __future__ import annotations

from framework import generated as _g
from framework.generated import Tensor

_g.require_format(2, __name__)
_call = _g.call
_call_with_lists = _g.call_with_lists

__all__ = [
    'attention', 'blha_get_max_len', 'block_multihead_attention', 'calc_reduced_attention_scores',
    'flash_attention', 'flash_attention_v3_varlen', 'flash_attn_qkvpacked', 'flash_attn_unpadded',
    'flash_attn_varlen_func', 'flash_attn_varlen_qkvpacked', 'flashmask_attention',
    'fused_bias_dropout_residual_layer_norm', 'fused_feedforward', 'fused_linear',
    'fused_multi_head_attention', 'fused_multi_transformer', 'fused_rotary_position_embedding',
    'key_weights', 'masked_multihead_attention', 'memory_efficient_attention', 'merge_attention',
    'scaled_dot_product_attention', 'sparse_attention',
    'variable_length_memory_efficient_attention', 'write_kv_cache',
]

_forward_scaled_dot_product_attention = (_g.Kernel('framework.kernels.cpu.attention.launch:forward', ('cpu',), ('flash',), max_head_size=256, builds=True),
    _g.Kernel('framework.kernels.cpu.attention.launch:forward', ('cpu',), ('mem_efficient',), builds=True),
    _g.Kernel('framework.kernels.cuda.attention.launch:flash_forward', ('cuda',), ('flash',), dtypes=('float16', 'bfloat16'), max_head_size=256, min_capability=80, builds=True),
    _g.Kernel('framework.kernels.cuda.attention.launch:tiled_forward', ('cuda',), ('mem_efficient',), builds=True),
    _g.Kernel('framework.kernels.math.attention:forward', ('cpu', 'cuda'), ('math',)))
_backward_scaled_dot_product_attention = (_g.Kernel('framework.kernels.cpu.attention.launch:backward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.cuda.attention.launch:flash_backward', ('cuda',), ('flash',), builds=True),
    _g.Kernel('framework.kernels.cuda.attention.launch:tiled_backward', ('cuda',), ('mem_efficient',), builds=True),
    _g.Kernel('framework.kernels.math.attention:backward', ('cpu', 'cuda'), ('math',)))
_forward_merge_attention = (_g.Kernel('framework.kernels.cpu.rowwise.merge_launch:forward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.merge:forward', ('cpu', 'cuda'), ('flash', 'mem_efficient', 'math')))
_backward_merge_attention = (_g.Kernel('framework.kernels.cpu.rowwise.merge_launch:backward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.merge:backward', ('cpu', 'cuda'), ('flash', 'mem_efficient', 'math')))
_forward_write_kv_cache = (_g.Kernel('framework.kernels.cpu.rowwise.paged_launch:write', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.paged:write', ('cpu',), ('math',)),
    _g.Kernel('framework.kernels.cuda.rowwise.paged:write', ('cuda',), ('flash', 'mem_efficient', 'math'), builds=True))
_forward_key_weights = (_g.Kernel('framework.kernels.cpu.attention.key_weights_launch:run', ('cpu',), ('flash',), max_head_size=256, builds=True),
    _g.Kernel('framework.kernels.cpu.attention.key_weights_launch:run', ('cpu',), ('mem_efficient',), builds=True),
    _g.Kernel('framework.kernels.cuda.attention.launch:flash_key_weights', ('cuda',), ('flash',), dtypes=('float16', 'bfloat16'), max_head_size=256, min_capability=80, builds=True),
    _g.Kernel('framework.kernels.cuda.attention.launch:tiled_key_weights', ('cuda',), ('mem_efficient',), builds=True),
    _g.Kernel('framework.kernels.math.attention:key_weights', ('cpu', 'cuda'), ('math',)))
_forward_sparse_attention = (_g.Kernel('framework.kernels.cpu.sparse.launch:forward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.cuda.sparse.launch:forward', ('cuda',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.sparse:forward', ('cpu', 'cuda'), ('math',)))
_backward_sparse_attention = (_g.Kernel('framework.kernels.cpu.sparse.launch:backward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.cuda.sparse.launch:backward', ('cuda',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.sparse:backward', ('cpu', 'cuda'), ('math',)))
_forward_fused_bias_dropout_residual_layer_norm = (_g.Kernel('framework.kernels.cpu.rowwise.step_launch:forward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.cuda.rowwise.step:forward', ('cuda',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.step:forward', ('cpu', 'cuda'), ('math',)))
_backward_fused_bias_dropout_residual_layer_norm = (_g.Kernel('framework.kernels.cpu.rowwise.step_launch:backward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.cuda.rowwise.step:backward', ('cuda',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.step:backward', ('cpu', 'cuda'), ('math',)))
_forward_fused_feedforward = (_g.Kernel('framework.kernels.cpu.rowwise.block_launch:forward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.cuda.rowwise.block:forward', ('cuda',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.block:forward', ('cpu', 'cuda'), ('math',), builds=True))
_backward_fused_feedforward = (_g.Kernel('framework.kernels.cpu.rowwise.block_launch:backward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.cuda.rowwise.block:backward', ('cuda',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.block:backward', ('cpu', 'cuda'), ('math',), builds=True))
_forward_fused_multi_head_attention = (_g.Kernel('framework.kernels.cpu.rowwise.block_launch:forward', ('cpu',), ('flash',), max_head_size=256, builds=True),
    _g.Kernel('framework.kernels.cpu.rowwise.block_launch:forward', ('cpu',), ('mem_efficient',), builds=True),
    _g.Kernel('framework.kernels.cuda.rowwise.block:forward', ('cuda',), ('flash',), dtypes=('float16', 'bfloat16'), max_head_size=256, min_capability=80, builds=True),
    _g.Kernel('framework.kernels.cuda.rowwise.block:forward', ('cuda',), ('mem_efficient',), builds=True),
    _g.Kernel('framework.kernels.math.block:forward', ('cpu', 'cuda'), ('math',), builds=True))
_forward_fused_rotary_position_embedding = (_g.Kernel('framework.kernels.cpu.rowwise.rotation_launch:rotate', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.cuda.rowwise.rotation:rotate', ('cuda',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.rotation:rotate', ('cpu', 'cuda'), ('math',), builds=True))
_backward_fused_rotary_position_embedding = (_g.Kernel('framework.kernels.cpu.rowwise.rotation_launch:backward', ('cpu',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.cuda.rowwise.rotation:backward', ('cuda',), ('flash', 'mem_efficient'), builds=True),
    _g.Kernel('framework.kernels.math.rotation:backward', ('cpu', 'cuda'), ('math',), builds=True))
_forward_masked_multihead_attention = (_g.Kernel('framework.kernels.cpu.stages_launch:forward', ('cpu',), ('flash',), max_head_size=256, builds=True),
    _g.Kernel('framework.kernels.cpu.stages_launch:forward', ('cpu',), ('mem_efficient',), builds=True),
    _g.Kernel('framework.kernels.cuda.stages:forward', ('cuda',), ('flash',), dtypes=('float16', 'bfloat16'), max_head_size=256, min_capability=80, builds=True),
    _g.Kernel('framework.kernels.cuda.stages:forward', ('cuda',), ('mem_efficient',), builds=True),
    _g.Kernel('framework.kernels.math.stages:forward', ('cpu', 'cuda'), ('math',), builds=True))
_forward_blha_get_max_len = (_g.Kernel('framework.kernels.math.lengths:longest', ('cpu', 'cuda'), ('flash', 'mem_efficient', 'math')),)


@_g.declares(_op_scaled_dot_product_attention := _g.Op(name='scaled_dot_product_attention',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'Tensor? attn_mask', 'float dropout_p', 'bool is_causal', 'bool training', 'str? backend', 'float? scale',
        'bool enable_gqa', 'str? name'),
    outputs=(_g.Output('out'), _g.Output('softmax_state', intermediate=True), _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.paddle:sdpa', ('query', 'key', 'value', 'attn_mask', 'dropout_p', 'training', 'scale', 'enable_gqa')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('query', 'key', 'value', 'attn_mask', 'dropout_p', 'is_causal', 'scale'), lower='framework.kernels.lowering.attention:sdpa', lower_builds=True),
    data_type='query', head_size=('query', 'value'), growing=(('key', 1), ('value', 1), ('attn_mask', 3)),
    batch_axes=(('query', -4), ('key', -4), ('value', -4), ('attn_mask', -4)),
    backward=_g.Backward(name='scaled_dot_product_attention_grad',
        args=('query', 'key', 'value', 'attn_mask', 'dropout_p', 'is_causal', 'training', 'backend', 'scale', 'enable_gqa', 'name', 'out', 'softmax_state', 'seed_offset', 'out_grad'),
        outputs=(_g.Output('query_grad'), _g.Output('key_grad'), _g.Output('value_grad'), _g.Output('attn_mask_grad', optional=True, zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('query', 'key', 'value', 'attn_mask')),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ())),
    samples=({'query': [2, 37, 2, 16], 'key': [2, 43, 2, 16], 'value': [2, 43, 2, 16]},
        {'query': [1, 70, 4, 20], 'key': [1, 133, 2, 20], 'value': [1, 133, 2, 9], 'is_causal': True, 'dropout_p': 0.25},
        {'query': [2, 19, 2, 8], 'key': [2, 70, 1, 8], 'value': [2, 70, 1, 8], 'scale': -0.5, 'attn_mask': {'shape': [2, 1, 1, 70], 'dtype': 'bool'}},
        {'query': [21, 3, 24], 'key': [67, 3, 24], 'value': [67, 3, 24], 'is_causal': True, 'attn_mask': {'shape': [21, 67], 'hidden': 0.3}},
        {'query': [2, 1, 4, 32], 'key': [2, 150, 2, 32], 'value': [2, 150, 2, 32], 'attn_mask': {'shape': [2, 4, 1, 150], 'dtype': 'float32'}},
        {'query': [1, 5, 1, 264], 'key': [1, 9, 1, 264], 'value': [1, 9, 1, 264], 'dropout_p': 0.5, 'training': False},
        {'query': [0, 3, 2, 8], 'key': [0, 4, 2, 8], 'value': [0, 4, 2, 8]}, {'query': [1, 0, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 4, 2, 8]},
        {'query': [1, 3, 0, 8], 'key': [1, 4, 0, 8], 'value': [1, 4, 0, 8]}, {'query': [1, 3, 2, 8], 'key': [1, 0, 2, 8], 'value': [1, 0, 2, 8]},
        {'query': [1, 3, 2, 0], 'key': [1, 4, 2, 0], 'value': [1, 4, 2, 8]}, {'query': [1, 3, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 4, 2, 0]},
        {'query': [3, 8], 'key': [3, 8], 'value': [3, 8], 'raises': 'ValueError', 'match': 'query must be'},
        {'query': [1, 3, 3, 8], 'key': [1, 3, 2, 8], 'value': [1, 3, 2, 8], 'raises': 'ValueError', 'match': 'must divide'},
        {'query': [0, 3, 2, 8], 'key': [0, 3, 0, 8], 'value': [0, 3, 0, 8], 'raises': 'ValueError', 'match': 'must divide'},
        {'query': [1, 3, 2, 8], 'key': [1, 3, 1, 8], 'value': [1, 3, 1, 8], 'enable_gqa': False, 'raises': 'ValueError', 'match': 'enable_gqa'},
        {'query': [1, 3, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 5, 2, 8], 'raises': 'ValueError', 'match': 'same length'},
        {'query': [1, 3, 2, 8], 'key': {'shape': [1, 3, 2, 8], 'dtype': 'float64'}, 'value': [1, 3, 2, 8], 'raises': 'TypeError', 'match': 'one dtype'},
        {'query': [3, 4, 2, 8], 'key': [3, 5, 2, 8], 'value': [3, 5, 2, 8], 'attn_mask': [3, 4, 5], 'raises': 'ValueError', 'match': 'attn_mask[:, None]'},
        {'query': [1, 3, 2, 8], 'key': [1, 3, 2, 8], 'value': [1, 3, 2, 8], 'raises': 'TypeError', 'attn_mask': {'shape': [3, 3], 'dtype': 'int64', 'high': 2}, 'match': 'astype(bool)'},
        {'query': [1, 3, 2, 8], 'key': [1, 3, 2, 8], 'value': [1, 3, 2, 8], 'dropout_p': 1.5, 'raises': 'ValueError', 'match': 'dropout_p'},
        {'query': [1, 3, 2, 8], 'key': [1, 3, 2, 8], 'value': [1, 3, 2, 8], 'backend': 'p2p', 'raises': 'ValueError', 'match': 'backend must be'})))
def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, training: bool = True,
    backend: str | None = None, scale: float | None = None, enable_gqa: bool = True,
    name: str | None = None,
) -> Tensor:
    """Compute `dropout(softmax(scale * Q K^T + attn_mask)) V`.

    - `query`: `[batch, query length, heads, head size]`, or the same without `batch`.
    - `key`, `value`: `[batch, key length, key heads, head size]`. Key heads divide the query's
      heads, and must equal them if `enable_gqa` is False. The value's head size may differ.
    - `attn_mask`: broadcasts to `[batch, heads, query length, key length]`. Bool: True keeps.
      Float: added, and `-inf` hides.
    - `dropout_p`: the share of weights dropped while `training`.
    - `is_causal`: query `i` sees keys `j <= i`. It combines with the mask.
    - `backend`: `\"flash\"`, `\"mem_efficient\"` or `\"math\"`; by default the first that takes the call.
    - `scale`: by default `head size ** -0.5`.

    Returns `[batch, query length, heads, value's head size]`. A row that sees no key is zero.
    """
    return _call(_op_scaled_dot_product_attention, [query, key, value, attn_mask, dropout_p, is_causal, training, backend, scale, enable_gqa, name])


@_g.declares(_op_flash_attention := _g.Op(name='flash_attention',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'float dropout', 'bool causal', 'bool return_softmax', 'IntArray? fixed_seed_offset', 'str rng_name',
        'bool training', 'str? name', 'float? softmax_scale'),
    outputs=(_g.Output('out'), _g.Output('softmax'), _g.Output('softmax_state', intermediate=True), _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.paddle:flash', ('query', 'key', 'value', 'dropout', 'return_softmax', 'fixed_seed_offset', 'rng_name', 'training', 'softmax_scale')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('query', 'key', 'value', 'dropout', 'causal', 'softmax_scale'), lower='framework.kernels.lowering.attention:flash', lower_builds=True),
    data_type='query', head_size=('query', 'value'), math_only='softmax', growing=(('key', 1), ('value', 1)),
    batch_axes=(('query', -4), ('key', -4), ('value', -4)),
    backward=_g.Backward(name='flash_attention_grad',
        args=('query', 'key', 'value', 'dropout', 'causal', 'return_softmax', 'fixed_seed_offset', 'rng_name', 'training', 'name', 'softmax_scale', 'out', 'softmax', 'softmax_state', 'seed_offset', 'out_grad'),
        outputs=(_g.Output('query_grad'), _g.Output('key_grad'), _g.Output('value_grad')),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('query', 'key', 'value')),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ())),
    samples=({'query': [2, 33, 4, 16], 'key': [2, 65, 2, 16], 'value': [2, 65, 2, 16], 'causal': True, 'softmax_scale': 0.4},
        {'query': [1, 9, 2, 8], 'key': [1, 11, 2, 8], 'value': [1, 11, 2, 8], 'dropout': 0.3, 'return_softmax': True, 'fixed_seed_offset': [7, 3]},
        {'query': [1, 18, 1, 256], 'key': [1, 20, 1, 256], 'value': [1, 20, 1, 256]}, {'query': [1, 0, 2, 8], 'key': [1, 0, 2, 8], 'value': [1, 0, 2, 8]},
        {'query': [1, 3, 2, 8], 'key': [1, 3, 2, 4], 'value': [1, 3, 2, 8], 'raises': 'ValueError', 'match': 'same head size'},
        {'query': [1, 3, 2, 8], 'key': [1, 3, 2, 8], 'value': [1, 3, 2, 8], 'rng_name': 'local', 'raises': 'ValueError', 'match': 'rng_name'})))
def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, causal: bool = False,
    return_softmax: bool = False, *, fixed_seed_offset: Tensor | None = None, rng_name: str = '',
    training: bool = True, name: str | None = None, softmax_scale: float | None = None,
) -> tuple[Tensor, ...]:
    """Attention with no mask tensor, laid out as in `scaled_dot_product_attention`.

    - `causal`: query `i` sees keys `j <= i`.
    - `return_softmax`: also return the weights after dropout, `[batch, heads, query length,
      key length]`. Only the `math` backend can.
    - `fixed_seed_offset`: `(seed, offset)`, which fixes the dropout mask.
    - `rng_name`: must be empty.

    Returns `(out, weights or None)`.
    """
    return _call(_op_flash_attention, [query, key, value, dropout, causal, return_softmax, fixed_seed_offset, rng_name, training, name, softmax_scale])


@_g.declares(_op_flash_attn_qkvpacked := _g.Op(name='flash_attn_qkvpacked',
    args=_g.args('Tensor qkv', 'float dropout', 'bool causal', 'bool return_softmax', 'IntArray? fixed_seed_offset', 'str rng_name', 'bool training', 'str? name'),
    outputs=(_g.Output('out'), _g.Output('softmax'), _g.Output('softmax_state', intermediate=True), _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.paddle:qkvpacked', ('qkv', 'dropout', 'return_softmax', 'fixed_seed_offset', 'rng_name', 'training')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('qkv', 'dropout', 'causal'), lower='framework.kernels.lowering.attention:qkvpacked', lower_builds=True),
    data_type='qkv', head_size=('qkv',), math_only='softmax', batch_axes=(('qkv', -5),),
    backward=_g.Backward(name='flash_attn_qkvpacked_grad',
        args=('qkv', 'dropout', 'causal', 'return_softmax', 'fixed_seed_offset', 'rng_name', 'training', 'name', 'out', 'softmax', 'softmax_state', 'seed_offset', 'out_grad'),
        outputs=(_g.Output('qkv_grad'),), infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('qkv',)),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ())),
    samples=({'qkv': [2, 35, 4, 2, 16], 'causal': True}, {'qkv': [1, 12, 3, 3, 8], 'dropout': 0.2}, {'qkv': [2, 0, 3, 2, 8]},
        {'qkv': [1, 4, 2, 2, 8], 'raises': 'ValueError', 'match': '3 or more slots'})))
def flash_attn_qkvpacked(
    qkv: Tensor, dropout: float = 0.0, causal: bool = False, return_softmax: bool = False, *,
    fixed_seed_offset: Tensor | None = None, rng_name: str = '', training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, ...]:
    """`flash_attention` on one tensor, `[batch, length, group size + 2, key heads, head size]`.

    The last two slots of axis 2 are the key and the value. The others, flattened with axis 3, are
    the query's heads, and query head `h` uses key head `h // group size`.

    Returns `(out, weights or None)`.
    """
    return _call(_op_flash_attn_qkvpacked, [qkv, dropout, causal, return_softmax, fixed_seed_offset, rng_name, training, name])


@_g.declares(_op_flash_attn_unpadded := _g.Op(name='flash_attn_unpadded',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'IntArray cu_seqlens_q', 'IntArray cu_seqlens_k', 'int max_seqlen_q', 'int max_seqlen_k', 'float scale',
        'float dropout', 'bool causal', 'bool return_softmax', 'IntArray? fixed_seed_offset', 'str rng_name', 'bool training', 'str? name'),
    outputs=(_g.Output('out', zeroed=True), _g.Output('softmax', zeroed=True), _g.Output('softmax_state', intermediate=True),
        _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.paddle:unpadded', ('query', 'key', 'value', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'scale', 'dropout', 'return_softmax', 'fixed_seed_offset', 'rng_name', 'training')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('query', 'key', 'value', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'scale', 'dropout', 'causal'), lower='framework.kernels.lowering.attention:unpadded', lower_builds=True),
    data_type='query', head_size=('query', 'value'), math_only='softmax', batch_axes=(('query', -2), ('key', -2), ('value', -2)),
    backward=_g.Backward(name='flash_attn_unpadded_grad',
        args=('query', 'key', 'value', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'scale', 'dropout', 'causal', 'return_softmax', 'fixed_seed_offset', 'rng_name', 'training', 'name', 'out', 'softmax', 'softmax_state', 'seed_offset', 'out_grad'),
        outputs=(_g.Output('query_grad', zeroed=True), _g.Output('key_grad', zeroed=True), _g.Output('value_grad', zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('query', 'key', 'value')),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ())),
    samples=({'query': [110, 4, 16], 'key': [100, 2, 16], 'value': [100, 2, 16], 'scale': 0.3, 'causal': True, 'cu_seqlens_q': [0, 70, 70, 75, 106], 'cu_seqlens_k': [0, 66, 69, 69, 97], 'max_seqlen_q': 70, 'max_seqlen_k': 80, 'dropout': 0.2},
        {'query': [9, 2, 8], 'key': [9, 2, 8], 'value': [9, 2, 8], 'cu_seqlens_q': [1, 4, 9], 'cu_seqlens_k': [0, 5, 9], 'max_seqlen_q': 6, 'max_seqlen_k': 5, 'scale': 0.5, 'return_softmax': True},
        {'query': [3, 2, 8], 'key': [3, 2, 8], 'value': [3, 2, 8], 'cu_seqlens_q': [0], 'cu_seqlens_k': [0], 'max_seqlen_q': 3, 'max_seqlen_k': 3, 'scale': 1.0},
        {'query': [0, 2, 8], 'key': [0, 2, 8], 'value': [0, 2, 8], 'cu_seqlens_q': [0, 0], 'cu_seqlens_k': [0, 0], 'max_seqlen_q': 0, 'max_seqlen_k': 0, 'scale': 1.0},
        {'query': [6, 2, 8], 'key': [6, 2, 8], 'value': [6, 2, 8], 'cu_seqlens_q': [0, 4, 2], 'cu_seqlens_k': [0, 3, 6], 'max_seqlen_q': 4, 'max_seqlen_k': 4, 'scale': 1.0, 'raises': 'ValueError', 'match': 'cu_seqlens_q'},
        {'query': [6, 2, 8], 'key': [6, 2, 8], 'value': [6, 2, 8], 'cu_seqlens_q': [0, 3, 6], 'cu_seqlens_k': [0, 3, 7], 'max_seqlen_q': 4, 'max_seqlen_k': 4, 'scale': 1.0, 'raises': 'ValueError', 'match': 'cu_seqlens_k'})))
def flash_attn_unpadded(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, scale: float, dropout: float = 0.0, causal: bool = False,
    return_softmax: bool = False, fixed_seed_offset: Tensor | None = None, rng_name: str = '',
    training: bool = True, name: str | None = None,
) -> tuple[Tensor, ...]:
    """`flash_attention` on sequences packed end to end, `[tokens, heads, head size]`.

    - `cu_seqlens_q`, `cu_seqlens_k`: `[sequences + 1]` prefix sums of the lengths. A sequence may
      be empty, and rows in no sequence come out zero.
    - `max_seqlen_q`, `max_seqlen_k`: at least the longest sequence.
    - `causal`: from the top left of each sequence.

    Returns `(out, weights or None)`, with weights `[sequences, heads, max_seqlen_q, max_seqlen_k]`.
    """
    return _call(_op_flash_attn_unpadded, [query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, dropout, causal, return_softmax, fixed_seed_offset, rng_name, training, name])


@_g.declares(_op_flash_attn_varlen_qkvpacked := _g.Op(name='flash_attn_varlen_qkvpacked',
    args=_g.args('Tensor qkv', 'IntArray cu_seqlens_q', 'IntArray cu_seqlens_k', 'int max_seqlen_q', 'int max_seqlen_k', 'float scale', 'float dropout', 'bool causal',
        'bool return_softmax', 'IntArray? fixed_seed_offset', 'str rng_name', 'bool varlen_padded', 'bool training', 'str? name'),
    outputs=(_g.Output('out', zeroed=True), _g.Output('softmax', zeroed=True), _g.Output('softmax_state', intermediate=True),
        _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.paddle:varlen_qkvpacked', ('qkv', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'scale', 'dropout', 'return_softmax', 'fixed_seed_offset', 'rng_name', 'training')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('qkv', 'varlen_padded', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'scale', 'dropout', 'causal'), lower='framework.kernels.lowering.attention:varlen_qkvpacked', lower_builds=True),
    data_type='qkv', head_size=('qkv',), math_only='softmax',
    backward=_g.Backward(name='flash_attn_varlen_qkvpacked_grad',
        args=('qkv', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'scale', 'dropout', 'causal', 'return_softmax', 'fixed_seed_offset', 'rng_name', 'varlen_padded', 'training', 'name', 'out', 'softmax', 'softmax_state', 'seed_offset', 'out_grad'),
        outputs=(_g.Output('qkv_grad', zeroed=True),), infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('qkv',)),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ())),
    samples=({'qkv': [60, 4, 2, 16], 'cu_seqlens_q': [0, 20, 20, 27], 'cu_seqlens_k': [0, 20, 20, 27], 'max_seqlen_q': 20, 'max_seqlen_k': 20, 'scale': 0.25, 'causal': True},
        {'qkv': [30, 3, 2, 8], 'cu_seqlens_q': [0, 11, 28], 'cu_seqlens_k': [0, 11, 28], 'max_seqlen_q': 17, 'max_seqlen_k': 17, 'scale': 0.25, 'varlen_padded': False},
        {'qkv': [4, 3, 0, 8], 'cu_seqlens_q': [0, 4], 'cu_seqlens_k': [0, 4], 'max_seqlen_q': 4, 'max_seqlen_k': 4, 'scale': 1.0},
        {'qkv': [8, 3, 2, 8], 'cu_seqlens_q': [0, 5, 8], 'cu_seqlens_k': [0, 5, 8], 'max_seqlen_q': 4, 'max_seqlen_k': 5, 'scale': 1.0, 'raises': 'ValueError', 'match': 'longest sequence'})))
def flash_attn_varlen_qkvpacked(
    qkv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    scale: float, dropout: float = 0.0, causal: bool = False, return_softmax: bool = False,
    fixed_seed_offset: Tensor | None = None, rng_name: str = '', varlen_padded: bool = True,
    training: bool = True, name: str | None = None,
) -> tuple[Tensor, ...]:
    """`flash_attn_unpadded` on one tensor, `[tokens, group size + 2, key heads, head size]`.

    With `varlen_padded`, sequence `b` starts at row `b * max_seqlen`, and the prefix sums give only
    its length. Otherwise sequences lie end to end.

    Returns `(out, weights or None)`.
    """
    return _call(_op_flash_attn_varlen_qkvpacked, [qkv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, dropout, causal, return_softmax, fixed_seed_offset, rng_name, varlen_padded, training, name])


@_g.declares(_op_memory_efficient_attention := _g.Op(name='memory_efficient_attention',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'Tensor? attn_bias', 'float p', 'float? scale', 'bool training', 'bool causal', 'IntArray? q_bounds',
        'IntArray? k_bounds', 'IntArray? k_lengths', 'IntArray? causal_diagonal'),
    outputs=(_g.Output('out', zeroed=True), _g.Output('softmax_state', intermediate=True), _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.paddle:memory_efficient', ('query', 'key', 'value', 'attn_bias', 'p', 'scale', 'training', 'q_bounds', 'k_bounds', 'k_lengths', 'causal_diagonal')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('query', 'key', 'value', 'attn_bias', 'p', 'causal', 'scale', 'q_bounds', 'k_bounds', 'k_lengths', 'causal_diagonal'), lower='framework.kernels.lowering.attention:memory_efficient', lower_builds=True),
    data_type='query', head_size=('query', 'value'), batch_axes=(('query', -4), ('key', -4), ('value', -4), ('attn_bias', -4)),
    backward=_g.Backward(name='memory_efficient_attention_grad',
        args=('query', 'key', 'value', 'attn_bias', 'p', 'scale', 'training', 'causal', 'q_bounds', 'k_bounds', 'k_lengths', 'causal_diagonal', 'out', 'softmax_state', 'seed_offset', 'out_grad'),
        outputs=(_g.Output('query_grad', zeroed=True), _g.Output('key_grad', zeroed=True), _g.Output('value_grad', zeroed=True),
            _g.Output('attn_bias_grad', optional=True, zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('query', 'key', 'value', 'attn_bias')),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ())),
    unpack=_g.Unpack('attn_bias', 'framework.attn_bias:parts', 5),
    samples=({'query': [2, 17, 2, 16], 'key': [2, 29, 2, 16], 'value': [2, 29, 2, 24], 'p': 0.1, 'attn_bias': [1, 2, 17, 29]},
        {'query': [1, 9, 2, 8], 'key': [1, 9, 1, 8], 'value': [1, 9, 1, 8], 'scale': 0.0}, {'query': [1, 2, 2, 8], 'key': [1, 0, 2, 8], 'value': [1, 0, 2, 8]},
        {'query': [1, 2, 2, 8], 'key': [2, 2, 2, 8], 'value': [2, 2, 2, 8], 'raises': 'ValueError', 'match': 'same batch size'})))
def memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Tensor | None = None, p: float = 0.0,
    scale: float | None = None, training: bool = True,
) -> Tensor:
    """Attention on `[batch, length, heads, head size]`, with dropout rate `p`.

    `attn_bias` is a mask as in `scaled_dot_product_attention`, or one of these from
    `framework.attn_bias`, none of which is ever built as an array:

    - `LowerTriangularMask()`, and its `.add_bias(tensor)`;
    - `BlockDiagonalMask.from_seqlens(q_seqlen, kv_seqlen)`, and its `.make_causal()`;
    - `BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(q_seqlen, kv_padding, kv_seqlen,
      causal_diagonal)`.
    """
    return _call(_op_memory_efficient_attention, [query, key, value, attn_bias, p, scale, training])


@_g.declares(_op_variable_length_memory_efficient_attention := _g.Op(name='variable_length_memory_efficient_attention',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'IntArray seq_lens', 'IntArray kv_seq_lens', 'Tensor? mask', 'float? scale', 'bool causal',
        'int pre_cache_length'),
    outputs=(_g.Output('out', zeroed=True), _g.Output('softmax_state', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.paddle:variable_length', ('query', 'key', 'value', 'seq_lens', 'kv_seq_lens', 'mask', 'scale', 'pre_cache_length')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('query', 'key', 'value', 'seq_lens', 'kv_seq_lens', 'mask', 'scale', 'causal', 'pre_cache_length'), lower='framework.kernels.lowering.attention:variable_length', lower_builds=True),
    data_type='query', head_size=('query', 'value'),
    batch_axes=(('query', -4), ('key', -4), ('value', -4), ('mask', -4), ('seq_lens', -1), ('kv_seq_lens', -1)),
    backward=_g.Backward(name='variable_length_memory_efficient_attention_grad',
        args=('query', 'key', 'value', 'seq_lens', 'kv_seq_lens', 'mask', 'scale', 'causal', 'pre_cache_length', 'out', 'softmax_state', 'out_grad'),
        outputs=(_g.Output('query_grad', zeroed=True), _g.Output('key_grad', zeroed=True), _g.Output('value_grad', zeroed=True),
            _g.Output('mask_grad', optional=True, zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('query', 'key', 'value', 'mask')),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ())),
    samples=({'query': [3, 4, 70, 16], 'key': [3, 2, 75, 16], 'value': [3, 2, 75, 12], 'causal': True, 'seq_lens': [70, 0, 9], 'kv_seq_lens': [68, 5, 0], 'pre_cache_length': 7},
        {'query': [2, 2, 13, 8], 'key': [2, 2, 13, 8], 'value': [2, 2, 13, 8], 'seq_lens': [[13], [6]], 'kv_seq_lens': [[0], [11]], 'mask': {'shape': [2, 1, 20, 24], 'hidden': 0.2}, 'scale': 0.2},
        {'query': [0, 2, 3, 8], 'key': [0, 2, 3, 8], 'value': [0, 2, 3, 8], 'seq_lens': [], 'kv_seq_lens': []},
        {'query': [1, 0, 3, 8], 'key': [1, 0, 3, 8], 'value': [1, 0, 3, 8], 'seq_lens': [3], 'kv_seq_lens': [3]},
        {'query': [1, 2, 0, 8], 'key': [1, 2, 3, 8], 'value': [1, 2, 3, 8], 'seq_lens': [0], 'kv_seq_lens': [3]},
        {'query': [1, 2, 3, 8], 'key': [1, 2, 0, 8], 'value': [1, 2, 0, 8], 'seq_lens': [3], 'kv_seq_lens': [0]},
        {'query': [1, 2, 3, 0], 'key': [1, 2, 3, 0], 'value': [1, 2, 3, 0], 'seq_lens': [3], 'kv_seq_lens': [3]},
        {'query': [1, 2, 3, 8], 'key': [1, 0, 3, 8], 'value': [1, 0, 3, 8], 'seq_lens': [3], 'kv_seq_lens': [3], 'raises': 'ValueError', 'match': 'must divide'},
        {'query': [0, 2, 3, 8], 'key': [0, 2, 3, 4], 'value': [0, 2, 3, 8], 'seq_lens': [], 'kv_seq_lens': [], 'raises': 'ValueError', 'match': 'same head size'},
        {'query': [1, 2, 3, 8], 'key': [1, 2, 3, 8], 'value': [1, 2, 3, 8], 'seq_lens': [3], 'kv_seq_lens': [3], 'pre_cache_length': 1, 'raises': 'ValueError', 'match': 'kv_seq_lens'})))
def variable_length_memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, seq_lens: Tensor, kv_seq_lens: Tensor,
    mask: Tensor | None = None, scale: float | None = None, causal: bool = False,
    pre_cache_length: int = 0,
) -> Tensor:
    """Attention on padded sequences, laid out heads first: `[batch, heads, length, head size]`.

    - `seq_lens`, `kv_seq_lens`: `[batch]` or `[batch, 1]`. Work follows them, not the padding,
      which may hold anything and comes out zero.
    - `mask`: `[batch, 1 or heads, rows, columns]`. If it is larger than the scores, only its
      top-left corner is read.
    - `pre_cache_length`: keys that come before those counted in `kv_seq_lens`. With `causal`,
      query `i` sees keys `j <= i + pre_cache_length`.
    """
    return _call(_op_variable_length_memory_efficient_attention, [query, key, value, seq_lens, kv_seq_lens, mask, scale, causal, pre_cache_length])


@_g.declares(_op_attention := _g.Op(name='attention',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'Tensor? mask', 'bool causal', 'float? scale', 'Window? window', 'float? softcap', 'Tensor? alibi_slopes',
        'Tensor? sinks', 'IntArray? kv_lens', 'IntArray? q_offset', 'IntArray? block_table', 'float dropout_p', 'bool return_lse', 'IntArray? cu_seqlens_q',
        'IntArray? cu_seqlens_k', 'FloatArray? k_scale', 'FloatArray? v_scale'),
    outputs=(_g.Output('out', zeroed='cu_seqlens_q'), _g.Output('lse', zeroed='cu_seqlens_q', when='return_lse'), _g.Output('softmax_state', intermediate=True),
        _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.attention:attention', ('query', 'key', 'value', 'mask', 'causal', 'scale', 'window', 'softcap', 'alibi_slopes', 'sinks', 'kv_lens', 'q_offset', 'block_table', 'dropout_p', 'return_lse', 'cu_seqlens_q', 'cu_seqlens_k', 'k_scale', 'v_scale')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('query', 'key', 'value', 'mask', 'causal', 'scale', 'window', 'softcap', 'alibi_slopes', 'sinks', 'kv_lens', 'q_offset', 'block_table', 'dropout_p', 'return_lse', 'cu_seqlens_q', 'cu_seqlens_k', 'k_scale', 'v_scale'), lower='framework.kernels.lowering.attention:variant', lower_builds=True),
    data_type='query', head_size=('query', 'value'), growing=(('key', 1), ('value', 1), ('mask', 3), ('k_scale', 1), ('v_scale', 1)),
    batch_axes=(('query', -4), ('key', -4), ('value', -4), ('mask', -4), ('kv_lens', -1), ('q_offset', -1)),
    backward=_g.Backward(name='attention_grad',
        args=('query', 'key', 'value', 'mask', 'causal', 'scale', 'window', 'softcap', 'alibi_slopes', 'sinks', 'kv_lens', 'q_offset', 'block_table', 'dropout_p', 'return_lse', 'cu_seqlens_q', 'cu_seqlens_k', 'k_scale', 'v_scale', 'out', 'lse', 'softmax_state', 'seed_offset', 'out_grad', 'lse_grad'),
        outputs=(_g.Output('query_grad', zeroed='cu_seqlens_q'), _g.Output('key_grad', zeroed=True), _g.Output('value_grad', zeroed=True),
            _g.Output('mask_grad', optional=True, zeroed=True), _g.Output('alibi_slopes_grad', optional=True, zeroed=True),
            _g.Output('sinks_grad', optional=True, zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:unless_paged', ('block_table', 'query', 'key', 'value', 'mask', 'alibi_slopes', 'sinks')),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ()), optional=('lse_grad',)),
    variant=_g.Variant(((('softcap', 'alibi_slopes'),
                _g.Hook(reals=('softcap',), ints=(), tensors=(_g.HookTensor('alibi_slopes', True, ('h',)),),
                    score=_g.Program((('t0', 'at(tensor0, h)'),), ('((real0 * tanh((score * (real(1) / real0)))) - (t0 * real(absolute((i - j)))))',)),
                    score_grad=_g.Program((('t0', 'real(1)'), ('t1', '(t0 / real0)'), ('t2', 'tanh((score * t1))')), ('(grad * (real0 * ((t0 - (t2 * t2)) * t1)))', '(grad * (real(-1) * real(absolute((i - j)))))', 'h')),
                    scatters=(0,), keep=None, bounds=None)),
            (('alibi_slopes',),
                _g.Hook(reals=(), ints=(), tensors=(_g.HookTensor('alibi_slopes', True, ('h',)),),
                    score=_g.Program((('t0', 'at(tensor0, h)'),), ('(score - (t0 * real(absolute((i - j)))))',)),
                    score_grad=_g.Program((), ('grad', '(grad * (real(-1) * real(absolute((i - j)))))', 'h')), scatters=(0,), keep=None, bounds=None)),
            (('softcap',),
                _g.Hook(reals=('softcap',), ints=(), tensors=(), score=_g.Program((), ('(real0 * tanh((score * (real(1) / real0))))',)),
                    score_grad=_g.Program((('t0', 'real(1)'), ('t1', '(t0 / real0)'), ('t2', 'tanh((score * t1))')), ('(grad * (real0 * ((t0 - (t2 * t2)) * t1)))',)),
                    scatters=(), keep=None, bounds=None))),),
    samples=({'query': [2, 70, 4, 16], 'key': [2, 140, 2, 16], 'value': [2, 140, 2, 16], 'window': [20, 3], 'sinks': [4], 'return_lse': True, 'kv_lens': [140, 51]},
        {'query': [2, 23, 2, 16], 'key': [2, 67, 2, 16], 'value': [2, 67, 2, 16], 'causal': True, 'softcap': 2.0, 'alibi_slopes': {'values': [0.25, 0.0625], 'dtype': 'float32'}, 'q_offset': [44, -3], 'mask': {'shape': [2, 1, 23, 67], 'hidden': 0.2}, 'dropout_p': 0.1},
        {'query': [2, 2, 4, 32], 'key': [9, 7, 1, 32], 'value': [9, 7, 1, 32], 'causal': True, 'block_table': [[4, 0, 8, 2], [7, 1, -1, 99]], 'kv_lens': [26, 13], 'return_lse': True},
        {'query': [1, 40, 2, 8], 'key': [5, 16, 2, 8], 'value': [5, 16, 2, 8], 'window': [None, 0], 'block_table': [[3, 1, 4, 0, 2]], 'kv_lens': [77], 'q_offset': 30},
        {'query': [1, 3, 2, 8], 'key': [1, 0, 2, 8], 'value': [1, 0, 2, 8], 'return_lse': True},
        {'query': [1, 3, 2, 8], 'key': [2, 4, 2, 8], 'value': [2, 4, 2, 8], 'block_table': [[0, 2]], 'kv_lens': [5], 'raises': 'ValueError', 'match': 'page number'},
        {'query': [1, 3, 2, 8], 'key': [2, 4, 2, 8], 'value': [2, 4, 2, 8], 'block_table': [[0, 1]], 'raises': 'ValueError', 'match': 'needs kv_lens'},
        {'query': [1, 3, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 4, 2, 8], 'kv_lens': [5], 'raises': 'ValueError', 'match': 'kv_lens'},
        {'query': [1, 3, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 4, 2, 8], 'softcap': 0.0, 'raises': 'ValueError', 'match': 'softcap'},
        {'query': [1, 3, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 4, 2, 8], 'window': [-1, -1], 'raises': 'ValueError', 'match': 'None for open'},
        {'query': [1, 3, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 4, 2, 8], 'alibi_slopes': [3], 'raises': 'ValueError', 'match': 'alibi_slopes'},
        {'query': [44, 4, 16], 'key': [80, 2, 16], 'value': [80, 2, 16], 'causal': True, 'sinks': [4], 'cu_seqlens_q': [1, 38, 38, 39, 42], 'cu_seqlens_k': [0, 70, 73, 78, 78], 'return_lse': True},
        {'query': [6, 4, 16], 'key': {'shape': [5, 4, 2, 16], 'dtype': 'int8', 'high': 100}, 'value': {'shape': [5, 4, 2, 16], 'dtype': 'float8_e4m3fn'}, 'k_scale': 0.01, 'v_scale': [0.5, 2], 'cu_seqlens_q': [0, 5, 6], 'block_table': [[4, 0, 2], [3, -1, -1]], 'kv_lens': [9, 2], 'mask': {'shape': [2, 1, 5, 9], 'dtype': 'bool'}},
        {'query': [1, 3, 2, 8], 'key': {'shape': [1, 4, 2, 8], 'dtype': 'int8'}, 'value': [1, 4, 2, 8], 'raises': 'ValueError', 'match': 'needs k_scale'},
        {'query': [1, 3, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 4, 2, 8], 'v_scale': [1, 2, 3], 'raises': 'ValueError', 'match': 'v_scale must broadcast'},
        {'query': [3, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 4, 2, 8], 'cu_seqlens_q': [0, 4], 'raises': 'ValueError', 'match': 'cu_seqlens_q'})))
def attention(
    query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None = None, causal: bool = False,
    scale: float | None = None, window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None, alibi_slopes: Tensor | None = None, sinks: Tensor | None = None,
    kv_lens: Tensor | None = None, q_offset: Tensor | None = None,
    block_table: Tensor | None = None, dropout_p: float = 0.0, return_lse: bool = False,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Attention for current models and for serving, on `[batch, length, heads, head size]`.

    Query `i` sits at position `p = i + q_offset`. A score is scaled, capped, biased, then hidden.

    - `key`, `value`: in the query's dtype, or float16, bfloat16, int8 or `float8_e4m3fn`. With an
      8-bit one there are no gradients.
    - `mask`: as in `scaled_dot_product_attention`. Along packed queries, and along packed or paged
      keys, it counts from each sequence's start, and need only span the longest.
    - `causal`: keeps `j <= p`.
    - `window`: `(left, right)` keeps `p - left <= j <= p + right`. None leaves a side open.
    - `softcap`: `c` gives `c * tanh(score / c)`.
    - `alibi_slopes`: `[heads]`; subtracts `slope * abs(p - j)`.
    - `sinks`: `[heads]`; one more logit in the softmax's denominator.
    - `kv_lens`: `[batch]`; keys past it may hold anything.
    - `q_offset`: an integer or `[batch]`. By default the key length minus the query length, so that
      the queries are the newest tokens.
    - `block_table`: `[batch, pages per sequence]`. Key and value are then pools
      `[pages, page size, key heads, head size]`, `kv_lens` is required, and there are no gradients.
      Entries past a length, or wholly behind every query's window, are not read.
    - `return_lse`: return `(out, lse)`, with the natural log-sum-exp as `[batch, heads, length]`.
    - `cu_seqlens_q`: `[batch + 1]` prefix sums. Query and result are then `[tokens, heads,
      head size]`, and `lse` is `[heads, tokens]`. Rows in no sequence come out zero.
    - `cu_seqlens_k`: the same for key and value, in place of `kv_lens`.
    - `k_scale`, `v_scale`: a number, or float32 that broadcasts to `key.shape[:-1]`. An element's
      value is what is stored times its scale. int8 needs them.
    """
    return _call(_op_attention, [query, key, value, mask, causal, scale, window, softcap, alibi_slopes, sinks, kv_lens, q_offset, block_table, dropout_p, return_lse, cu_seqlens_q, cu_seqlens_k, k_scale, v_scale])


@_g.declares(_op_merge_attention := _g.Op(name='merge_attention', args=_g.args('Tensor out_a', 'Tensor lse_a', 'Tensor out_b', 'Tensor lse_b'), outputs=(_g.Output('out'), _g.Output('lse')),
    infer_meta=_g.Function('framework.infermeta.attention:merge', ('out_a', 'lse_a', 'out_b', 'lse_b')),
    kernels=_g.Kernels(_forward_merge_attention, ('out_a', 'lse_a', 'out_b', 'lse_b')), data_type='out_a',
    batch_axes=(('out_a', -4), ('lse_a', -3), ('out_b', -4), ('lse_b', -3)),
    backward=_g.Backward(name='merge_attention_grad', args=('out_a', 'lse_a', 'out_b', 'lse_b', 'lse', 'out_grad', 'lse_grad'),
        outputs=(_g.Output('out_a_grad'), _g.Output('lse_a_grad'), _g.Output('out_b_grad'), _g.Output('lse_b_grad')),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('out_a', 'lse_a', 'out_b', 'lse_b')),
        kernels=_g.Kernels(_backward_merge_attention, ('out_a', 'lse_a', 'out_b', 'lse_b', 'lse', 'out_grad', 'lse_grad')), optional=('lse_grad',)),
    samples=({'out_a': [2, 5, 3, 9], 'lse_a': {'shape': [2, 3, 5], 'dtype': 'float32', 'hidden': 0.3}, 'out_b': [2, 5, 3, 9], 'lse_b': {'shape': [2, 3, 5], 'dtype': 'float32'}},
        {'out_a': [21, 3, 9], 'lse_a': [3, 21], 'out_b': [21, 3, 9], 'lse_b': [3, 21]},
        {'out_a': [2, 0, 3, 8], 'lse_a': [2, 3, 0], 'out_b': [2, 0, 3, 8], 'lse_b': [2, 3, 0]},
        {'out_a': [2, 5, 3, 8], 'lse_a': [2, 5, 3], 'out_b': [2, 5, 3, 8], 'lse_b': [2, 3, 5], 'raises': 'ValueError', 'match': 'lse_a must be'})))
def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor,
) -> tuple[Tensor, ...]:
    """Combine two results of `attention(..., return_lse=True)` for the same queries.

    They may be packed, with `out` as `[tokens, heads, head size]` and `lse` as `[heads, tokens]`.

    Returns `(out, lse)` for the union of both key sets. Give `sinks` to only one of the two calls.
    """
    return _call(_op_merge_attention, [out_a, lse_a, out_b, lse_b])


@_g.declares(_op_write_kv_cache := _g.Op(name='write_kv_cache',
    args=_g.args('Tensor key_cache', 'Tensor value_cache', 'Tensor key', 'Tensor value', 'IntArray block_table', 'IntArray kv_lens', 'IntArray? new_lens',
        'IntArray? cu_seqlens_q', 'FloatArray? k_scale', 'FloatArray? v_scale'),
    outputs=(_g.Output('key_cache_out', inplace='key_cache'), _g.Output('value_cache_out', inplace='value_cache')),
    infer_meta=_g.Function('framework.infermeta.attention:write_cache', ('key_cache', 'value_cache', 'key', 'value', 'block_table', 'kv_lens', 'new_lens', 'cu_seqlens_q', 'k_scale', 'v_scale')),
    kernels=_g.Kernels(_forward_write_kv_cache, ('key_cache', 'value_cache', 'key', 'value', 'block_table', 'kv_lens', 'new_lens', 'cu_seqlens_q', 'k_scale', 'v_scale'), lower='framework.kernels.lowering.cache:write', lower_builds=True),
    data_type='key_cache', may_write=('k_scale', 'v_scale'),
    samples=({'key_cache': [6, 5, 2, 12], 'value_cache': [6, 5, 2, 7], 'key': [2, 8, 2, 12], 'value': [2, 8, 2, 7], 'block_table': [[5, 0, 3], [2, -1, -1]], 'kv_lens': [13, 4]},
        {'key_cache': [4, 4, 1, 8], 'value_cache': [4, 4, 1, 8], 'key': [2, 3, 1, 8], 'value': [2, 3, 1, 8], 'block_table': [[3, 0], [2, 1]], 'kv_lens': [6, 8], 'new_lens': [1, 3]},
        {'key_cache': [2, 4, 1, 8], 'value_cache': [2, 4, 1, 8], 'key': [1, 0, 1, 8], 'value': [1, 0, 1, 8], 'block_table': [[1]], 'kv_lens': [2]},
        {'key_cache': [2, 4, 1, 8], 'value_cache': [2, 4, 1, 8], 'key': [1, 2, 1, 8], 'value': [1, 2, 1, 8], 'block_table': [[0, 2]], 'kv_lens': [5], 'raises': 'ValueError', 'match': 'page number'},
        {'key_cache': [4, 4, 2, 8], 'value_cache': [4, 4, 2, 8], 'key': [7, 2, 8], 'value': [7, 2, 8], 'block_table': [[3, 0], [-1, -1], [2, 1]], 'kv_lens': [6, 0, 8], 'cu_seqlens_q': [0, 5, 5, 6], 'k_scale': 0.5, 'v_scale': [2, 4]},
        {'key_cache': [2, 4, 1, 8], 'value_cache': [2, 4, 1, 8], 'key': [1, 2, 1, 8], 'k_scale': 0, 'value': [1, 2, 1, 8], 'block_table': [[0, 1]], 'kv_lens': [5], 'raises': 'ValueError', 'match': 'k_scale must be finite'})))
def write_kv_cache(
    key_cache: Tensor, value_cache: Tensor, key: Tensor, value: Tensor, block_table: Tensor,
    kv_lens: Tensor, new_lens: Tensor | None = None, *, cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Write each sequence's newest keys and values into a paged cache, in place.

    - `key_cache`, `value_cache`, `block_table`: the pools and table that `attention` reads.
    - `key`, `value`: `[batch, length, key heads, head size]`. The last row is the newest token.
    - `kv_lens`: `[batch]`, the lengths once the tokens are written, as `attention` takes them.
      Rows that would come before position 0 are left padding, and are skipped.
    - `new_lens`: `[batch]`; write only this many of the last rows.
    - `cu_seqlens_q`: `[batch + 1]` prefix sums, for `key` and `value` as `[tokens, key heads,
      head size]`.
    - `k_scale`, `v_scale`: what rows are divided by. An array with the cache's own `shape[:-1]` is
      an output, and gets each new row's scale. Any other is given, and is above 0 and finite.

    Rows are rounded to the nearest value of the cache's dtype, and saturate. `key` and `value` may
    overlap the caches, and are read as they were. Returns the two caches.
    """
    return _call(_op_write_kv_cache, [key_cache, value_cache, key, value, block_table, kv_lens, new_lens, cu_seqlens_q, k_scale, v_scale])


@_g.declares(_op_key_weights := _g.Op(name='key_weights',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor? lse', 'Tensor? mask', 'bool causal', 'float? scale', 'Window? window', 'float? softcap', 'Tensor? alibi_slopes',
        'Tensor? sinks', 'IntArray? kv_lens', 'IntArray? q_offset', 'IntArray? block_table', 'IntArray? cu_seqlens_q', 'IntArray? cu_seqlens_k',
        'FloatArray? k_scale'),
    outputs=(_g.Output('weights', zeroed=True),),
    infer_meta=_g.Function('framework.infermeta.key_weights:key_weights', ('query', 'key', 'lse', 'mask', 'causal', 'scale', 'window', 'softcap', 'alibi_slopes', 'sinks', 'kv_lens', 'q_offset', 'block_table', 'cu_seqlens_q', 'cu_seqlens_k', 'k_scale')),
    kernels=_g.Kernels(_forward_key_weights, ('query', 'key', 'lse', 'mask', 'causal', 'scale', 'window', 'softcap', 'alibi_slopes', 'sinks', 'kv_lens', 'q_offset', 'block_table', 'cu_seqlens_q', 'cu_seqlens_k', 'k_scale'), lower='framework.kernels.lowering.key_weights:key_weights', lower_builds=True),
    data_type='query', head_size=('query',), batch_axes=(('query', -4), ('key', -4), ('lse', -3), ('mask', -4), ('kv_lens', -1), ('q_offset', -1)),
    variant=_g.Variant(((('softcap', 'alibi_slopes'),
                _g.Hook(reals=('softcap',), ints=(), tensors=(_g.HookTensor('alibi_slopes', True, ('h',)),),
                    score=_g.Program((('t0', 'at(tensor0, h)'),), ('((real0 * tanh((score * (real(1) / real0)))) - (t0 * real(absolute((i - j)))))',)),
                    score_grad=_g.Program((('t0', 'real(1)'), ('t1', '(t0 / real0)'), ('t2', 'tanh((score * t1))')), ('(grad * (real0 * ((t0 - (t2 * t2)) * t1)))', '(grad * (real(-1) * real(absolute((i - j)))))', 'h')),
                    scatters=(0,), keep=None, bounds=None)),
            (('alibi_slopes',),
                _g.Hook(reals=(), ints=(), tensors=(_g.HookTensor('alibi_slopes', True, ('h',)),),
                    score=_g.Program((('t0', 'at(tensor0, h)'),), ('(score - (t0 * real(absolute((i - j)))))',)),
                    score_grad=_g.Program((), ('grad', '(grad * (real(-1) * real(absolute((i - j)))))', 'h')), scatters=(0,), keep=None, bounds=None)),
            (('softcap',),
                _g.Hook(reals=('softcap',), ints=(), tensors=(), score=_g.Program((), ('(real0 * tanh((score * (real(1) / real0))))',)),
                    score_grad=_g.Program((('t0', 'real(1)'), ('t1', '(t0 / real0)'), ('t2', 'tanh((score * t1))')), ('(grad * (real0 * ((t0 - (t2 * t2)) * t1)))',)),
                    scatters=(), keep=None, bounds=None))),),
    samples=({'query': [2, 70, 4, 16], 'key': [2, 140, 2, 16], 'window': [20, 3], 'sinks': [4], 'kv_lens': [140, 51]},
        {'query': [2, 23, 2, 16], 'key': [2, 67, 2, 16], 'causal': True, 'softcap': 2.0, 'alibi_slopes': {'values': [0.25, 0.0625], 'dtype': 'float32'}, 'q_offset': [44, -3], 'mask': {'shape': [2, 1, 23, 67], 'hidden': 0.2}, 'lse': {'shape': [2, 2, 23], 'dtype': 'float32'}},
        {'query': [26, 3, 32], 'key': [9, 7, 1, 32], 'causal': True, 'cu_seqlens_q': [0, 1, 25], 'block_table': [[7, 1, -1, 99], [4, 0, 8, 2]], 'kv_lens': [13, 26]},
        {'query': [9, 2, 8], 'key': [80, 2, 8], 'cu_seqlens_q': [0, 4, 4, 9], 'cu_seqlens_k': [0, 70, 73, 79], 'lse': [2, 9]},
        {'query': [1, 0, 2, 8], 'key': [1, 4, 2, 8]}, {'query': [1, 3, 2, 8], 'key': [1, 0, 2, 8]}, {'query': [1, 3, 2, 0], 'key': [1, 4, 2, 0]},
        {'query': [1, 3, 2, 8], 'key': [1, 4, 2, 8], 'lse': [1, 3, 2], 'raises': 'ValueError', 'match': 'lse must be'},
        {'query': [1, 3, 2, 8], 'key': [2, 4, 2, 8], 'block_table': [[0, 2]], 'kv_lens': [5], 'raises': 'ValueError', 'match': 'page number'})))
def key_weights(
    query: Tensor, key: Tensor, lse: Tensor | None = None, *, mask: Tensor | None = None,
    causal: bool = False, scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, sinks: Tensor | None = None, kv_lens: Tensor | None = None,
    q_offset: Tensor | None = None, block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    k_scale: Tensor | None = None,
) -> Tensor:
    """Each key's attention weights, summed over the queries of each head, as for cache eviction.

    The keyword arguments are `attention`'s, and mean the same.

    - `lse`: what `attention(..., return_lse=True)` gave. A weight is then `exp(score - lse)`, and
      `sinks` count only through it. Without it, a first pass finds each row's softmax.

    Returns `[batch, heads, key length]` in float32, or float64 for float64. For a paged cache the
    last axis has the positions that `block_table` has room for. With `cu_seqlens_k` it is
    `[heads, key tokens]`. A key that no query sees gets 0. There are no gradients.
    """
    return _call(_op_key_weights, [query, key, lse, mask, causal, scale, window, softcap, alibi_slopes, sinks, kv_lens, q_offset, block_table, cu_seqlens_q, cu_seqlens_k, k_scale])


@_g.declares(_op_calc_reduced_attention_scores := _g.Op(name='calc_reduced_attention_scores', args=_g.args('Tensor query', 'Tensor key', 'Tensor softmax_lse'), outputs=(_g.Output('reduced_scores', zeroed=True),),
    infer_meta=_g.Function('framework.infermeta.key_weights:reduced_scores', ('query', 'key', 'softmax_lse')),
    kernels=_g.Kernels(_forward_key_weights, ('query', 'key', 'softmax_lse'), lower='framework.kernels.lowering.key_weights:reduced_scores', lower_builds=True),
    data_type='query', head_size=('query',), batch_axes=(('query', -4), ('key', -4), ('softmax_lse', -3)),
    samples=({'query': [2, 37, 4, 16], 'key': [2, 70, 2, 16], 'softmax_lse': {'shape': [2, 4, 128], 'dtype': 'float32'}},
        {'query': [1, 5, 2, 8], 'key': [1, 4, 2, 8], 'softmax_lse': [1, 2, 4], 'raises': 'ValueError', 'match': 'softmax_lse must be'})))
def calc_reduced_attention_scores(
    query: Tensor, key: Tensor, softmax_lse: Tensor,
) -> Tensor:
    """`key_weights` under Paddle's name, with no mask and the scale `head size ** -0.5`.

    `softmax_lse` is `[batch, heads, query length]`. Its last axis may be longer, as Paddle rounds
    it up, and the rest is not read. Returns `[batch, heads, 1, key length]`.
    """
    return _call(_op_calc_reduced_attention_scores, [query, key, softmax_lse])


@_g.declares(_op_flashmask_attention := _g.Op(name='flashmask_attention',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'IntArray? startend_row_indices', 'float dropout', 'bool causal', 'Window? window_size',
        'bool return_softmax_lse', 'bool return_seed_offset', 'IntArray? fixed_seed_offset', 'str rng_name', 'bool training', 'str? name',
        'float? softmax_scale', 'IntArray? block_mask'),
    outputs=(_g.Output('out'), _g.Output('lse', when='return_softmax_lse'), _g.Output('softmax_state', intermediate=True),
        _g.Output('seed_offset', intermediate=True, when='return_seed_offset')),
    infer_meta=_g.Function('framework.infermeta.attention:flashmask', ('query', 'key', 'value', 'startend_row_indices', 'dropout', 'causal', 'window_size', 'return_softmax_lse', 'return_seed_offset', 'fixed_seed_offset', 'rng_name', 'training', 'softmax_scale', 'block_mask')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('query', 'key', 'value', 'startend_row_indices', 'dropout', 'causal', 'window_size', 'return_softmax_lse', 'return_seed_offset', 'fixed_seed_offset', 'rng_name', 'training', 'softmax_scale', 'block_mask'), lower='framework.kernels.lowering.attention:flashmask', lower_builds=True),
    data_type='query', head_size=('query', 'value'), batch_axes=(('query', -4), ('key', -4), ('value', -4), ('startend_row_indices', -4), ('block_mask', -4)),
    backward=_g.Backward(name='flashmask_attention_grad',
        args=('query', 'key', 'value', 'startend_row_indices', 'dropout', 'causal', 'window_size', 'return_softmax_lse', 'return_seed_offset', 'fixed_seed_offset', 'rng_name', 'training', 'name', 'softmax_scale', 'block_mask', 'out', 'lse', 'softmax_state', 'seed_offset', 'out_grad', 'lse_grad'),
        outputs=(_g.Output('query_grad'), _g.Output('key_grad'), _g.Output('value_grad')),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('query', 'key', 'value')),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ()), optional=('lse_grad',)),
    variant=_g.Variant(((('block_mask', 'ranges'),
                _g.Hook(reals=(), ints=('group', 'block_group', 'block'),
                    tensors=(_g.HookTensor('block_mask', False, ('b', '', '', ''), is_searched=True),
                        _g.HookTensor('ranges', False, ('', 'b', '', 'j'), is_searched=True)),
                    score=None, score_grad=None, scatters=(),
                    keep=_g.Program((('t0', 'floordiv(h, int0)'), ('t1', 'at(tensor1, 0, b, t0, j)'), ('t2', 'at(tensor1, 1, b, t0, j)'), ('t3', 'at(tensor1, 2, b, t0, j)'), ('t4', 'at(tensor1, 3, b, t0, j)'), ('t5', 'floordiv(h, int1)'), ('t6', 'floordiv(i, int2)'), ('t7', 'floordiv(j, int2)'), ('t8', 'at(tensor0, b, t5, t6, t7)')), ('both(negate(either(both((t1 <= i), (i < t2)), both((t3 <= i), (i < t4)))), negate((t8 == 0)))',)),
                    bounds=_g.Program((('t0', 'floordiv(h_lo, int0)'), ('t1', 'floordiv(h_hi, int0)'), ('t2', 'minimum(t0, t1)'), ('t3', 'maximum(t0, t1)'), ('t4', 'floordiv(h_lo, int1)'), ('t5', 'floordiv(h_hi, int1)'), ('t6', 'minimum(t4, t5)'), ('t7', 'maximum(t4, t5)'), ('t8', 'floordiv(i_lo, int2)'), ('t9', 'floordiv(i_hi, int2)'), ('t10', 'minimum(t8, t9)'), ('t11', 'maximum(t8, t9)'), ('t12', 'floordiv(j_lo, int2)'), ('t13', 'floordiv(j_hi, int2)'), ('t14', 'minimum(t12, t13)'), ('t15', 'maximum(t12, t13)'), ('t16', 'highest(tensor0, b, b, t6, t7, t10, t11, t14, t15)'), ('t17', 'lowest(tensor0, b, b, t6, t7, t10, t11, t14, t15)')), ('both(negate(either(both((highest(tensor1, 0, 0, b, b, t2, t3, j_lo, j_hi) <= i_lo), (i_hi < lowest(tensor1, 1, 1, b, b, t2, t3, j_lo, j_hi))), both((highest(tensor1, 2, 2, b, b, t2, t3, j_lo, j_hi) <= i_lo), (i_hi < lowest(tensor1, 3, 3, b, b, t2, t3, j_lo, j_hi))))), negate(both((t16 <= 0), (0 <= t17))))', 'both(negate(either(both((lowest(tensor1, 0, 0, b, b, t2, t3, j_lo, j_hi) <= i_hi), (i_lo < highest(tensor1, 1, 1, b, b, t2, t3, j_lo, j_hi))), both((lowest(tensor1, 2, 2, b, b, t2, t3, j_lo, j_hi) <= i_hi), (i_lo < highest(tensor1, 3, 3, b, b, t2, t3, j_lo, j_hi))))), negate(both((t17 <= 0), (0 <= t16))))')),
                    guard=_g.Guard(is_safe=_g.Program((('t0', 'extent(tensor1, 0)'), ('t1', 'floordiv(h_lo, int0)'), ('t2', 'floordiv(h_hi, int0)'), ('t3', 'either(either((minimum(t1, t2) < 0), (extent(tensor1, 2) <= maximum(t1, t2))), either((j_lo < 0), (extent(tensor1, 3) <= j_hi)))'), ('t4', '(-9223372036854775808 <= i_hi)'), ('t5', 'negate(both((9223372036854775807 <= i_lo), (i_hi < -9223372036854775808)))'), ('t6', 'floordiv(h_lo, int1)'), ('t7', 'floordiv(h_hi, int1)'), ('t8', 'floordiv(i_lo, int2)'), ('t9', 'floordiv(i_hi, int2)'), ('t10', 'floordiv(j_lo, int2)'), ('t11', 'floordiv(j_hi, int2)')), ('negate(either(either(either(either(either((0 < 0), (t0 <= 0)), t3), both(t4, either(either((1 < 0), (t0 <= 1)), t3))), both(t5, either(either(either((2 < 0), (t0 <= 2)), t3), both(t4, either(either((3 < 0), (t0 <= 3)), t3))))), both(t5, either(either((minimum(t6, t7) < 0), (extent(tensor0, 1) <= maximum(t6, t7))), either(either((minimum(t8, t9) < 0), (extent(tensor0, 2) <= maximum(t8, t9))), either((minimum(t10, t11) < 0), (extent(tensor0, 3) <= maximum(t10, t11))))))))',)),
                        fault=_g.Program((('t0', 'extent(tensor1, 0)'), ('t1', 'either((0 < 0), (t0 <= 0))'), ('t2', 'floordiv(h, int0)'), ('t3', 'either((t2 < 0), (extent(tensor1, 2) <= t2))'), ('t4', 'either(t3, either((j < 0), (extent(tensor1, 3) <= j)))'), ('t5', 'either(t1, t4)'), ('t6', 'at(tensor1, 0, b, t2, j)'), ('t7', '(t6 <= i)'), ('t8', 'either((1 < 0), (t0 <= 1))'), ('t9', 'either(t5, both(t7, either(t8, t4)))'), ('t10', 'at(tensor1, 1, b, t2, j)'), ('t11', 'both(t7, (i < t10))'), ('t12', 'either((2 < 0), (t0 <= 2))'), ('t13', 'either(t12, t4)'), ('t14', 'at(tensor1, 2, b, t2, j)'), ('t15', '(t14 <= i)'), ('t16', 'either((3 < 0), (t0 <= 3))'), ('t17', 'either(t9, both(negate(t11), either(t13, both(t15, either(t16, t4)))))'), ('t18', 'at(tensor1, 3, b, t2, j)'), ('t19', 'floordiv(h, int1)'), ('t20', 'either((t19 < 0), (extent(tensor0, 1) <= t19))'), ('t21', 'floordiv(i, int2)'), ('t22', 'either((t21 < 0), (extent(tensor0, 2) <= t21))'), ('t23', 'floordiv(j, int2)'), ('t24', 'where(t3, 2, 3)'), ('t25', 'where(t3, t2, j)')), ('either(t17, both(negate(either(t11, both(t15, (i < t18)))), either(t20, either(t22, either((t23 < 0), (extent(tensor0, 3) <= t23))))))', 'where(t17, 1, 0)', 'where(t17, where(t9, where(t5, where(t1, 0, t24), where(t8, 0, t24)), where(t13, where(t12, 0, t24), where(t16, 0, t24))), where(t20, 1, where(t22, 2, 3)))', 'where(t17, where(t9, where(t5, where(t1, 0, t25), where(t8, 1, t25)), where(t13, where(t12, 2, t25), where(t16, 3, t25))), where(t20, t19, where(t22, t21, t23)))')),
                        score=_g.Program((('t0', 'extent(tensor1, 0)'), ('t1', 'floordiv(h, int0)'), ('t2', 'either(either((t1 < 0), (extent(tensor1, 2) <= t1)), either((j < 0), (extent(tensor1, 3) <= j)))'), ('t3', 'at(tensor1, 0, b, t1, j)'), ('t4', '(t3 <= i)'), ('t5', 'at(tensor1, 1, b, t1, j)'), ('t6', 'both(t4, (i < t5))'), ('t7', 'at(tensor1, 2, b, t1, j)'), ('t8', '(t7 <= i)'), ('t9', 'at(tensor1, 3, b, t1, j)'), ('t10', 'floordiv(h, int1)'), ('t11', 'floordiv(i, int2)'), ('t12', 'floordiv(j, int2)')), ('where(either(either(either(either(either((0 < 0), (t0 <= 0)), t2), both(t4, either(either((1 < 0), (t0 <= 1)), t2))), both(negate(t6), either(either(either((2 < 0), (t0 <= 2)), t2), both(t8, either(either((3 < 0), (t0 <= 3)), t2))))), both(negate(either(t6, both(t8, (i < t9)))), either(either((t10 < 0), (extent(tensor0, 1) <= t10)), either(either((t11 < 0), (extent(tensor0, 2) <= t11)), either((t12 < 0), (extent(tensor0, 3) <= t12)))))), (infinity() - infinity()), score)',)),
                        keep=_g.Program((('t0', 'extent(tensor1, 0)'), ('t1', 'floordiv(h, int0)'), ('t2', 'either(either((t1 < 0), (extent(tensor1, 2) <= t1)), either((j < 0), (extent(tensor1, 3) <= j)))'), ('t3', 'at(tensor1, 0, b, t1, j)'), ('t4', 'at(tensor1, 1, b, t1, j)'), ('t5', 'at(tensor1, 2, b, t1, j)'), ('t6', 'at(tensor1, 3, b, t1, j)'), ('t7', 'floordiv(h, int1)'), ('t8', 'floordiv(i, int2)'), ('t9', 'floordiv(j, int2)'), ('t10', 'at(tensor0, b, t7, t8, t9)')), ('both(both(either(either(either(either((0 < 0), (t0 <= 0)), t2), negate((t3 <= i))), either(either(either((1 < 0), (t0 <= 1)), t2), negate((i < t4)))), either(either(either(either((2 < 0), (t0 <= 2)), t2), negate((t5 <= i))), either(either(either((3 < 0), (t0 <= 3)), t2), negate((i < t6))))), either(either(either((t7 < 0), (extent(tensor0, 1) <= t7)), either(either((t8 < 0), (extent(tensor0, 2) <= t8)), either((t9 < 0), (extent(tensor0, 3) <= t9)))), negate((t10 == 0))))',)),
                        bounds=_g.Program((('t0', 'extent(tensor1, 0)'), ('t1', 'either((0 < 0), (t0 <= 0))'), ('t2', 'floordiv(h_lo, int0)'), ('t3', 'floordiv(h_hi, int0)'), ('t4', 'minimum(t2, t3)'), ('t5', 'extent(tensor1, 2)'), ('t6', 'maximum(t2, t3)'), ('t7', 'extent(tensor1, 3)'), ('t8', 'either(either((t4 < 0), (t5 <= t6)), either((j_lo < 0), (t7 <= j_hi)))'), ('t9', 'either((1 < 0), (t0 <= 1))'), ('t10', 'either((2 < 0), (t0 <= 2))'), ('t11', 'either((3 < 0), (t0 <= 3))'), ('t12', 'floordiv(h_lo, int1)'), ('t13', 'floordiv(h_hi, int1)'), ('t14', 'minimum(t12, t13)'), ('t15', 'extent(tensor0, 1)'), ('t16', 'maximum(t12, t13)'), ('t17', 'floordiv(i_lo, int2)'), ('t18', 'floordiv(i_hi, int2)'), ('t19', 'minimum(t17, t18)'), ('t20', 'extent(tensor0, 2)'), ('t21', 'maximum(t17, t18)'), ('t22', 'floordiv(j_lo, int2)'), ('t23', 'floordiv(j_hi, int2)'), ('t24', 'minimum(t22, t23)'), ('t25', 'extent(tensor0, 3)'), ('t26', 'maximum(t22, t23)'), ('t27', 'highest(tensor0, b, b, t14, t16, t19, t21, t24, t26)'), ('t28', 'lowest(tensor0, b, b, t14, t16, t19, t21, t24, t26)'), ('t29', 'either(either((t6 < 0), (t5 <= t4)), either((j_hi < 0), (t7 <= j_lo)))')), ('both(both(either(either(either(t1, t8), negate((highest(tensor1, 0, 0, b, b, t4, t6, j_lo, j_hi) <= i_lo))), either(either(t9, t8), negate((i_hi < lowest(tensor1, 1, 1, b, b, t4, t6, j_lo, j_hi))))), either(either(either(t10, t8), negate((highest(tensor1, 2, 2, b, b, t4, t6, j_lo, j_hi) <= i_lo))), either(either(t11, t8), negate((i_hi < lowest(tensor1, 3, 3, b, b, t4, t6, j_lo, j_hi)))))), either(either(either((t14 < 0), (t15 <= t16)), either(either((t19 < 0), (t20 <= t21)), either((t24 < 0), (t25 <= t26)))), negate(both((t27 <= 0), (0 <= t28)))))', 'both(both(either(either(either(t1, t29), negate((lowest(tensor1, 0, 0, b, b, t4, t6, j_lo, j_hi) <= i_hi))), either(either(t9, t29), negate((i_lo < highest(tensor1, 1, 1, b, b, t4, t6, j_lo, j_hi))))), either(either(either(t10, t29), negate((lowest(tensor1, 2, 2, b, b, t4, t6, j_lo, j_hi) <= i_hi))), either(either(t11, t29), negate((i_lo < highest(tensor1, 3, 3, b, b, t4, t6, j_lo, j_hi)))))), either(either(either((t16 < 0), (t15 <= t14)), either(either((t21 < 0), (t20 <= t19)), either((t26 < 0), (t25 <= t24)))), negate(both((t28 <= 0), (0 <= t27)))))'))))),
            (('block_mask',),
                _g.Hook(reals=(), ints=('block_group', 'block'), tensors=(_g.HookTensor('block_mask', False, ('b', '', '', ''), is_searched=True),), score=None,
                    score_grad=None, scatters=(),
                    keep=_g.Program((('t0', 'floordiv(h, int0)'), ('t1', 'floordiv(i, int1)'), ('t2', 'floordiv(j, int1)'), ('t3', 'at(tensor0, b, t0, t1, t2)')), ('negate((t3 == 0))',)),
                    bounds=_g.Program((('t0', 'floordiv(h_lo, int0)'), ('t1', 'floordiv(h_hi, int0)'), ('t2', 'minimum(t0, t1)'), ('t3', 'maximum(t0, t1)'), ('t4', 'floordiv(i_lo, int1)'), ('t5', 'floordiv(i_hi, int1)'), ('t6', 'minimum(t4, t5)'), ('t7', 'maximum(t4, t5)'), ('t8', 'floordiv(j_lo, int1)'), ('t9', 'floordiv(j_hi, int1)'), ('t10', 'minimum(t8, t9)'), ('t11', 'maximum(t8, t9)'), ('t12', 'highest(tensor0, b, b, t2, t3, t6, t7, t10, t11)'), ('t13', 'lowest(tensor0, b, b, t2, t3, t6, t7, t10, t11)')), ('negate(both((t12 <= 0), (0 <= t13)))', 'negate(both((t13 <= 0), (0 <= t12)))')),
                    guard=_g.Guard(is_safe=_g.Program((('t0', 'floordiv(h_lo, int0)'), ('t1', 'floordiv(h_hi, int0)'), ('t2', 'floordiv(i_lo, int1)'), ('t3', 'floordiv(i_hi, int1)'), ('t4', 'floordiv(j_lo, int1)'), ('t5', 'floordiv(j_hi, int1)')), ('negate(either(either((minimum(t0, t1) < 0), (extent(tensor0, 1) <= maximum(t0, t1))), either(either((minimum(t2, t3) < 0), (extent(tensor0, 2) <= maximum(t2, t3))), either((minimum(t4, t5) < 0), (extent(tensor0, 3) <= maximum(t4, t5))))))',)),
                        fault=_g.Program((('t0', 'floordiv(h, int0)'), ('t1', 'either((t0 < 0), (extent(tensor0, 1) <= t0))'), ('t2', 'floordiv(i, int1)'), ('t3', 'either((t2 < 0), (extent(tensor0, 2) <= t2))'), ('t4', 'floordiv(j, int1)')), ('either(t1, either(t3, either((t4 < 0), (extent(tensor0, 3) <= t4))))', '0', 'where(t1, 1, where(t3, 2, 3))', 'where(t1, t0, where(t3, t2, t4))')),
                        score=_g.Program((('t0', 'floordiv(h, int0)'), ('t1', 'floordiv(i, int1)'), ('t2', 'floordiv(j, int1)')), ('where(either(either((t0 < 0), (extent(tensor0, 1) <= t0)), either(either((t1 < 0), (extent(tensor0, 2) <= t1)), either((t2 < 0), (extent(tensor0, 3) <= t2)))), (infinity() - infinity()), score)',)),
                        keep=_g.Program((('t0', 'floordiv(h, int0)'), ('t1', 'floordiv(i, int1)'), ('t2', 'floordiv(j, int1)'), ('t3', 'at(tensor0, b, t0, t1, t2)')), ('either(either(either((t0 < 0), (extent(tensor0, 1) <= t0)), either(either((t1 < 0), (extent(tensor0, 2) <= t1)), either((t2 < 0), (extent(tensor0, 3) <= t2)))), negate((t3 == 0)))',)),
                        bounds=_g.Program((('t0', 'floordiv(h_lo, int0)'), ('t1', 'floordiv(h_hi, int0)'), ('t2', 'minimum(t0, t1)'), ('t3', 'extent(tensor0, 1)'), ('t4', 'maximum(t0, t1)'), ('t5', 'floordiv(i_lo, int1)'), ('t6', 'floordiv(i_hi, int1)'), ('t7', 'minimum(t5, t6)'), ('t8', 'extent(tensor0, 2)'), ('t9', 'maximum(t5, t6)'), ('t10', 'floordiv(j_lo, int1)'), ('t11', 'floordiv(j_hi, int1)'), ('t12', 'minimum(t10, t11)'), ('t13', 'extent(tensor0, 3)'), ('t14', 'maximum(t10, t11)'), ('t15', 'highest(tensor0, b, b, t2, t4, t7, t9, t12, t14)'), ('t16', 'lowest(tensor0, b, b, t2, t4, t7, t9, t12, t14)')), ('either(either(either((t2 < 0), (t3 <= t4)), either(either((t7 < 0), (t8 <= t9)), either((t12 < 0), (t13 <= t14)))), negate(both((t15 <= 0), (0 <= t16))))', 'either(either(either((t4 < 0), (t3 <= t2)), either(either((t9 < 0), (t8 <= t7)), either((t14 < 0), (t13 <= t12)))), negate(both((t16 <= 0), (0 <= t15))))'))))),
            (('ranges',),
                _g.Hook(reals=(), ints=('group',), tensors=(_g.HookTensor('ranges', False, ('', 'b', '', 'j'), is_searched=True),), score=None, score_grad=None,
                    scatters=(),
                    keep=_g.Program((('t0', 'floordiv(h, int0)'), ('t1', 'at(tensor0, 0, b, t0, j)'), ('t2', 'at(tensor0, 1, b, t0, j)'), ('t3', 'at(tensor0, 2, b, t0, j)'), ('t4', 'at(tensor0, 3, b, t0, j)')), ('negate(either(both((t1 <= i), (i < t2)), both((t3 <= i), (i < t4))))',)),
                    bounds=_g.Program((('t0', 'floordiv(h_lo, int0)'), ('t1', 'floordiv(h_hi, int0)'), ('t2', 'minimum(t0, t1)'), ('t3', 'maximum(t0, t1)')), ('negate(either(both((highest(tensor0, 0, 0, b, b, t2, t3, j_lo, j_hi) <= i_lo), (i_hi < lowest(tensor0, 1, 1, b, b, t2, t3, j_lo, j_hi))), both((highest(tensor0, 2, 2, b, b, t2, t3, j_lo, j_hi) <= i_lo), (i_hi < lowest(tensor0, 3, 3, b, b, t2, t3, j_lo, j_hi)))))', 'negate(either(both((lowest(tensor0, 0, 0, b, b, t2, t3, j_lo, j_hi) <= i_hi), (i_lo < highest(tensor0, 1, 1, b, b, t2, t3, j_lo, j_hi))), both((lowest(tensor0, 2, 2, b, b, t2, t3, j_lo, j_hi) <= i_hi), (i_lo < highest(tensor0, 3, 3, b, b, t2, t3, j_lo, j_hi)))))')),
                    guard=_g.Guard(is_safe=_g.Program((('t0', 'extent(tensor0, 0)'), ('t1', 'floordiv(h_lo, int0)'), ('t2', 'floordiv(h_hi, int0)'), ('t3', 'either(either((minimum(t1, t2) < 0), (extent(tensor0, 2) <= maximum(t1, t2))), either((j_lo < 0), (extent(tensor0, 3) <= j_hi)))'), ('t4', '(-9223372036854775808 <= i_hi)')), ('negate(either(either(either(either((0 < 0), (t0 <= 0)), t3), both(t4, either(either((1 < 0), (t0 <= 1)), t3))), both(negate(both((9223372036854775807 <= i_lo), (i_hi < -9223372036854775808))), either(either(either((2 < 0), (t0 <= 2)), t3), both(t4, either(either((3 < 0), (t0 <= 3)), t3))))))',)),
                        fault=_g.Program((('t0', 'extent(tensor0, 0)'), ('t1', 'either((0 < 0), (t0 <= 0))'), ('t2', 'floordiv(h, int0)'), ('t3', 'either((t2 < 0), (extent(tensor0, 2) <= t2))'), ('t4', 'either(t3, either((j < 0), (extent(tensor0, 3) <= j)))'), ('t5', 'either(t1, t4)'), ('t6', 'at(tensor0, 0, b, t2, j)'), ('t7', '(t6 <= i)'), ('t8', 'either((1 < 0), (t0 <= 1))'), ('t9', 'either(t5, both(t7, either(t8, t4)))'), ('t10', 'at(tensor0, 1, b, t2, j)'), ('t11', 'either((2 < 0), (t0 <= 2))'), ('t12', 'either(t11, t4)'), ('t13', 'at(tensor0, 2, b, t2, j)'), ('t14', 'either((3 < 0), (t0 <= 3))'), ('t15', 'where(t3, 2, 3)'), ('t16', 'where(t3, t2, j)')), ('either(t9, both(negate(both(t7, (i < t10))), either(t12, both((t13 <= i), either(t14, t4)))))', '0', 'where(t9, where(t5, where(t1, 0, t15), where(t8, 0, t15)), where(t12, where(t11, 0, t15), where(t14, 0, t15)))', 'where(t9, where(t5, where(t1, 0, t16), where(t8, 1, t16)), where(t12, where(t11, 2, t16), where(t14, 3, t16)))')),
                        score=_g.Program((('t0', 'extent(tensor0, 0)'), ('t1', 'floordiv(h, int0)'), ('t2', 'either(either((t1 < 0), (extent(tensor0, 2) <= t1)), either((j < 0), (extent(tensor0, 3) <= j)))'), ('t3', 'at(tensor0, 0, b, t1, j)'), ('t4', '(t3 <= i)'), ('t5', 'at(tensor0, 1, b, t1, j)'), ('t6', 'at(tensor0, 2, b, t1, j)')), ('where(either(either(either(either((0 < 0), (t0 <= 0)), t2), both(t4, either(either((1 < 0), (t0 <= 1)), t2))), both(negate(both(t4, (i < t5))), either(either(either((2 < 0), (t0 <= 2)), t2), both((t6 <= i), either(either((3 < 0), (t0 <= 3)), t2))))), (infinity() - infinity()), score)',)),
                        keep=_g.Program((('t0', 'extent(tensor0, 0)'), ('t1', 'floordiv(h, int0)'), ('t2', 'either(either((t1 < 0), (extent(tensor0, 2) <= t1)), either((j < 0), (extent(tensor0, 3) <= j)))'), ('t3', 'at(tensor0, 0, b, t1, j)'), ('t4', 'at(tensor0, 1, b, t1, j)'), ('t5', 'at(tensor0, 2, b, t1, j)'), ('t6', 'at(tensor0, 3, b, t1, j)')), ('both(either(either(either(either((0 < 0), (t0 <= 0)), t2), negate((t3 <= i))), either(either(either((1 < 0), (t0 <= 1)), t2), negate((i < t4)))), either(either(either(either((2 < 0), (t0 <= 2)), t2), negate((t5 <= i))), either(either(either((3 < 0), (t0 <= 3)), t2), negate((i < t6)))))',)),
                        bounds=_g.Program((('t0', 'extent(tensor0, 0)'), ('t1', 'either((0 < 0), (t0 <= 0))'), ('t2', 'floordiv(h_lo, int0)'), ('t3', 'floordiv(h_hi, int0)'), ('t4', 'minimum(t2, t3)'), ('t5', 'extent(tensor0, 2)'), ('t6', 'maximum(t2, t3)'), ('t7', 'extent(tensor0, 3)'), ('t8', 'either(either((t4 < 0), (t5 <= t6)), either((j_lo < 0), (t7 <= j_hi)))'), ('t9', 'either((1 < 0), (t0 <= 1))'), ('t10', 'either((2 < 0), (t0 <= 2))'), ('t11', 'either((3 < 0), (t0 <= 3))'), ('t12', 'either(either((t6 < 0), (t5 <= t4)), either((j_hi < 0), (t7 <= j_lo)))')), ('both(either(either(either(t1, t8), negate((highest(tensor0, 0, 0, b, b, t4, t6, j_lo, j_hi) <= i_lo))), either(either(t9, t8), negate((i_hi < lowest(tensor0, 1, 1, b, b, t4, t6, j_lo, j_hi))))), either(either(either(t10, t8), negate((highest(tensor0, 2, 2, b, b, t4, t6, j_lo, j_hi) <= i_lo))), either(either(t11, t8), negate((i_hi < lowest(tensor0, 3, 3, b, b, t4, t6, j_lo, j_hi))))))', 'both(either(either(either(t1, t12), negate((lowest(tensor0, 0, 0, b, b, t4, t6, j_lo, j_hi) <= i_hi))), either(either(t9, t12), negate((i_lo < highest(tensor0, 1, 1, b, b, t4, t6, j_lo, j_hi))))), either(either(either(t10, t12), negate((lowest(tensor0, 2, 2, b, b, t4, t6, j_lo, j_hi) <= i_hi))), either(either(t11, t12), negate((i_lo < highest(tensor0, 3, 3, b, b, t4, t6, j_lo, j_hi))))))')))))),),
    returns_list=True,
    samples=({'query': [1, 140, 2, 8], 'key': [1, 140, 1, 8], 'value': [1, 140, 1, 8], 'causal': True, 'startend_row_indices': {'shape': [1, 1, 140, 1], 'high': 141, 'sorted': 2}, 'return_softmax_lse': True},
        {'query': [2, 30, 4, 8], 'key': [2, 70, 2, 8], 'value': [2, 70, 2, 8], 'dropout': 0.2, 'startend_row_indices': {'shape': [2, 2, 70, 4], 'high': 31, 'sorted': 3}, 'return_seed_offset': True},
        {'query': [1, 70, 2, 8], 'key': [1, 70, 2, 8], 'value': [1, 70, 2, 8], 'window_size': 9},
        {'query': [1, 0, 2, 8], 'key': [1, 0, 2, 8], 'value': [1, 0, 2, 8], 'causal': True, 'startend_row_indices': {'shape': [1, 1, 0, 1], 'high': 1}},
        {'query': [1, 4, 2, 8], 'key': [1, 4, 2, 8], 'value': [1, 4, 2, 8], 'raises': 'ValueError', 'startend_row_indices': {'shape': [1, 1, 4, 1], 'high': 4}, 'match': 'must be 2 or 4'})))
def flashmask_attention(
    query: Tensor, key: Tensor, value: Tensor, startend_row_indices: Tensor | None = None, *,
    dropout: float = 0.0, causal: bool = False,
    window_size: int | tuple[int | None, int | None] | None = None,
    return_softmax_lse: bool = False, return_seed_offset: bool = False,
    fixed_seed_offset: Tensor | None = None, rng_name: str = '', training: bool = True,
    name: str | None = None, softmax_scale: float | None = None, block_mask: Tensor | None = None,
) -> Tensor | list[Tensor]:
    """`flash_attention` with a mask given as row ranges for each key, in linear memory.

    `startend_row_indices` is `[batch, 1 or key heads or heads, key length, n]`. For each key, its
    entries `a, b, c, d` name the query rows that do not see it:

    - causal, `n = 1`: from `a` on. Causal, `n = 2`: from `a` up to `b`.
    - not causal, `n = 2`: from `a` on, and before `b`.
    - not causal, `n = 4`: from `a` up to `b`, and from `c` up to `d`.

    `window_size`, `w` or `(left, right)`, keeps keys `i - left` to `i + right` instead. `block_mask`
    is `[batch, heads, query blocks, key blocks]` over blocks of 128, and 0 hides a block.

    Returns `out`, or a list of `out` with the log-sum-exp and `(seed, offset)` as requested.
    """
    return _call(_op_flashmask_attention, [query, key, value, startend_row_indices, dropout, causal, window_size, return_softmax_lse, return_seed_offset, fixed_seed_offset, rng_name, training, name, softmax_scale, block_mask])


@_g.declares(_op_sparse_attention := _g.Op(name='sparse_attention',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'IntArray sparse_csr_offset', 'IntArray sparse_csr_columns', 'Tensor? key_padding_mask',
        'Tensor? attn_mask', 'str? name'),
    outputs=(_g.Output('out'), _g.Output('softmax_state', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.sparse:attention', ('query', 'key', 'value', 'sparse_csr_offset', 'sparse_csr_columns', 'key_padding_mask', 'attn_mask')),
    kernels=_g.Kernels(_forward_sparse_attention, ('query', 'key', 'value', 'sparse_csr_offset', 'sparse_csr_columns', 'key_padding_mask', 'attn_mask'), lower='framework.kernels.lowering.sparse:lower', lower_builds=True),
    data_type='query', batch_axes=(('query', -4), ('key', -4), ('value', -4), ('sparse_csr_offset', -3), ('sparse_csr_columns', -3), ('key_padding_mask', -2)),
    backward=_g.Backward(name='sparse_attention_grad',
        args=('query', 'key', 'value', 'sparse_csr_offset', 'sparse_csr_columns', 'key_padding_mask', 'attn_mask', 'name', 'out', 'softmax_state', 'out_grad'),
        outputs=(_g.Output('query_grad'), _g.Output('key_grad'), _g.Output('value_grad')),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('query', 'key', 'value')), kernels=_g.Kernels(_backward_sparse_attention, ())),
    samples=({'query': [2, 2, 5, 20], 'key': [2, 2, 9, 20], 'value': [2, 2, 9, 7], 'sparse_csr_offset': [[[0, 3, 3, 40, 41, 110], [0, 0, 32, 64, 97, 100]]], 'sparse_csr_columns': {'shape': [2, 2, 110], 'high': 9}, 'key_padding_mask': {'shape': [2, 9], 'dtype': 'bool'}, 'attn_mask': {'shape': [5, 9], 'dtype': 'bool'}},
        {'query': [2, 4, 4, 64], 'key': [2, 2, 4, 64], 'value': [2, 2, 4, 64], 'sparse_csr_offset': {'values': [[[0, 2, 5, 6, 9]]], 'dtype': 'uint8'}, 'sparse_csr_columns': {'values': [[[1, 0, 3, 3, 1, 2, 0, 2, 3, -1, 99]]], 'dtype': 'int64'}, 'key_padding_mask': {'values': [[1, 1, 0.5, 0], [0, 2, 1, 1]]}},
        {'query': [1, 1, 2, 136], 'key': [1, 1, 6, 136], 'value': [1, 1, 6, 264], 'sparse_csr_offset': [[[0, 4, 7]]], 'sparse_csr_columns': [[[5, 1, 0, 2, 4, 1, 5]]]},
        {'query': [1, 1, 2, 8], 'key': [1, 1, 2, 8], 'value': [1, 1, 2, 8], 'sparse_csr_offset': [[[0, 0, 0]]], 'sparse_csr_columns': [[[]]]},
        {'query': [0, 1, 2, 8], 'key': [0, 1, 2, 8], 'value': [0, 1, 2, 8], 'sparse_csr_offset': [[[0, 1, 2]]], 'sparse_csr_columns': [[[0, 1]]]},
        {'query': [1, 1, 0, 8], 'key': [1, 1, 2, 8], 'value': [1, 1, 2, 8], 'sparse_csr_offset': [[[0]]], 'sparse_csr_columns': [[[]]]},
        {'query': [1, 1, 2, 8], 'key': [1, 1, 0, 8], 'value': [1, 1, 0, 8], 'sparse_csr_offset': [[[0, 0, 0]]], 'sparse_csr_columns': [[[7]]]},
        {'query': [1, 1, 2, 0], 'key': [1, 1, 2, 0], 'value': [1, 1, 2, 8], 'sparse_csr_offset': [[[0, 2, 3]]], 'sparse_csr_columns': [[[0, 1, 1]]]},
        {'query': [1, 1, 2, 8], 'key': [1, 1, 2, 8], 'value': [1, 1, 2, 8], 'raises': 'ValueError', 'sparse_csr_offset': [[[0, 1]]], 'sparse_csr_columns': [[[0, 1]]], 'match': 'query length + 1'},
        {'query': [1, 1, 2, 8], 'key': [1, 1, 2, 8], 'value': [1, 1, 2, 8], 'raises': 'ValueError', 'sparse_csr_offset': [[[0, 2, 1]]], 'sparse_csr_columns': [[[0, 1]]], 'match': 'never decrease'},
        {'query': [1, 1, 2, 8], 'key': [1, 1, 2, 8], 'value': [1, 1, 2, 8], 'raises': 'ValueError', 'sparse_csr_offset': [[[0, 1, 3]]], 'sparse_csr_columns': [[[0, 1]]], 'match': 'from 0 to 2'},
        {'query': [1, 1, 2, 8], 'key': [1, 1, 2, 8], 'value': [1, 1, 2, 8], 'raises': 'ValueError', 'sparse_csr_offset': [[[0, 1, 2]]], 'sparse_csr_columns': [[[0, 2]]], 'match': 'sparse_csr_columns must be from 0 to 1'},
        {'query': [1, 3, 2, 8], 'key': [1, 3, 2, 8], 'value': [1, 3, 2, 8], 'raises': 'ValueError', 'sparse_csr_offset': [[[0, 1, 2]]], 'sparse_csr_columns': [[[0, 1], [0, 1]]], 'match': '1 or 3 heads'},
        {'query': [1, 1, 2, 8], 'key': [1, 1, 2, 8], 'value': [1, 1, 2, 8], 'raises': 'TypeError', 'sparse_csr_offset': [[[0, 1, 2]]], 'sparse_csr_columns': [[[0, 1]]], 'attn_mask': {'shape': [2, 2], 'dtype': 'int32'}, 'match': 'astype(bool)'})))
def sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, sparse_csr_offset: Tensor,
    sparse_csr_columns: Tensor, key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None, name: str | None = None,
) -> Tensor:
    """Attention over the entries of a CSR pattern, heads first: `[batch, heads, length, head size]`.

    Time and memory follow the stored entries, except on the `math` backend. The scale is
    `head size ** -0.5`. `framework.patterns` builds the two index arrays.

    - `sparse_csr_offset`: `[batch, heads, query length + 1]` row pointers, which start at 0.
    - `sparse_csr_columns`: `[batch, heads, entries]`. A row may be empty, unsorted or of any length,
      and a repeated column counts each time. Columns past the last offset are not read. In both
      arrays, a batch or heads of 1 broadcasts.
    - `key_padding_mask`: `[batch, key length]`. Hidden keys may hold anything.
    - `attn_mask`: `[query length, key length]`.

    Both masks are bool or float, and are not added: 0 hides and a positive value keeps. A negative
    value is refused on the CPU, and gives NaN on the GPU. A row that sees no key is zero.
    """
    return _call(_op_sparse_attention, [query, key, value, sparse_csr_offset, sparse_csr_columns, key_padding_mask, attn_mask, name])


@_g.declares(_op_fused_bias_dropout_residual_layer_norm := _g.Op(name='fused_bias_dropout_residual_layer_norm',
    args=_g.args('Tensor x', 'Tensor residual', 'Tensor? bias', 'Tensor? ln_scale', 'Tensor? ln_bias', 'float dropout_rate', 'float ln_epsilon', 'bool training',
        'str mode', 'str? name'),
    outputs=(_g.Output('out'), _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.fused:bias_dropout_residual_layer_norm', ('x', 'residual', 'bias', 'ln_scale', 'ln_bias', 'dropout_rate', 'ln_epsilon', 'training', 'mode')),
    kernels=_g.Kernels(_forward_fused_bias_dropout_residual_layer_norm, ('x', 'residual', 'bias', 'ln_scale', 'ln_bias', 'dropout_rate', 'ln_epsilon', 'training', 'mode'), lower='framework.kernels.lowering.fused:bias_dropout_residual_layer_norm', lower_builds=True),
    data_type='x', batch_axes=(('x', -2), ('residual', -2)),
    backward=_g.Backward(name='fused_bias_dropout_residual_layer_norm_grad',
        args=('x', 'residual', 'bias', 'ln_scale', 'ln_bias', 'dropout_rate', 'ln_epsilon', 'training', 'mode', 'name', 'out', 'seed_offset', 'out_grad'),
        outputs=(_g.Output('x_grad'), _g.Output('residual_grad'), _g.Output('bias_grad', optional=True, zeroed=True),
            _g.Output('ln_scale_grad', optional=True, zeroed=True), _g.Output('ln_bias_grad', optional=True, zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('x', 'residual', 'bias', 'ln_scale', 'ln_bias')),
        kernels=_g.Kernels(_backward_fused_bias_dropout_residual_layer_norm, ())),
    samples=({'x': [2, 35, 43], 'residual': [2, 35, 43], 'bias': [43], 'ln_scale': [43], 'ln_bias': [43]},
        {'x': [3, 1100], 'residual': [3, 1100], 'ln_scale': {'shape': [1100], 'dtype': 'float32'}, 'dropout_rate': 0.25, 'training': False, 'mode': 'downscale_in_infer', 'ln_epsilon': 0.5},
        {'x': [16], 'residual': [16], 'bias': [16], 'dropout_rate': 1.0}, {'x': [0, 3, 8], 'residual': [0, 3, 8], 'bias': [8], 'ln_scale': [8]},
        {'x': [2, 0], 'residual': [2, 0], 'ln_bias': [0]}, {'x': [2, 8], 'residual': [1, 8], 'raises': 'ValueError', 'match': 'residual must be'},
        {'x': [0, 8], 'residual': [0, 8], 'bias': [7], 'raises': 'ValueError', 'match': 'bias must be'},
        {'x': [2, 8], 'residual': [2, 8], 'mode': 'downgrade_in_infer', 'raises': 'ValueError', 'match': 'mode must be'},
        {'x': [2, 8], 'residual': [2, 8], 'ln_epsilon': -1.0, 'raises': 'ValueError', 'match': 'ln_epsilon'})))
def fused_bias_dropout_residual_layer_norm(
    x: Tensor, residual: Tensor, bias: Tensor | None = None, ln_scale: Tensor | None = None,
    ln_bias: Tensor | None = None, dropout_rate: float = 0.5, ln_epsilon: float = 1e-05,
    training: bool = True, mode: str = 'upscale_in_train', name: str | None = None,
) -> Tensor:
    """Compute `layer_norm(residual + dropout(x + bias))` over the last axis.

    - `bias`, `ln_scale`, `ln_bias`: `[features]`, of any float dtype.
    - `mode`: `\"upscale_in_train\"` divides what dropout keeps by `1 - rate`.
      `\"downscale_in_infer\"` leaves it, and multiplies by `1 - rate` when not `training`.

    By default half of the elements are dropped: pass `training=False` for inference.
    """
    return _call(_op_fused_bias_dropout_residual_layer_norm, [x, residual, bias, ln_scale, ln_bias, dropout_rate, ln_epsilon, training, mode, name])


@_g.declares(_op_fused_feedforward := _g.Op(name='fused_feedforward',
    args=_g.args('Tensor x', 'Tensor linear1_weight', 'Tensor linear2_weight', 'Tensor? linear1_bias', 'Tensor? linear2_bias', 'Tensor? ln1_scale', 'Tensor? ln1_bias',
        'Tensor? ln2_scale', 'Tensor? ln2_bias', 'float dropout1_rate', 'float dropout2_rate', 'str activation', 'float ln1_epsilon', 'float ln2_epsilon',
        'bool pre_layer_norm', 'bool training', 'str mode', 'int ring_id', 'bool add_residual', 'str? name'),
    outputs=(_g.Output('out'), _g.Output('hidden', intermediate=True), _g.Output('projected', intermediate=True), _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.fused:feedforward', ('x', 'linear1_weight', 'linear2_weight', 'linear1_bias', 'linear2_bias', 'ln1_scale', 'ln1_bias', 'ln2_scale', 'ln2_bias', 'dropout1_rate', 'dropout2_rate', 'activation', 'ln1_epsilon', 'ln2_epsilon', 'pre_layer_norm', 'training', 'mode', 'ring_id', 'add_residual')),
    kernels=_g.Kernels(_forward_fused_feedforward, ('x', 'linear1_weight', 'linear2_weight', 'linear1_bias', 'linear2_bias', 'ln1_scale', 'ln1_bias', 'ln2_scale', 'ln2_bias', 'dropout1_rate', 'dropout2_rate', 'activation', 'ln1_epsilon', 'ln2_epsilon', 'pre_layer_norm', 'training', 'mode', 'ring_id', 'add_residual'), lower='framework.kernels.lowering.fused:feedforward', lower_builds=True),
    data_type='x', batch_axes=(('x', -2),),
    backward=_g.Backward(name='fused_feedforward_grad',
        args=('x', 'linear1_weight', 'linear2_weight', 'linear1_bias', 'linear2_bias', 'ln1_scale', 'ln1_bias', 'ln2_scale', 'ln2_bias', 'dropout1_rate', 'dropout2_rate', 'activation', 'ln1_epsilon', 'ln2_epsilon', 'pre_layer_norm', 'training', 'mode', 'ring_id', 'add_residual', 'name', 'out', 'hidden', 'projected', 'seed_offset', 'out_grad'),
        outputs=(_g.Output('x_grad'), _g.Output('linear1_weight_grad', optional=True, zeroed=True), _g.Output('linear2_weight_grad', optional=True, zeroed=True),
            _g.Output('linear1_bias_grad', optional=True, zeroed=True), _g.Output('linear2_bias_grad', optional=True, zeroed=True),
            _g.Output('ln1_scale_grad', optional=True, zeroed=True), _g.Output('ln1_bias_grad', optional=True, zeroed=True),
            _g.Output('ln2_scale_grad', optional=True, zeroed=True), _g.Output('ln2_bias_grad', optional=True, zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('x', 'linear1_weight', 'linear2_weight', 'linear1_bias', 'linear2_bias', 'ln1_scale', 'ln1_bias', 'ln2_scale', 'ln2_bias')),
        kernels=_g.Kernels(_backward_fused_feedforward, ())),
    samples=({'x': [2, 19, 20], 'linear1_weight': {'shape': [20, 43], 'scale': 0.2}, 'linear1_bias': [43], 'linear2_weight': {'shape': [43, 20], 'scale': 0.2}, 'linear2_bias': [20], 'ln1_scale': [20], 'ln2_scale': [20], 'ln2_bias': [20], 'activation': 'gelu', 'dropout1_rate': 0.2},
        {'x': [5, 16], 'linear1_weight': [16, 9], 'linear2_weight': [9, 16], 'pre_layer_norm': True, 'ln1_scale': {'shape': [16], 'dtype': 'float32'}, 'ln1_bias': {'shape': [16], 'dtype': 'float32'}, 'activation': 'gelu', 'training': False, 'mode': 'downscale_in_infer'},
        {'x': [1, 2, 3, 8], 'linear1_weight': [8, 33], 'linear2_weight': [33, 8], 'add_residual': False, 'mode': 'downscale_in_infer'},
        {'x': [2, 8], 'linear1_weight': [8, 0], 'linear2_weight': [0, 8], 'linear1_bias': [0], 'linear2_bias': [8]},
        {'x': [0, 3, 8], 'linear1_weight': [8, 4], 'linear2_weight': [4, 8], 'linear1_bias': [4]},
        {'x': [2, 8], 'linear1_weight': [4, 8], 'linear2_weight': [8, 4], 'raises': 'ValueError', 'match': 'linear1_weight must be'},
        {'x': [2, 8], 'linear1_weight': [8, 4], 'linear2_weight': [4, 8], 'activation': 'tanh', 'raises': 'ValueError', 'match': 'activation must be'},
        {'x': [2, 8], 'linear1_weight': [8, 4], 'linear2_weight': [4, 8], 'dropout2_rate': 1.5, 'raises': 'ValueError', 'match': 'dropout2_rate'},
        {'x': [2, 8], 'linear1_weight': {'shape': [8, 4], 'dtype': 'float64'}, 'linear2_weight': [4, 8], 'raises': 'TypeError', 'match': 'one dtype'},
        {'x': [2, 8], 'linear1_weight': [8, 4], 'linear2_weight': [4, 8], 'ring_id': 99, 'raises': 'ValueError', 'match': 'ring_id'})))
def fused_feedforward(
    x: Tensor, linear1_weight: Tensor, linear2_weight: Tensor, linear1_bias: Tensor | None = None,
    linear2_bias: Tensor | None = None, ln1_scale: Tensor | None = None,
    ln1_bias: Tensor | None = None, ln2_scale: Tensor | None = None, ln2_bias: Tensor | None = None,
    dropout1_rate: float = 0.5, dropout2_rate: float = 0.5, activation: str = 'relu',
    ln1_epsilon: float = 1e-05, ln2_epsilon: float = 1e-05, pre_layer_norm: bool = False,
    training: bool = True, mode: str = 'upscale_in_train', ring_id: int = -1,
    add_residual: bool = True, name: str | None = None,
) -> Tensor:
    """A transformer's feed-forward block on `[..., features]`.

    Computes `x + dropout2(dropout1(activation(h @ W1 + b1)) @ W2 + b2)`. With `pre_layer_norm`, `h`
    is `x` under the `ln1` norm. Otherwise `h` is `x`, and the `ln2` norm is applied to the result.

    - `linear1_weight`, `linear2_weight`: `[features, hidden]` and `[hidden, features]`, in the
      dtype of `x`. Biases and norm parameters may be of any float dtype.
    - `activation`: `\"relu\"`, or `\"gelu\"` in its exact form.
    - `training`, `mode`: as in `fused_bias_dropout_residual_layer_norm`.
    - `ring_id`: the process group whose ranks each hold a slice of `hidden`, or -1.
    - `add_residual`: False leaves out the leading `x +`.
    """
    return _call(_op_fused_feedforward, [x, linear1_weight, linear2_weight, linear1_bias, linear2_bias, ln1_scale, ln1_bias, ln2_scale, ln2_bias, dropout1_rate, dropout2_rate, activation, ln1_epsilon, ln2_epsilon, pre_layer_norm, training, mode, ring_id, add_residual, name])


@_g.declares(_op_fused_multi_head_attention := _g.Op(name='fused_multi_head_attention',
    args=_g.args('Tensor x', 'Tensor qkv_weight', 'Tensor linear_weight', 'bool pre_layer_norm', 'Tensor? pre_ln_scale', 'Tensor? pre_ln_bias', 'Tensor? ln_scale',
        'Tensor? ln_bias', 'float pre_ln_epsilon', 'Tensor? qkv_bias', 'Tensor? linear_bias', 'Tensor? cache_kv', 'Tensor? attn_mask', 'float dropout_rate',
        'float attn_dropout_rate', 'float ln_epsilon', 'bool training', 'str mode', 'int ring_id', 'bool add_residual', 'int num_heads',
        'bool transpose_qkv_wb', 'str? name'),
    outputs=(_g.Output('out'), _g.Output('cache_kv_out', when='cache_kv'), _g.Output('qkv', intermediate=True), _g.Output('context', intermediate=True),
        _g.Output('softmax_state', intermediate=True), _g.Output('projected', intermediate=True), _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.fused:multi_head_attention', ('x', 'qkv_weight', 'linear_weight', 'pre_layer_norm', 'pre_ln_scale', 'pre_ln_bias', 'ln_scale', 'ln_bias', 'pre_ln_epsilon', 'qkv_bias', 'linear_bias', 'cache_kv', 'attn_mask', 'dropout_rate', 'attn_dropout_rate', 'ln_epsilon', 'training', 'mode', 'ring_id', 'add_residual', 'num_heads', 'transpose_qkv_wb')),
    kernels=_g.Kernels(_forward_fused_multi_head_attention, ('x', 'qkv_weight', 'linear_weight', 'pre_layer_norm', 'pre_ln_scale', 'pre_ln_bias', 'ln_scale', 'ln_bias', 'pre_ln_epsilon', 'qkv_bias', 'linear_bias', 'cache_kv', 'attn_mask', 'dropout_rate', 'attn_dropout_rate', 'ln_epsilon', 'training', 'mode', 'ring_id', 'add_residual', 'num_heads', 'transpose_qkv_wb'), lower='framework.kernels.lowering.fused:multi_head_attention', calls_ops=True, lower_builds=True),
    data_type='x', head_size=('qkv',), batch_axes=(('x', -3), ('cache_kv', -4), ('attn_mask', -4)),
    backward=_g.Backward(name='fused_multi_head_attention_grad',
        args=('x', 'qkv_weight', 'linear_weight', 'pre_layer_norm', 'pre_ln_scale', 'pre_ln_bias', 'ln_scale', 'ln_bias', 'pre_ln_epsilon', 'qkv_bias', 'linear_bias', 'cache_kv', 'attn_mask', 'dropout_rate', 'attn_dropout_rate', 'ln_epsilon', 'training', 'mode', 'ring_id', 'add_residual', 'num_heads', 'transpose_qkv_wb', 'name', 'out', 'cache_kv_out', 'qkv', 'context', 'softmax_state', 'projected', 'seed_offset', 'out_grad'),
        outputs=(_g.Output('x_grad'), _g.Output('qkv_weight_grad', optional=True, zeroed=True), _g.Output('linear_weight_grad', optional=True, zeroed=True),
            _g.Output('pre_ln_scale_grad', optional=True, zeroed=True), _g.Output('pre_ln_bias_grad', optional=True, zeroed=True),
            _g.Output('ln_scale_grad', optional=True, zeroed=True), _g.Output('ln_bias_grad', optional=True, zeroed=True),
            _g.Output('qkv_bias_grad', optional=True, zeroed=True), _g.Output('linear_bias_grad', optional=True, zeroed=True),
            _g.Output('cache_kv_grad', optional=True, zeroed=True), _g.Output('attn_mask_grad', optional=True, zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('x', 'qkv_weight', 'linear_weight', 'pre_ln_scale', 'pre_ln_bias', 'ln_scale', 'ln_bias', 'qkv_bias', 'linear_bias', 'cache_kv', 'attn_mask')),
        kernels=_g.Kernels(_backward_fused_feedforward, (), calls_ops=True)),
    samples=({'x': [2, 19, 24], 'qkv_weight': {'shape': [3, 2, 12, 24], 'scale': 0.2}, 'qkv_bias': [3, 2, 12], 'linear_weight': {'shape': [24, 24], 'scale': 0.2}, 'linear_bias': [24], 'pre_ln_scale': [24], 'ln_scale': [24], 'ln_bias': [24], 'attn_mask': {'shape': [2, 1, 19, 19], 'hidden': 0.2}, 'attn_dropout_rate': 0.2, 'num_heads': 2},
        {'x': [2, 3, 16], 'qkv_weight': {'shape': [16, 48], 'scale': 0.2}, 'qkv_bias': [48], 'linear_weight': [16, 16], 'transpose_qkv_wb': True, 'num_heads': 2, 'pre_layer_norm': True, 'pre_ln_scale': {'shape': [16], 'dtype': 'float32'}, 'cache_kv': [2, 2, 2, 40, 8], 'attn_mask': {'shape': [2, 1, 1, 43], 'dtype': 'int64', 'high': 4}, 'training': False, 'mode': 'downscale_in_infer'},
        {'x': [1, 5, 9], 'qkv_weight': {'shape': [3, 1, 9, 9], 'scale': 0.3}, 'linear_weight': [9, 9], 'cache_kv': [2, 1, 1, 0, 9], 'add_residual': False, 'mode': 'downscale_in_infer', 'dropout_rate': 0.1, 'attn_dropout_rate': 0.1},
        {'x': [1, 0, 8], 'qkv_weight': [3, 2, 4, 8], 'linear_weight': [8, 8], 'qkv_bias': [3, 2, 4], 'ln_scale': [8], 'cache_kv': [2, 1, 2, 3, 4]},
        {'x': [0, 3, 8], 'qkv_weight': [3, 2, 4, 8], 'linear_weight': [8, 8]}, {'x': [1, 3, 0], 'qkv_weight': [3, 0, 4, 0], 'linear_weight': [0, 0]},
        {'x': [3, 8], 'qkv_weight': [3, 2, 4, 8], 'linear_weight': [8, 8], 'raises': 'ValueError', 'match': 'x must be'},
        {'x': [0, 3, 8], 'qkv_weight': [3, 2, 3, 8], 'linear_weight': [6, 8], 'raises': 'ValueError', 'match': 'must add up'},
        {'x': [1, 3, 8], 'qkv_weight': [8, 24], 'linear_weight': [8, 8], 'transpose_qkv_wb': True, 'num_heads': 3, 'raises': 'ValueError', 'match': 'num_heads must divide'},
        {'x': [1, 3, 8], 'qkv_weight': [8, 24], 'linear_weight': [8, 8], 'transpose_qkv_wb': True, 'raises': 'ValueError', 'match': 'needs num_heads'},
        {'x': [1, 3, 8], 'qkv_weight': [3, 2, 4, 8], 'linear_weight': [8, 8], 'linear_bias': [7], 'raises': 'ValueError', 'match': 'linear_bias must be'},
        {'x': [1, 3, 8], 'qkv_weight': [3, 2, 4, 8], 'linear_weight': [8, 8], 'cache_kv': [2, 1, 2, 5, 4], 'attn_mask': [3, 3], 'raises': 'ValueError', 'match': 'attn_mask must'},
        {'x': [1, 3, 8], 'qkv_weight': [3, 1, 4, 8], 'linear_weight': [4, 8], 'ring_id': 99, 'raises': 'ValueError', 'match': 'ring_id'})))
def fused_multi_head_attention(
    x: Tensor, qkv_weight: Tensor, linear_weight: Tensor, pre_layer_norm: bool = False,
    pre_ln_scale: Tensor | None = None, pre_ln_bias: Tensor | None = None,
    ln_scale: Tensor | None = None, ln_bias: Tensor | None = None, pre_ln_epsilon: float = 1e-05,
    qkv_bias: Tensor | None = None, linear_bias: Tensor | None = None,
    cache_kv: Tensor | None = None, attn_mask: Tensor | None = None, dropout_rate: float = 0.5,
    attn_dropout_rate: float = 0.5, ln_epsilon: float = 1e-05, training: bool = True,
    mode: str = 'upscale_in_train', ring_id: int = -1, add_residual: bool = True,
    num_heads: int = -1, transpose_qkv_wb: bool = False, name: str | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """A transformer's self-attention block on `[batch, length, features]`.

    Computes `x + dropout(attention(h @ Wqkv + qkv_bias) @ linear_weight + linear_bias)`. With
    `pre_layer_norm`, `h` is `x` under the `pre_ln` norm. Otherwise `h` is `x`, and the `ln` norm is
    applied to the result.

    - `qkv_weight`, `qkv_bias`: `[3, heads, head size, features]` and `[3, heads, head size]`. With
      `transpose_qkv_wb`, `[features, 3 * features]` and `[3 * features]`, split by `num_heads`.
    - `linear_weight`: `[heads * head size, features]`. Weights have the dtype of `x`; biases and
      norm parameters may be of any float dtype.
    - `cache_kv`: `[2, batch, heads, cached length, head size]`, earlier keys and values.
    - `attn_mask`: broadcasts to `[batch, heads, length, cached length + length]`. Float: added.
      Bool or integer: nonzero keeps. Nothing is causal unless the mask says so.
    - `training`, `mode`: as in `fused_bias_dropout_residual_layer_norm`, for both dropouts.
    - `ring_id`: the process group whose ranks each hold some of the heads, or -1. Only with a group
      may `heads * head size` differ from `features`.
    - `add_residual`: False leaves out the leading `x +`.

    Returns `out`, or with `cache_kv`, `(out, a new cache that ends with this call's tokens)`.
    """
    return _call(_op_fused_multi_head_attention, [x, qkv_weight, linear_weight, pre_layer_norm, pre_ln_scale, pre_ln_bias, ln_scale, ln_bias, pre_ln_epsilon, qkv_bias, linear_bias, cache_kv, attn_mask, dropout_rate, attn_dropout_rate, ln_epsilon, training, mode, ring_id, add_residual, num_heads, transpose_qkv_wb, name])


@_g.declares(_op_fused_linear := _g.Op(name='fused_linear', args=_g.args('Tensor x', 'Tensor weight', 'Tensor? bias', 'bool transpose_weight', 'str? name'), outputs=(_g.Output('out'),),
    infer_meta=_g.Function('framework.infermeta.transformer:linear', ('x', 'weight', 'bias', 'transpose_weight')),
    kernels=_g.Kernels(_forward_fused_feedforward, ('x', 'weight', 'bias', 'transpose_weight'), lower='framework.kernels.lowering.linear:linear', lower_builds=True),
    data_type='x', batch_axes=(('x', -2),),
    backward=_g.Backward(name='fused_linear_grad', args=('x', 'weight', 'bias', 'transpose_weight', 'name', 'out', 'out_grad'),
        outputs=(_g.Output('x_grad', optional=True, zeroed=True), _g.Output('weight_grad', optional=True, zeroed=True),
            _g.Output('bias_grad', optional=True, zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('x', 'weight', 'bias')), kernels=_g.Kernels(_backward_fused_feedforward, ())),
    samples=({'x': [2, 19, 20], 'weight': [20, 43], 'bias': [43]},
        {'x': [3, 70], 'weight': [37, 70], 'transpose_weight': True, 'bias': {'shape': [37], 'dtype': 'float32'}}, {'x': [33], 'weight': [33, 130]},
        {'x': [2, 0], 'weight': [0, 5], 'bias': [5]}, {'x': [0, 3, 8], 'weight': [8, 4], 'bias': [4]}, {'x': [2, 8], 'weight': [8, 0]},
        {'x': [2, 8], 'weight': [4, 8], 'raises': 'ValueError', 'match': 'weight must be'},
        {'x': [0, 8], 'weight': [8, 4], 'bias': [8], 'raises': 'ValueError', 'match': 'bias must be'},
        {'x': [2, 8], 'weight': {'shape': [8, 4], 'dtype': 'float64'}, 'raises': 'TypeError', 'match': 'one dtype'})))
def fused_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, transpose_weight: bool = False,
    name: str | None = None,
) -> Tensor:
    """Compute `x @ weight + bias` on `[..., features]`, with the products of the fused blocks.

    - `weight`: `[features, outputs]`, or with `transpose_weight`, `[outputs, features]`. It has the
      dtype of `x`. Neither layout is copied.
    - `bias`: `[outputs]`, of any float dtype.
    """
    return _call(_op_fused_linear, [x, weight, bias, transpose_weight, name])


@_g.declares(_op_fused_multi_transformer := _g.Op(name='fused_multi_transformer',
    args=_g.args('Tensor x', 'Tensor[]? ln_scales', 'Tensor[]? ln_biases', 'Tensor[] qkv_weights', 'Tensor[]? qkv_biases', 'Tensor[] linear_weights',
        'Tensor[]? linear_biases', 'Tensor[]? ffn_ln_scales', 'Tensor[]? ffn_ln_biases', 'Tensor[] ffn1_weights', 'Tensor[]? ffn1_biases',
        'Tensor[] ffn2_weights', 'Tensor[]? ffn2_biases', 'bool pre_layer_norm', 'float epsilon', 'float residual_alpha', 'Tensor[]? cache_kvs',
        'IntArray? beam_offset', 'Tensor[]? pre_caches', 'IntArray? seq_lens', 'Tensor? rotary_embs', 'IntArray? time_step', 'Tensor? attn_mask',
        'float dropout_rate', 'int rotary_emb_dims', 'str activation', 'bool training', 'str mode', 'bool trans_qkvw', 'int ring_id', 'str norm_type',
        'bool use_neox_rotary_style', 'int gqa_group_size', 'str? name'),
    outputs=(_g.Output('out'), _g.Output('cache_kvs_out', when='cache_kvs', inplace='cache_kvs', size=('cache_kvs',)), _g.Output('context', intermediate=True),
        _g.Output('seed_offset', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.transformer:multi_transformer', ('x', 'ln_scales', 'ln_biases', 'qkv_weights', 'qkv_biases', 'linear_weights', 'linear_biases', 'ffn_ln_scales', 'ffn_ln_biases', 'ffn1_weights', 'ffn1_biases', 'ffn2_weights', 'ffn2_biases', 'pre_layer_norm', 'epsilon', 'residual_alpha', 'cache_kvs', 'beam_offset', 'pre_caches', 'seq_lens', 'rotary_embs', 'time_step', 'attn_mask', 'dropout_rate', 'rotary_emb_dims', 'activation', 'training', 'mode', 'trans_qkvw', 'ring_id', 'norm_type', 'use_neox_rotary_style', 'gqa_group_size')),
    kernels=_g.Kernels(_forward_fused_multi_head_attention, ('x', 'ln_scales', 'ln_biases', 'qkv_weights', 'qkv_biases', 'linear_weights', 'linear_biases', 'ffn_ln_scales', 'ffn_ln_biases', 'ffn1_weights', 'ffn1_biases', 'ffn2_weights', 'ffn2_biases', 'pre_layer_norm', 'epsilon', 'residual_alpha', 'cache_kvs', 'beam_offset', 'pre_caches', 'seq_lens', 'rotary_embs', 'time_step', 'attn_mask', 'dropout_rate', 'rotary_emb_dims', 'activation', 'training', 'mode', 'trans_qkvw', 'ring_id', 'norm_type', 'use_neox_rotary_style', 'gqa_group_size'), lower='framework.kernels.lowering.transformer:multi_transformer', calls_ops=True, lower_builds=True),
    data_type='x', head_size=('context',), growing=(('attn_mask', 3),), checks_growth=True,
    samples=({'x': [2, 19, 16], 'ln_scales': [[16], [16]], 'ln_biases': [[16], [16]], 'qkv_weights': [{'shape': [3, 2, 8, 16], 'scale': 0.15}, {'shape': [3, 2, 8, 16], 'scale': 0.15}], 'qkv_biases': [[3, 2, 8], None], 'linear_biases': [[16], [16]], 'ffn2_biases': [[16], [16]], 'linear_weights': [{'shape': [16, 16], 'scale': 0.15}, {'shape': [16, 16], 'scale': 0.15}], 'ffn_ln_scales': [[16], [16]], 'ffn_ln_biases': [[16], [16]], 'ffn1_weights': [{'shape': [16, 16], 'scale': 0.15}, {'shape': [16, 16], 'scale': 0.15}], 'ffn1_biases': [[16], [16]], 'ffn2_weights': [{'shape': [16, 16], 'scale': 0.15}, {'shape': [16, 16], 'scale': 0.15}], 'pre_layer_norm': False, 'residual_alpha': 1.5, 'attn_mask': {'shape': [2, 1, 19, 19], 'hidden': 0.2}, 'dropout_rate': 0.1, 'training': True},
        {'x': [2, 5, 16], 'ln_scales': [{'shape': [16], 'dtype': 'float32'}], 'ln_biases': None, 'qkv_weights': [{'shape': [4, 8, 16], 'scale': 0.15}], 'qkv_biases': [[32]], 'linear_weights': [{'shape': [16, 16], 'scale': 0.15}], 'linear_biases': None, 'ffn_ln_scales': [[16]], 'ffn_ln_biases': None, 'ffn1_weights': [{'shape': [16, 18], 'scale': 0.15}], 'ffn1_biases': [[18]], 'ffn2_weights': [{'shape': [9, 16], 'scale': 0.15}], 'ffn2_biases': None, 'cache_kvs': [[2, 2, 1, 9, 8]], 'pre_caches': [[2, 2, 1, 3, 8]], 'seq_lens': [5, 2], 'rotary_embs': {'shape': [2, 1, 1, 9, 8], 'dtype': 'float32', 'scale': 0.7}, 'rotary_emb_dims': 1, 'use_neox_rotary_style': True, 'activation': 'swiglu', 'norm_type': 'rmsnorm', 'gqa_group_size': 1},
        {'x': [2, 1, 16], 'qkv_weights': [{'shape': [16, 3, 2, 8], 'scale': 0.15}], 'trans_qkvw': False, 'cache_kvs': [[2, 2, 2, 9, 8]], 'time_step': [8], 'seq_lens': [0, 8], 'rotary_emb_dims': 1, 'rotary_embs': [2, 2, 1, 1, 4], 'attn_mask': {'shape': [2, 2, 1, 8], 'dtype': 'bool'}, 'ln_scales': None, 'ln_biases': None, 'qkv_biases': None, 'linear_biases': None, 'ffn_ln_scales': None, 'ffn_ln_biases': None, 'ffn1_biases': None, 'ffn2_biases': None, 'linear_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn1_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn2_weights': [{'shape': [16, 16], 'scale': 0.15}]},
        {'x': [2, 0, 16], 'qkv_weights': [{'shape': [3, 2, 8, 16], 'scale': 0.15}], 'cache_kvs': [[2, 2, 2, 9, 8]], 'ln_scales': None, 'ln_biases': None, 'qkv_biases': None, 'linear_biases': None, 'ffn_ln_scales': None, 'ffn_ln_biases': None, 'ffn1_biases': None, 'ffn2_biases': None, 'linear_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn1_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn2_weights': [{'shape': [16, 16], 'scale': 0.15}]},
        {'x': [0, 1, 16], 'qkv_weights': [{'shape': [3, 2, 8, 16], 'scale': 0.15}], 'cache_kvs': [[2, 0, 2, 9, 8]], 'time_step': 3, 'ln_scales': None, 'ln_biases': None, 'qkv_biases': None, 'linear_biases': None, 'ffn_ln_scales': None, 'ffn_ln_biases': None, 'ffn1_biases': None, 'ffn2_biases': None, 'linear_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn1_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn2_weights': [{'shape': [16, 16], 'scale': 0.15}]},
        {'x': [2, 1, 16], 'qkv_weights': [{'shape': [3, 2, 8, 16], 'scale': 0.15}], 'cache_kvs': [[2, 2, 2, 9, 8]], 'time_step': 9, 'ln_scales': None, 'ln_biases': None, 'qkv_biases': None, 'linear_biases': None, 'ffn_ln_scales': None, 'ffn_ln_biases': None, 'ffn1_biases': None, 'ffn2_biases': None, 'linear_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn1_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn2_weights': [{'shape': [16, 16], 'scale': 0.15}], 'raises': 'ValueError', 'match': 'time_step must be from 0 to 8'},
        {'x': [0, 1, 16], 'qkv_weights': [[7, 8, 16]], 'gqa_group_size': 2, 'ln_scales': None, 'ln_biases': None, 'qkv_biases': None, 'linear_biases': None, 'ffn_ln_scales': None, 'ffn_ln_biases': None, 'ffn1_biases': None, 'ffn2_biases': None, 'linear_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn1_weights': [{'shape': [16, 16], 'scale': 0.15}], 'ffn2_weights': [{'shape': [16, 16], 'scale': 0.15}], 'raises': 'ValueError', 'match': 'number of key heads'})))
def fused_multi_transformer(
    x: Tensor, ln_scales: list[Tensor] | tuple[Tensor, ...] | None,
    ln_biases: list[Tensor] | tuple[Tensor, ...] | None,
    qkv_weights: list[Tensor] | tuple[Tensor, ...],
    qkv_biases: list[Tensor] | tuple[Tensor, ...] | None,
    linear_weights: list[Tensor] | tuple[Tensor, ...],
    linear_biases: list[Tensor] | tuple[Tensor, ...] | None,
    ffn_ln_scales: list[Tensor] | tuple[Tensor, ...] | None,
    ffn_ln_biases: list[Tensor] | tuple[Tensor, ...] | None,
    ffn1_weights: list[Tensor] | tuple[Tensor, ...],
    ffn1_biases: list[Tensor] | tuple[Tensor, ...] | None,
    ffn2_weights: list[Tensor] | tuple[Tensor, ...],
    ffn2_biases: list[Tensor] | tuple[Tensor, ...] | None, pre_layer_norm: bool = True,
    epsilon: float = 1e-05, residual_alpha: float = 1.0,
    cache_kvs: list[Tensor] | tuple[Tensor, ...] | None = None, beam_offset: Tensor | None = None,
    pre_caches: list[Tensor] | tuple[Tensor, ...] | None = None, seq_lens: Tensor | None = None,
    rotary_embs: Tensor | None = None, time_step: Tensor | None = None,
    attn_mask: Tensor | None = None, dropout_rate: float = 0.0, rotary_emb_dims: int = 0,
    activation: str = 'gelu', training: bool = False, mode: str = 'upscale_in_train',
    trans_qkvw: bool = True, ring_id: int = -1, norm_type: str = 'layernorm',
    use_neox_rotary_style: bool = False, gqa_group_size: int = -1, name: str | None = None,
) -> Tensor | list[Tensor] | tuple[Tensor | list[Tensor], ...]:
    """All the layers of a transformer on `[batch, length, features]`, for inference.

    Each list has a tensor for each layer. Weights and caches have the dtype of `x`. Biases and norm
    parameters may be of any float dtype, or None. `H` heads of size `D` share `Hk` key heads.

    - `qkv_weights`: `[3, H, D, features]`. With `gqa_group_size = Hk`, `[H + 2 Hk, D, features]`.
      Without `trans_qkvw`, `features` comes first. `qkv_biases` lack that axis, or are flat.
    - `linear_weights`, `ffn1_weights`, `ffn2_weights`: `[H * D, features]`, `[features, hidden]`
      and `[hidden, features]`.
    - `activation`: `\"gelu\"` or `\"relu\"`. With `\"geglu\"` or `\"swiglu\"`, `ffn1_weights` has
      `2 * hidden` columns, whose first half is activated and multiplies the second.
    - `norm_type`: `\"layernorm\"` or `\"rmsnorm\"`. It comes before each block if `pre_layer_norm`, and
      otherwise after it. Each block adds `residual_alpha` times its input.
    - `cache_kvs`: `[2, batch, Hk, slots, D]`, written in place.
    - `pre_caches`: `[2, batch, Hk, prefix, D]`, keys and values that come before the prompt. They
      have slots but no positions, so give them again to decode with `rotary_embs` of several rows.
    - `time_step`: None for a prompt. Otherwise `x` has one token, and this many are cached.
    - `seq_lens`: `[batch]`. For a prompt, its lengths. With `time_step`, each sequence's own step,
      where 0 skips the sequence. Rows that are left out give zeros.
    - `beam_offset`: when decoding, `[batch / beams, beams, slots]`. It names the beam whose cache
      holds each earlier token, as in `masked_multihead_attention`.
    - `rotary_embs`: cosines and sines, `[2, batch or 1, 1, rows, D or D / 2]`, with
      `rotary_emb_dims=1`. A token takes the row of its position, or if decoding, the only row.
      Neighbours turn together. With `use_neox_rotary_style` halves do, within each of
      `rotary_emb_dims` equal parts of a head.
    - `attn_mask`: `[batch or 1, H or 1, length, keys]`, or the top-left corner of a larger one.
      Float: added. Bool or integer: nonzero keeps. A prompt is causal only if there is no mask.
    - `dropout_rate`, `training`, `mode`: as in `fused_bias_dropout_residual_layer_norm`, for the
      attention weights, the activation and each block's result.
    - `ring_id`: the process group whose ranks each hold some heads and a slice of `hidden`, or -1.

    Returns `out`, or with `cache_kvs`, `(out, cache_kvs)`.
    """
    return _call_with_lists(_op_fused_multi_transformer, [x, ln_scales, ln_biases, qkv_weights, qkv_biases, linear_weights, linear_biases, ffn_ln_scales, ffn_ln_biases, ffn1_weights, ffn1_biases, ffn2_weights, ffn2_biases, pre_layer_norm, epsilon, residual_alpha, cache_kvs, beam_offset, pre_caches, seq_lens, rotary_embs, time_step, attn_mask, dropout_rate, rotary_emb_dims, activation, training, mode, trans_qkvw, ring_id, norm_type, use_neox_rotary_style, gqa_group_size, name])


@_g.declares(_op_fused_rotary_position_embedding := _g.Op(name='fused_rotary_position_embedding',
    args=_g.args('Tensor q', 'Tensor? k', 'Tensor? v', 'Tensor? sin', 'Tensor? cos', 'IntArray? position_ids', 'bool use_neox_rotary_style', 'bool time_major',
        'float rotary_emb_base'),
    outputs=(_g.Output('out_q'), _g.Output('out_k'), _g.Output('out_v')),
    infer_meta=_g.Function('framework.infermeta.rotary:embedding', ('q', 'k', 'v', 'sin', 'cos', 'position_ids', 'time_major', 'rotary_emb_base')),
    kernels=_g.Kernels(_forward_fused_rotary_position_embedding, ('q', 'k', 'v', 'sin', 'cos', 'position_ids', 'use_neox_rotary_style', 'time_major', 'rotary_emb_base'), lower='framework.kernels.lowering.rotary:embedding', lower_builds=True),
    data_type='q', growing=(('sin', 1), ('cos', 1)), checks_growth=True, batch_axes=(('q', -2), ('k', -2), ('v', -2)),
    backward=_g.Backward(name='fused_rotary_position_embedding_grad',
        args=('q', 'k', 'v', 'sin', 'cos', 'position_ids', 'use_neox_rotary_style', 'time_major', 'rotary_emb_base', 'out_q', 'out_k', 'out_v', 'out_q_grad', 'out_k_grad', 'out_v_grad'),
        outputs=(_g.Output('q_grad'), _g.Output('k_grad'), _g.Output('v_grad')),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('q', 'k', 'v')), kernels=_g.Kernels(_backward_fused_rotary_position_embedding, ())),
    samples=({'q': [2, 7, 4, 40], 'k': [2, 7, 2, 40], 'v': [2, 7, 2, 40]},
        {'q': [2, 3, 5, 20], 'k': [2, 3, 1, 20], 'sin': [1, 11, 1, 20], 'cos': [1, 11, 1, 20], 'position_ids': [[10, 0, 4], [3, 3, 9]], 'use_neox_rotary_style': False},
        {'q': [5, 2, 2, 23], 'k': [5, 2, 1, 23], 'sin': {'shape': [6, 18], 'dtype': 'float32'}, 'cos': {'shape': [6, 18], 'dtype': 'float32'}, 'time_major': True},
        {'q': [2, 2, 1, 64], 'position_ids': [[1000000, 65537]], 'use_neox_rotary_style': False, 'rotary_emb_base': 500000.0},
        {'q': [0, 3, 2, 8], 'k': [0, 3, 2, 8]}, {'q': [1, 3, 0, 8], 'k': [1, 3, 2, 8]}, {'q': [1, 3, 2, 0], 'use_neox_rotary_style': False},
        {'q': [1, 3, 2, 7], 'raises': 'ValueError', 'match': 'multiple of 2'},
        {'q': [1, 3, 3, 8], 'v': [1, 3, 2, 8], 'raises': 'ValueError', 'match': 'must divide'},
        {'q': [1, 3, 2, 8], 'sin': [3, 8], 'raises': 'ValueError', 'match': 'both sin and cos'},
        {'q': [1, 3, 2, 8], 'sin': [2, 8], 'cos': [2, 8], 'raises': 'ValueError', 'match': 'a row for each'},
        {'q': [1, 2, 2, 8], 'sin': [4, 8], 'cos': [4, 8], 'position_ids': [[0, 4]], 'raises': 'ValueError', 'match': 'position_ids must be from 0 to 3'})))
def fused_rotary_position_embedding(
    q: Tensor, k: Tensor | None = None, v: Tensor | None = None, sin: Tensor | None = None,
    cos: Tensor | None = None, position_ids: Tensor | None = None,
    use_neox_rotary_style: bool = True, time_major: bool = False, rotary_emb_base: float = 10000.0,
) -> tuple[Tensor, ...]:
    """Turn each pair of channels of `q`, `k` and `v` by an angle that grows with the token's position.

    - `q`, `k`, `v`: `[batch, length, heads, head size]`, or with `time_major`, the length first.
    - `sin`, `cos`: `[positions, width]` or `[1 or batch, positions, 1, width]`, of any float dtype,
      with a column for each channel. Channels past `width` are copied. Without tables, pair `n`
      turns by `position * rotary_emb_base ** (-2 * n / head size)`, worked out in float64.
    - `position_ids`: `[1 or batch, length]`. By default a token's position is its row.
    - `use_neox_rotary_style`: True pairs neighbouring channels, and False pairs the two halves.

    Returns `(q, k, v)`, with None for each one that was not given. The tables get no gradient.
    """
    return _call(_op_fused_rotary_position_embedding, [q, k, v, sin, cos, position_ids, use_neox_rotary_style, time_major, rotary_emb_base])


@_g.declares(_op_masked_multihead_attention := _g.Op(name='masked_multihead_attention',
    args=_g.args('Tensor x', 'Tensor? cache_kv', 'Tensor? bias', 'Tensor? src_mask', 'IntArray? cum_offsets', 'IntArray? sequence_lengths', 'Tensor? rotary_tensor',
        'IntArray? beam_cache_offset', 'Tensor? qkv_out_scale', 'Tensor? out_shift', 'Tensor? out_smooth', 'int seq_len', 'int rotary_emb_dims',
        'bool use_neox_rotary_style', 'str compute_dtype', 'float out_scale', 'int quant_round_type', 'float quant_max_bound', 'float quant_min_bound'),
    outputs=(_g.Output('out'), _g.Output('cache_kv_out', inplace='cache_kv'), _g.Output('beam_cache_offset_out')),
    infer_meta=_g.Function('framework.infermeta.decoding:masked', ('x', 'cache_kv', 'bias', 'src_mask', 'cum_offsets', 'sequence_lengths', 'rotary_tensor', 'beam_cache_offset', 'qkv_out_scale', 'out_shift', 'out_smooth', 'seq_len', 'rotary_emb_dims', 'use_neox_rotary_style', 'compute_dtype', 'out_scale', 'quant_round_type', 'quant_max_bound', 'quant_min_bound')),
    kernels=_g.Kernels(_forward_masked_multihead_attention, ('x', 'cache_kv', 'bias', 'src_mask', 'sequence_lengths', 'rotary_tensor', 'beam_cache_offset', 'qkv_out_scale', 'out_shift', 'out_smooth', 'rotary_emb_dims', 'use_neox_rotary_style', 'out_scale', 'quant_round_type', 'quant_max_bound', 'quant_min_bound'), lower='framework.kernels.lowering.masked:step', calls_ops=True, lower_builds=True),
    data_type='x', head_size=('cache_kv',), growing=(('src_mask', 3),), checks_growth=True,
    samples=({'x': [3, 160], 'cache_kv': [2, 3, 2, 70, 20], 'bias': [8, 20], 'sequence_lengths': [69, -1, 0], 'rotary_tensor': {'shape': [2, 3, 1, 1, 20], 'dtype': 'float32', 'scale': 0.7}, 'rotary_emb_dims': 2, 'use_neox_rotary_style': True},
        {'x': [2, 96], 'cache_kv': [2, 3, 2, 13, 16], 'src_mask': {'shape': [2, 2, 1, 11], 'hidden': 0.2}, 'rotary_tensor': {'shape': [2, 2, 16], 'scale': 0.7}, 'rotary_emb_dims': 1, 'out_shift': [32], 'out_smooth': [32]},
        {'x': {'shape': [2, 48], 'dtype': 'int32', 'high': 50}, 'cache_kv': [2, 2, 1, 9, 16], 'qkv_out_scale': {'shape': [3, 1, 16], 'dtype': 'float32', 'scale': 0.02}, 'sequence_lengths': [[3], [8]], 'src_mask': [4, 1, 1, 12]},
        {'x': [4, 48], 'cache_kv': [2, 4, 1, 5, 16], 'sequence_lengths': [4, 4, 2, 3], 'beam_cache_offset': {'shape': [2, 2, 5], 'dtype': 'int32', 'high': 2}},
        {'x': [2, 48], 'cache_kv': [2, 2, 1, 3, 16], 'sequence_lengths': [0, 0], 'out_scale': 0.5},
        {'x': [0, 48], 'cache_kv': [2, 0, 1, 3, 16], 'sequence_lengths': []}, {'x': [1, 32], 'cache_kv': [2, 1, 1, 3, 16], 'sequence_lengths': [1]},
        {'x': [1, 0], 'cache_kv': [2, 1, 2, 3, 0], 'sequence_lengths': [1]},
        {'x': [1, 48], 'sequence_lengths': [1], 'raises': 'ValueError', 'match': 'cache_kv is needed'},
        {'x': [1, 112], 'cache_kv': [2, 1, 2, 3, 16], 'sequence_lengths': [1], 'raises': 'ValueError', 'match': 'must divide'},
        {'x': [1, 48], 'cache_kv': [2, 1, 0, 3, 16], 'sequence_lengths': [1], 'raises': 'ValueError', 'match': 'must divide'},
        {'x': [1, 48], 'cache_kv': [2, 1, 1, 3, 16], 'sequence_lengths': [3], 'raises': 'ValueError', 'match': 'sequence_lengths must be below 3'},
        {'x': [1, 48], 'cache_kv': [2, 1, 1, 3, 16], 'src_mask': [1, 1, 1, 4], 'raises': 'ValueError', 'match': 'src_mask must have'},
        {'x': [1, 48], 'cache_kv': [2, 1, 1, 3, 16], 'sequence_lengths': [1], 'cum_offsets': [0], 'raises': 'ValueError', 'match': 'cum_offsets'})))
def masked_multihead_attention(
    x: Tensor, cache_kv: Tensor | None = None, bias: Tensor | None = None,
    src_mask: Tensor | None = None, cum_offsets: Tensor | None = None,
    sequence_lengths: Tensor | None = None, rotary_tensor: Tensor | None = None,
    beam_cache_offset: Tensor | None = None, qkv_out_scale: Tensor | None = None,
    out_shift: Tensor | None = None, out_smooth: Tensor | None = None, seq_len: int = 1,
    rotary_emb_dims: int = 0, use_neox_rotary_style: bool = False, compute_dtype: str = 'default',
    out_scale: float = -1.0, quant_round_type: int = 1, quant_max_bound: float = 127.0,
    quant_min_bound: float = -127.0,
) -> tuple[Tensor, ...]:
    """One decoding step: put each sequence's new key and value in slot `t`, and attend to slots 0 to `t`.

    - `x`: `[batch, (heads + 2 * key heads) * head size]`: queries, then keys, then values.
    - `cache_kv`: `[2, batch or more, key heads, length, head size]`, which is written in place.
    - `sequence_lengths`: `[batch]` or `[batch, 1]`, each `t`. A negative one skips its sequence.
      Without it, `t` is the last column of `src_mask`.
    - `src_mask`: `[batch, 1 or heads, 1, t + 1 or more]`. Float: added. Bool: True keeps.
    - `rotary_tensor`: `[2, batch, 1, 1, head size]`, the new token's cosines and then its sines. It
      applies if `rotary_emb_dims` is above 0. Neighbours are paired, or with
      `use_neox_rotary_style`, the halves of each of `rotary_emb_dims` parts of a head.
    - `beam_cache_offset`: `[batch / beams, beams, length]`, the beam whose cache holds each earlier
      token. 0 means the sequence's own.
    - `qkv_out_scale`, `bias`: make the input `x * qkv_out_scale + bias`. An int32 `x` is computed
      in `compute_dtype`: `\"fp16\"`, `\"bf16\"`, `\"fp32\"`, `\"fp64\"`, or by default the cache's.
    - `out_shift`, `out_smooth`: make the result `(out + out_shift) * out_smooth`.
    - `out_scale`: above 0, the result is multiplied by `out_scale * quant_max_bound`, kept within
      the bounds and stored as int8, or as float8 if `quant_max_bound` is 448. Ties round to even if
      `quant_round_type` is 0, and away from zero if it is 1.
    - `cum_offsets` must be None, and `seq_len` has no effect, as in Paddle.

    Returns `(out, cache_kv, beam_cache_offset)`, with `out` as `[batch, heads * head size]`. The
    offsets are a copy, in int32 if they were, and otherwise in int64.
    """
    return _call(_op_masked_multihead_attention, [x, cache_kv, bias, src_mask, cum_offsets, sequence_lengths, rotary_tensor, beam_cache_offset, qkv_out_scale, out_shift, out_smooth, seq_len, rotary_emb_dims, use_neox_rotary_style, compute_dtype, out_scale, quant_round_type, quant_max_bound, quant_min_bound])


@_g.declares(_op_block_multihead_attention := _g.Op(name='block_multihead_attention',
    args=_g.args('Tensor qkv', 'Tensor key_cache', 'Tensor value_cache', 'IntArray seq_lens_encoder', 'IntArray seq_lens_decoder', 'IntArray seq_lens_this_time',
        'IntArray? padding_offsets', 'IntArray? cum_offsets', 'IntArray cu_seqlens_q', 'IntArray? cu_seqlens_k', 'IntArray block_tables',
        'Tensor? pre_key_cache', 'Tensor? pre_value_cache', 'FloatArray? cache_k_quant_scales', 'FloatArray? cache_v_quant_scales',
        'FloatArray? cache_k_dequant_scales', 'FloatArray? cache_v_dequant_scales', 'Tensor? qkv_out_scale', 'Tensor? qkv_bias', 'Tensor? out_shift',
        'Tensor? out_smooth', 'IntArray? max_enc_len_this_time', 'IntArray? max_dec_len_this_time', 'Tensor? rope_emb', 'Tensor? mask', 'Tensor? tgt_mask',
        'int max_seq_len', 'int block_size', 'bool use_neox_style', 'bool use_dynamic_cachekv_quant', 'int quant_round_type', 'float quant_max_bound',
        'float quant_min_bound', 'float out_scale', 'str compute_dtype', 'float rope_theta'),
    outputs=(_g.Output('out', zeroed=True), _g.Output('qkv_out', inplace='qkv'), _g.Output('key_cache_out', inplace='key_cache'),
        _g.Output('value_cache_out', inplace='value_cache')),
    infer_meta=_g.Function('framework.infermeta.decoding:block', ('qkv', 'key_cache', 'value_cache', 'seq_lens_encoder', 'seq_lens_decoder', 'seq_lens_this_time', 'padding_offsets', 'cum_offsets', 'cu_seqlens_q', 'cu_seqlens_k', 'block_tables', 'pre_key_cache', 'pre_value_cache', 'cache_k_quant_scales', 'cache_v_quant_scales', 'cache_k_dequant_scales', 'cache_v_dequant_scales', 'qkv_out_scale', 'qkv_bias', 'out_shift', 'out_smooth', 'max_enc_len_this_time', 'max_dec_len_this_time', 'rope_emb', 'mask', 'tgt_mask', 'max_seq_len', 'block_size', 'use_neox_style', 'use_dynamic_cachekv_quant', 'quant_round_type', 'quant_max_bound', 'quant_min_bound', 'out_scale', 'compute_dtype', 'rope_theta')),
    kernels=_g.Kernels(_forward_masked_multihead_attention, ('qkv', 'key_cache', 'value_cache', 'seq_lens_encoder', 'seq_lens_decoder', 'seq_lens_this_time', 'cu_seqlens_q', 'block_tables', 'pre_key_cache', 'pre_value_cache', 'cache_k_quant_scales', 'cache_v_quant_scales', 'cache_k_dequant_scales', 'cache_v_dequant_scales', 'qkv_out_scale', 'qkv_bias', 'out_shift', 'out_smooth', 'max_enc_len_this_time', 'max_dec_len_this_time', 'rope_emb', 'mask', 'tgt_mask', 'use_neox_style', 'use_dynamic_cachekv_quant', 'quant_round_type', 'quant_max_bound', 'quant_min_bound', 'out_scale', 'compute_dtype', 'rope_theta'), lower='framework.kernels.lowering.block_attention:block', calls_ops=True, lower_builds=True),
    data_type='qkv', head_size=('key_cache',), growing=(('tgt_mask', 3),), checks_growth=True,
    may_write=('cache_k_quant_scales', 'cache_v_quant_scales', 'cache_k_dequant_scales', 'cache_v_dequant_scales'),
    samples=({'qkv': [25, 128], 'key_cache': [9, 2, 8, 16], 'value_cache': [9, 2, 8, 16], 'block_size': 8, 'seq_lens_encoder': [19, 0, 0, 4], 'seq_lens_decoder': [0, 16, 0, 0], 'seq_lens_this_time': [19, 1, 0, 4], 'cu_seqlens_q': [0, 19, 20, 20, 24], 'block_tables': [[4, 0, 8], [7, 1, 2], [-1, -1, -1], [5, -1, -1]], 'padding_offsets': None, 'cum_offsets': None, 'cu_seqlens_k': None, 'qkv_bias': [128], 'rope_emb': {'shape': [2, 1, 20, 1, 8], 'dtype': 'float32', 'scale': 0.7}},
        {'qkv': [6, 64], 'key_cache': [6, 1, 4, 16], 'value_cache': [6, 1, 4, 16], 'block_size': 4, 'seq_lens_encoder': [[0], [5], [9]], 'seq_lens_decoder': [[7], [0], [0]], 'seq_lens_this_time': [[1], [5]], 'cu_seqlens_q': [[0], [1], [6]], 'padding_offsets': None, 'cum_offsets': [0, 4], 'cu_seqlens_k': [0, 1, 6], 'block_tables': [[4, 0, 3], [1, 2, -1]], 'pre_key_cache': [2, 1, 3, 16], 'pre_value_cache': [2, 1, 3, 16], 'use_neox_style': True, 'mask': {'shape': [2, 1, 7, 10], 'hidden': 0.2}, 'tgt_mask': [2, 2, 1, 13], 'rope_emb': {'shape': [2, 2, 10, 1, 16], 'scale': 0.7}, 'out_shift': [32], 'out_smooth': [32]},
        {'qkv': [4, 64], 'key_cache': {'shape': [3, 1, 4, 16], 'dtype': 'uint8', 'high': 256}, 'value_cache': {'shape': [3, 1, 4, 16], 'dtype': 'uint8', 'high': 256}, 'block_size': 4, 'seq_lens_encoder': [0, 3], 'seq_lens_decoder': [6, 0], 'seq_lens_this_time': [1, 3], 'cu_seqlens_q': [0, 1, 4], 'block_tables': [[2, 0], [1, 1]], 'padding_offsets': None, 'cum_offsets': None, 'cu_seqlens_k': None, 'cache_k_quant_scales': [64.0], 'cache_v_quant_scales': [32.0], 'cache_k_dequant_scales': [0.015625], 'cache_v_dequant_scales': [0.03125]},
        {'qkv': [1, 48], 'key_cache': [2, 1, 4, 16], 'value_cache': [2, 1, 4, 16], 'block_size': 4, 'seq_lens_encoder': [0], 'seq_lens_decoder': [5], 'seq_lens_this_time': [1], 'cu_seqlens_q': [0, 1], 'block_tables': [[1, 0]], 'padding_offsets': [0], 'cum_offsets': [0], 'cu_seqlens_k': [0, 1]},
        {'qkv': {'shape': [1, 48], 'dtype': 'int32', 'high': 50}, 'key_cache': [2, 1, 4, 16], 'value_cache': [2, 1, 4, 16], 'block_size': 4, 'seq_lens_encoder': [0], 'seq_lens_decoder': [5], 'seq_lens_this_time': [1], 'cu_seqlens_q': [0, 1], 'block_tables': [[1, 0]], 'padding_offsets': [0], 'cum_offsets': [0], 'cu_seqlens_k': [0, 1], 'qkv_out_scale': {'shape': [48], 'dtype': 'float32', 'scale': 0.02}},
        {'qkv': [0, 48], 'key_cache': [2, 1, 4, 16], 'value_cache': [2, 1, 4, 16], 'block_size': 4, 'seq_lens_encoder': [0], 'seq_lens_decoder': [5], 'seq_lens_this_time': [0], 'cu_seqlens_q': [0, 0], 'block_tables': [[1, 0]], 'padding_offsets': [0], 'cum_offsets': [0], 'cu_seqlens_k': [0, 1]},
        {'qkv': [1, 32], 'key_cache': [2, 1, 4, 16], 'value_cache': [2, 1, 4, 16], 'block_size': 4, 'seq_lens_encoder': [0], 'seq_lens_decoder': [5], 'seq_lens_this_time': [1], 'cu_seqlens_q': [0, 1], 'block_tables': [[1, 0]], 'padding_offsets': [0], 'cum_offsets': [0], 'cu_seqlens_k': [0, 1]},
        {'qkv': [1, 0], 'key_cache': [2, 1, 4, 0], 'value_cache': [2, 1, 4, 0], 'block_size': 4, 'seq_lens_encoder': [0], 'seq_lens_decoder': [5], 'seq_lens_this_time': [1], 'cu_seqlens_q': [0, 1], 'block_tables': [[1, 0]], 'padding_offsets': [0], 'cum_offsets': [0], 'cu_seqlens_k': [0, 1]},
        {'qkv': [1, 48], 'key_cache': [2, 0, 4, 16], 'value_cache': [2, 0, 4, 16], 'block_size': 4, 'seq_lens_encoder': [0], 'seq_lens_decoder': [5], 'seq_lens_this_time': [1], 'cu_seqlens_q': [0, 1], 'block_tables': [[1, 0]], 'padding_offsets': [0], 'cum_offsets': [0], 'cu_seqlens_k': [0, 1], 'raises': 'ValueError', 'match': 'must divide'},
        {'qkv': [1, 48], 'key_cache': [2, 1, 4, 16], 'value_cache': [2, 1, 4, 16], 'block_size': 4, 'seq_lens_encoder': [0], 'seq_lens_decoder': [5], 'seq_lens_this_time': [1], 'cu_seqlens_q': [0, 1], 'block_tables': [[1, 2]], 'padding_offsets': [0], 'cum_offsets': [0], 'cu_seqlens_k': [0, 1], 'raises': 'ValueError', 'match': 'page number'},
        {'qkv': [1, 48], 'key_cache': [2, 1, 4, 16], 'value_cache': [2, 1, 4, 16], 'block_size': 4, 'seq_lens_encoder': [0], 'seq_lens_decoder': [8], 'seq_lens_this_time': [1], 'cu_seqlens_q': [0, 1], 'block_tables': [[1, 0]], 'padding_offsets': [0], 'cum_offsets': [0], 'cu_seqlens_k': [0, 1], 'raises': 'ValueError', 'match': 'do not fit'})))
def block_multihead_attention(
    qkv: Tensor, key_cache: Tensor, value_cache: Tensor, seq_lens_encoder: Tensor,
    seq_lens_decoder: Tensor, seq_lens_this_time: Tensor, padding_offsets: Tensor | None,
    cum_offsets: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor | None,
    block_tables: Tensor, pre_key_cache: Tensor | None = None,
    pre_value_cache: Tensor | None = None, cache_k_quant_scales: Tensor | None = None,
    cache_v_quant_scales: Tensor | None = None, cache_k_dequant_scales: Tensor | None = None,
    cache_v_dequant_scales: Tensor | None = None, qkv_out_scale: Tensor | None = None,
    qkv_bias: Tensor | None = None, out_shift: Tensor | None = None,
    out_smooth: Tensor | None = None, max_enc_len_this_time: Tensor | None = None,
    max_dec_len_this_time: Tensor | None = None, rope_emb: Tensor | None = None,
    mask: Tensor | None = None, tgt_mask: Tensor | None = None, max_seq_len: int = -1,
    block_size: int = 64, use_neox_style: bool = False, use_dynamic_cachekv_quant: bool = False,
    quant_round_type: int = 1, quant_max_bound: float = 127.0, quant_min_bound: float = -127.0,
    out_scale: float = -1.0, compute_dtype: str = 'default', rope_theta: float = 10000.0,
) -> tuple[Tensor, ...]:
    """Attention on a paged cache, for a batch in which some sequences are prompts and others decode.

    A sequence decodes one token, at position `seq_lens_decoder`, if that is above 0. Otherwise it is
    a prompt of `seq_lens_encoder` tokens. The batch is as long as `seq_lens_this_time`; other
    arguments may have room for more.

    - `qkv`: `[tokens, (heads + 2 * key heads) * head size]`. Sequence `b` has
      `seq_lens_this_time[b]` rows, from `cu_seqlens_q[b]` on.
    - `key_cache`, `value_cache`: `[blocks, key heads, block_size, head size]`. Slot `t` of sequence
      `b` is in block `block_tables[b, t // block_size]`.
    - `pre_key_cache`, `pre_value_cache`: `[batch, key heads, length, head size]`. They fill the
      first slots at prefill, and are given again to decode.
    - `mask`, `tgt_mask`: `[batch, 1 or heads, queries, keys]` for prompts, and with one query for
      decoding. They may be larger. A prompt is causal only with neither a mask nor a pre-cache.
    - `rope_emb`: `[2, 1 or batch, positions, 1, head size or half of it]`, cosines and then sines.
      Neighbours are paired, or with `use_neox_style`, halves. Neighbours decode past the last
      position by angles from `rope_theta`.
    - The four `cache_*_scales`: for uint8 caches, which hold `round(x * quant scale) + 128`. They
      are `[key heads]`, or with `use_dynamic_cachekv_quant`, `[batch, key heads]`, and each prompt
      then writes its own.
    - `qkv_out_scale`, `qkv_bias`, `compute_dtype`, `out_*`, `quant_*`: as in
      `masked_multihead_attention`.
    - `max_enc_len_this_time`, `max_dec_len_this_time`: on the host, they save launches when the
      lengths are on a GPU.
    - `padding_offsets`, `cum_offsets`, `cu_seqlens_k`, `max_seq_len`: follow from the others, and
      are not read. The arrays may be None.

    Returns `(out, qkv, key_cache, value_cache)`, with `out` as `[tokens, heads * head size]`. A
    float `qkv` gets its bias in place, and its prompts' rotation.
    """
    return _call(_op_block_multihead_attention, [qkv, key_cache, value_cache, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, padding_offsets, cum_offsets, cu_seqlens_q, cu_seqlens_k, block_tables, pre_key_cache, pre_value_cache, cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales, cache_v_dequant_scales, qkv_out_scale, qkv_bias, out_shift, out_smooth, max_enc_len_this_time, max_dec_len_this_time, rope_emb, mask, tgt_mask, max_seq_len, block_size, use_neox_style, use_dynamic_cachekv_quant, quant_round_type, quant_max_bound, quant_min_bound, out_scale, compute_dtype, rope_theta])


@_g.declares(_op_blha_get_max_len := _g.Op(name='blha_get_max_len', args=_g.args('Tensor seq_lens_encoder', 'IntArray seq_lens_decoder', 'IntArray batch_size'),
    outputs=(_g.Output('max_enc_len_this_time'), _g.Output('max_dec_len_this_time')),
    infer_meta=_g.Function('framework.infermeta.decoding:longest_lengths', ('seq_lens_encoder', 'seq_lens_decoder', 'batch_size')),
    kernels=_g.Kernels(_forward_blha_get_max_len, ('seq_lens_encoder', 'seq_lens_decoder', 'batch_size')), data_type='seq_lens_encoder',
    samples=({'seq_lens_encoder': {'shape': [7, 1], 'dtype': 'int32', 'high': 900}, 'seq_lens_decoder': {'shape': [7, 1], 'high': 900}, 'batch_size': {'shape': [5]}},
        {'seq_lens_encoder': {'shape': [0], 'dtype': 'int64'}, 'seq_lens_decoder': [], 'batch_size': []},
        {'seq_lens_encoder': {'shape': [1], 'dtype': 'int32'}, 'seq_lens_decoder': [0], 'batch_size': [1, 1], 'raises': 'ValueError', 'match': 'room for 2 sequences'})))
def blha_get_max_len(
    seq_lens_encoder: Tensor, seq_lens_decoder: Tensor, batch_size: Tensor,
) -> tuple[Tensor, ...]:
    """The longest prompt, and the longest sequence that decodes, for `block_multihead_attention`.

    `batch_size` is any tensor with a row for each sequence; later lengths are left out. Returns two
    int32 tensors of shape `[1]`, on the device of `seq_lens_encoder`.
    """
    return _call(_op_blha_get_max_len, [seq_lens_encoder, seq_lens_decoder, batch_size])


@_g.declares(_op_flash_attn_varlen_func := _g.Op(name='flash_attn_varlen_func',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'IntArray cu_seqlens_q', 'IntArray cu_seqlens_k', 'int max_seqlen_q', 'int max_seqlen_k',
        'IntArray? seqused_q', 'IntArray? seqused_k', 'float? softmax_scale', 'bool causal', 'Tensor? qv', 'FloatArray? q_descale', 'FloatArray? k_descale',
        'FloatArray? v_descale', 'int[] window_size', 'float softcap', 'int num_splits', 'bool? pack_gqa', 'int sm_margin'),
    outputs=(_g.Output('out', zeroed=True), _g.Output('lse', zeroed=True), _g.Output('softmax_state', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.varlen:flash_v3', ('query', 'key', 'value', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'seqused_q', 'seqused_k', 'softmax_scale', 'causal', 'qv', 'q_descale', 'k_descale', 'v_descale', 'window_size', 'softcap', 'num_splits', 'pack_gqa', 'sm_margin')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('query', 'key', 'value', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'seqused_q', 'seqused_k', 'softmax_scale', 'causal', 'qv', 'q_descale', 'k_descale', 'v_descale', 'window_size', 'softcap', 'num_splits', 'pack_gqa', 'sm_margin'), lower='framework.kernels.lowering.varlen:flash_v3', lower_builds=True),
    data_type='query', head_size=('query', 'value'), batch_axes=(('query', -2), ('key', -2), ('value', -2)),
    backward=_g.Backward(name='flash_attn_varlen_func_grad',
        args=('query', 'key', 'value', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'seqused_q', 'seqused_k', 'softmax_scale', 'causal', 'qv', 'q_descale', 'k_descale', 'v_descale', 'window_size', 'softcap', 'num_splits', 'pack_gqa', 'sm_margin', 'out', 'lse', 'softmax_state', 'out_grad', 'lse_grad'),
        outputs=(_g.Output('query_grad', zeroed=True), _g.Output('key_grad', zeroed=True), _g.Output('value_grad', zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('query', 'key', 'value')),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ()), optional=('lse_grad',)),
    variant=_g.Variant(((('cap',),
                _g.Hook(reals=('cap',), ints=(), tensors=(), score=_g.Program((), ('(real0 * tanh((score * (real(1) / real0))))',)),
                    score_grad=_g.Program((('t0', 'real(1)'), ('t1', '(t0 / real0)'), ('t2', 'tanh((score * t1))')), ('(grad * (real0 * ((t0 - (t2 * t2)) * t1)))',)),
                    scatters=(), keep=None, bounds=None)),),),
    samples=({'query': [76, 4, 16], 'key': [100, 2, 16], 'value': [100, 2, 16], 'causal': True, 'cu_seqlens_q': [0, 70, 70, 75], 'cu_seqlens_k': [0, 66, 69, 97], 'max_seqlen_q': 70, 'max_seqlen_k': 80},
        {'query': [12, 2, 16], 'key': [30, 2, 16], 'value': [30, 2, 16], 'cu_seqlens_q': [0, 5, 12], 'cu_seqlens_k': [0, 20, 30], 'max_seqlen_q': 7, 'max_seqlen_k': 13, 'seqused_q': [4, 7], 'seqused_k': [13, 9], 'window_size': [3, 1], 'softcap': 2.0, 'softmax_scale': 0.4},
        {'query': [0, 2, 8], 'key': [0, 2, 8], 'value': [0, 2, 8], 'cu_seqlens_q': [0, 0], 'cu_seqlens_k': [0, 0], 'max_seqlen_q': 0, 'max_seqlen_k': 0},
        {'query': [4, 2, 16], 'key': [4, 1, 16], 'value': [4, 1, 16], 'cu_seqlens_q': [0, 1, 4], 'cu_seqlens_k': [0, 2, 4], 'max_seqlen_q': 3, 'max_seqlen_k': 3},
        {'query': [4, 2, 16], 'key': [4, 1, 16], 'value': [4, 1, 16], 'cu_seqlens_q': [0, 1, 4], 'cu_seqlens_k': [0, 2, 4], 'max_seqlen_q': 3, 'max_seqlen_k': 3, 'q_descale': [[0.5], [2.0]], 'k_descale': [[1.5], [0.25]], 'v_descale': [[3.0], [0.5]]},
        {'query': [4, 2, 16], 'key': [4, 0, 16], 'value': [4, 0, 16], 'cu_seqlens_q': [0, 1, 4], 'cu_seqlens_k': [0, 2, 4], 'max_seqlen_q': 3, 'max_seqlen_k': 3, 'raises': 'ValueError', 'match': 'must divide'},
        {'query': [4, 2, 16], 'key': [4, 1, 16], 'value': [4, 1, 16], 'cu_seqlens_q': [0, 1, 4], 'cu_seqlens_k': [0, 2, 4], 'max_seqlen_q': 3, 'max_seqlen_k': 3, 'seqused_k': [3, 1], 'raises': 'ValueError', 'match': 'seqused_k'},
        {'query': [4, 2, 16], 'key': [4, 1, 16], 'value': [4, 1, 16], 'cu_seqlens_q': [0, 1, 4], 'cu_seqlens_k': [0, 2, 4], 'max_seqlen_q': 2, 'max_seqlen_k': 3, 'raises': 'ValueError', 'match': 'max_seqlen_q'},
        {'query': [4, 2, 16], 'key': [4, 1, 16], 'value': [4, 1, 16], 'cu_seqlens_q': [0, 1, 4], 'cu_seqlens_k': [0, 2, 4], 'max_seqlen_q': 3, 'max_seqlen_k': 3, 'qv': [4, 2, 16], 'raises': 'ValueError', 'match': 'qv must be None'})))
def flash_attn_varlen_func(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: list[int] | tuple[int, ...] = (-1, -1),
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> tuple[Tensor, ...]:
    """Attention on sequences packed end to end, `[tokens, heads, head size]`, as in FlashAttention 3.

    Each sequence's last query is level with its last key, unlike in `flash_attn_unpadded`.

    - `cu_seqlens_q`, `cu_seqlens_k`: `[sequences + 1]` prefix sums of the lengths.
    - `max_seqlen_q`, `max_seqlen_k`: at least the longest sequence.
    - `seqused_q`, `seqused_k`: `[sequences]`; only this many of each one's first rows count.
    - `window_size`: `(left, right)` keeps that many keys on each side. -1 leaves a side open.
    - `softcap`: `c` above 0 gives `c * tanh(score / c)`.
    - `q_descale`, `k_descale`, `v_descale`: `[sequences, key heads]`; they multiply their tensors.
      They, and the product of the first two, are rounded to float32.
    - `qv` must be None. `num_splits`, `pack_gqa` and `sm_margin` have no effect.

    Returns `(out, lse)`, with the log-sum-exp as `[heads, tokens]`. Unused rows are zero in both.
    """
    return _call(_op_flash_attn_varlen_func, [query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, softcap, num_splits, pack_gqa, sm_margin])


@_g.declares(_op_flash_attention_v3_varlen := _g.Op(name='flash_attention_v3_varlen',
    args=_g.args('Tensor query', 'Tensor key', 'Tensor value', 'IntArray cu_seqlens_q', 'IntArray cu_seqlens_k', 'int max_seqlen_q', 'int max_seqlen_k',
        'IntArray? seqused_q', 'IntArray? seqused_k', 'float? softmax_scale', 'bool causal', 'Tensor? qv', 'FloatArray? q_descale', 'FloatArray? k_descale',
        'FloatArray? v_descale', 'int[] window_size', 'float softcap', 'int num_splits', 'bool? pack_gqa', 'int sm_margin'),
    outputs=(_g.Output('out', zeroed=True), _g.Output('lse', zeroed=True), _g.Output('softmax_state', intermediate=True)),
    infer_meta=_g.Function('framework.infermeta.varlen:flash_v3', ('query', 'key', 'value', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'seqused_q', 'seqused_k', 'softmax_scale', 'causal', 'qv', 'q_descale', 'k_descale', 'v_descale', 'window_size', 'softcap', 'num_splits', 'pack_gqa', 'sm_margin')),
    kernels=_g.Kernels(_forward_scaled_dot_product_attention, ('query', 'key', 'value', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'seqused_q', 'seqused_k', 'softmax_scale', 'causal', 'qv', 'q_descale', 'k_descale', 'v_descale', 'window_size', 'softcap', 'num_splits', 'pack_gqa', 'sm_margin'), lower='framework.kernels.lowering.varlen:flash_v3', lower_builds=True),
    data_type='query', head_size=('query', 'value'), batch_axes=(('query', -2), ('key', -2), ('value', -2)),
    backward=_g.Backward(name='flash_attention_v3_varlen_grad',
        args=('query', 'key', 'value', 'cu_seqlens_q', 'cu_seqlens_k', 'max_seqlen_q', 'max_seqlen_k', 'seqused_q', 'seqused_k', 'softmax_scale', 'causal', 'qv', 'q_descale', 'k_descale', 'v_descale', 'window_size', 'softcap', 'num_splits', 'pack_gqa', 'sm_margin', 'out', 'lse', 'softmax_state', 'out_grad', 'lse_grad'),
        outputs=(_g.Output('query_grad', zeroed=True), _g.Output('key_grad', zeroed=True), _g.Output('value_grad', zeroed=True)),
        infer_meta=_g.Function('framework.infermeta.gradient:like_inputs', ('query', 'key', 'value')),
        kernels=_g.Kernels(_backward_scaled_dot_product_attention, ()), optional=('lse_grad',)),
    variant=_g.Variant(((('cap',),
                _g.Hook(reals=('cap',), ints=(), tensors=(), score=_g.Program((), ('(real0 * tanh((score * (real(1) / real0))))',)),
                    score_grad=_g.Program((('t0', 'real(1)'), ('t1', '(t0 / real0)'), ('t2', 'tanh((score * t1))')), ('(grad * (real0 * ((t0 - (t2 * t2)) * t1)))',)),
                    scatters=(), keep=None, bounds=None)),),),
    samples=({'query': [4, 2, 16], 'key': [4, 1, 16], 'value': [4, 1, 16], 'cu_seqlens_q': [0, 1, 4], 'cu_seqlens_k': [0, 2, 4], 'max_seqlen_q': 3, 'max_seqlen_k': 3},
        {'query': [4, 2, 16], 'key': [4, 1, 16], 'value': [4, 1, 16], 'cu_seqlens_q': [0, 1, 4], 'cu_seqlens_k': [0, 2, 4], 'max_seqlen_q': 3, 'max_seqlen_k': 3, 'qv': [4, 2, 16], 'raises': 'ValueError', 'match': 'qv must be None'})))
def flash_attention_v3_varlen(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: list[int] | tuple[int, ...] = (-1, -1),
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> tuple[Tensor, ...]:
    """Paddle's other name for `flash_attn_varlen_func`."""
    return _call(_op_flash_attention_v3_varlen, [query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, softcap, num_splits, pack_gqa, sm_margin])
