"""The lines that turn TF32 off. Convolutions and matmuls each answer to a flag of their own."""

CONV_TF32_OFF = "torch.backends.cudnn.allow_tf32 = False"
# Without its comment, the line would seem to change one of PyTorch's defaults.
MATMUL_TF32_OFF = (
    "torch.backends.cuda.matmul.allow_tf32 = False  # the default, which this run changed"
)


def tf32_off(*, conv: bool, matmul: bool) -> str:
    """The line for each flag that is on."""
    return "\n".join([CONV_TF32_OFF] * conv + [MATMUL_TF32_OFF] * matmul)
