"""`attn_implementation="framework"` for Hugging Face transformers."""

NAME = "framework"


def register_with_transformers() -> None:
    """Let transformers' models take `attn_implementation="framework"`."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(f"register_with_transformers needs transformers: {error}") from error
    from framework.interop.transformers.attention import attention_forward
    from framework.interop.transformers.masks import make_mask
    from framework.interop.transformers.paged import install

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, make_mask)
    install(NAME)
