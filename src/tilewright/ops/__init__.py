"""Operations on PyTorch tensors, written in plain tile code. They run on the GPU and on the CPU."""

from tilewright.ops._activations import gelu, relu, silu, swiglu
from tilewright.ops._attention import scaled_dot_product_attention
from tilewright.ops._experts import mixture_of_experts
from tilewright.ops._fourier import fft, ifft
from tilewright.ops._matmul import linear, matmul, scaled_matmul
from tilewright.ops._norms import layer_norm, rms_norm
from tilewright.ops._rotary import rotary_embedding
from tilewright.ops._softmax import cross_entropy, softmax
from tilewright.ops._transpose import transpose

__all__ = [
    "cross_entropy",
    "fft",
    "gelu",
    "ifft",
    "layer_norm",
    "linear",
    "matmul",
    "mixture_of_experts",
    "relu",
    "rms_norm",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "scaled_matmul",
    "silu",
    "softmax",
    "swiglu",
    "transpose",
]
