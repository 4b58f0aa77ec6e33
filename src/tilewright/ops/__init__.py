"""Operations on PyTorch tensors, written in plain tile code. They run on the GPU and on the CPU."""

from tilewright.ops._activations import gelu, relu, silu, swiglu
from tilewright.ops._attention import scaled_dot_product_attention, varlen_attention
from tilewright.ops._experts import mixture_of_experts
from tilewright.ops._fourier import fft, ifft
from tilewright.ops._int4 import Weight4bit, dequantize_4bit, linear_4bit, quantize_4bit
from tilewright.ops._loss import linear_cross_entropy
from tilewright.ops._matmul import linear, matmul, scaled_matmul
from tilewright.ops._mlp import gated_mlp
from tilewright.ops._norms import layer_norm, rms_norm
from tilewright.ops._paged import paged_attention
from tilewright.ops._patch import patch
from tilewright.ops._rotary import rotary_embedding
from tilewright.ops._softmax import cross_entropy, softmax
from tilewright.ops._transpose import transpose

__all__ = [
    "Weight4bit",
    "cross_entropy",
    "dequantize_4bit",
    "fft",
    "gated_mlp",
    "gelu",
    "ifft",
    "layer_norm",
    "linear",
    "linear_4bit",
    "linear_cross_entropy",
    "matmul",
    "mixture_of_experts",
    "paged_attention",
    "patch",
    "quantize_4bit",
    "relu",
    "rms_norm",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "scaled_matmul",
    "silu",
    "softmax",
    "swiglu",
    "transpose",
    "varlen_attention",
]
